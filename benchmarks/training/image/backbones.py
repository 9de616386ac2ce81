"""Loads a pretrained network from timm or from a file, without its classifier."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from timm.models import VGG, load_state_dict
from torch import Tensor, nn

from ...harness.arguments import InputError
from ..files import digest_tensors
from .pictures import Preparation

# torchvision's VGG has dense layers where timm's has convolutions that cover the whole map.
_VGG_LAYERS = {
    "classifier.0": "pre_logits.fc1",
    "classifier.3": "pre_logits.fc2",
    "classifier.6": "head.fc",
}


class Backbone(NamedTuple):
    network: nn.Module  # from images to features, in eval mode
    width: int  # of the features
    preparation: Preparation
    origin: dict[str, Any]  # all that the features depend on, but for the images

    @property
    def is_vgg(self) -> bool:
        return isinstance(self.network, VGG)


def load(name: str, weights: Path | None, size: int, device: torch.device) -> Backbone:
    if not name.startswith(("hf-hub:", "local-dir:")):
        name = name.removeprefix("timm/")
        if Path(name).is_file():
            raise InputError(f"pass {name} as --weights, and its architecture as --backbone")
        if not timm.is_model(name):
            raise InputError(f"timm has no model named {name!r}; see timm.list_models()")
    if weights and not weights.is_file():
        raise InputError(f"--weights {weights} is not a file")
    try:
        network: Any = timm.create_model(name, pretrained=weights is None)
    except Exception as error:  # timm passes on those of several HTTP clients
        raise InputError(f"could not load {name} ({error}); pass --weights with a file") from error
    # Not num_classes=0 above: that would drop the layers that some models have before the last.
    classifier = network.pretrained_cfg.get("classifier") or []
    network.reset_classifier(0)
    if weights:
        _restore(
            network, name, weights, [classifier] if isinstance(classifier, str) else classifier
        )

    config = network.pretrained_cfg
    if config.get("fixed_input_size"):
        size = config["input_size"][-1]
    preparation = Preparation(size, tuple(config["mean"]), tuple(config["std"]))
    content = digest_tensors(*network.state_dict().values())
    origin = {"name": name, "weights": content, **preparation._asdict()}
    network = network.to(device, memory_format=torch.channels_last).eval().requires_grad_(False)
    try:
        width = network(torch.zeros(1, 3, size, size, device=device)).shape[1]
    except RuntimeError as error:
        raise InputError(f"{name} cannot take images of {size} pixels: {error}") from error
    return Backbone(network, width, preparation, origin)


def _restore(network: nn.Module, name: str, weights: Path, classifier: list[str]) -> None:
    """Load all but the classifier, which the file may lack or have for other classes."""
    try:
        state = load_state_dict(str(weights), weights_only=True)
        if isinstance(network, VGG):
            state = dict(_as_in_timm(key, tensor, network) for key, tensor in state.items())
        prefixes = tuple(f"{layer}." for layer in classifier)
        network.load_state_dict({k: v for k, v in state.items() if not k.startswith(prefixes)})
    except Exception as error:  # a file of anything fails in any way
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{weights} does not hold the weights of {name}: {reason}") from error


def _as_in_timm(key: str, tensor: Tensor, vgg: nn.Module) -> tuple[str, Tensor]:
    layer, _, part = key.rpartition(".")
    key = f"{_VGG_LAYERS.get(layer, layer)}.{part}"
    return key, tensor.reshape_as(vgg.state_dict().get(key, tensor))
