"""Raises when a patched model trains on another loss, whichever library went round the patch.

Every way to train a model runs its backbone. So the backbone is hooked, and the first backward pass
that goes through it must also go through our loss. So must the first after its forward is replaced.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import compat

INTERCEPTED = "_rjm_fast_intercepted"  # an attribute of a model, while the interceptor runs it


class Watch:
    """The hook. It is copied and pickled with the backbone, and does not keep the model alive."""

    model: "weakref.ref[Any] | None" = None
    # The id of the model's forward: at its last call, and when it last trained on our loss.
    forward: int | None = None
    proven: int | None = None

    def __init__(self, model: Any) -> None:
        self.model = weakref.ref(model)
        self.loss_passed = self.backbone_passed = False  # in the current backward pass
        # Some models call the decoder inside their base model directly.
        backbones = dict.fromkeys((model.base_model, model.get_decoder()))
        self.handles = [part.register_forward_hook(self) for part in backbones if part is not model]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "model": None, "proven": None}

    def __call__(self, backbone: nn.Module, args: Any, output: Any) -> None:
        model = None if self.model is None else self.model()
        if model is None or not (backbone.training and torch.is_grad_enabled()):
            return
        if not torch.compiler.is_compiling():
            self._observe(model, output)
        elif not (hasattr(model, INTERCEPTED) or self.proven or compat.is_in_torch_export()):
            compat.untraced(self._observe, model, output)

    def _observe(self, model: Any, output: Any) -> None:
        hidden = next(iter(output.values())) if isinstance(output, Mapping) else output
        hidden = hidden[0] if isinstance(hidden, (tuple, list)) else hidden
        self.forward = id(vars(model).get("forward"))
        if self.proven == self.forward or not isinstance(hidden, Tensor):
            return
        if hidden.requires_grad or not hasattr(model, INTERCEPTED):
            # A frozen backbone is made to show the pass too.
            hidden.requires_grad_().register_hook(lambda _: self._passed("backbone_passed"))

    def add_loss(self, loss: Tensor) -> None:
        if torch.compiler.is_compiling():
            self.loss_passed = True
        elif loss.requires_grad:
            loss.register_hook(lambda _: self._passed("loss_passed"))

    def _passed(self, part: str) -> None:
        setattr(self, part, True)
        compat.after_backward(self._judge)

    def _judge(self) -> None:
        ours, trains = self.loss_passed, self.backbone_passed
        self.loss_passed = self.backbone_passed = False
        if ours:
            self.proven = self.forward
        elif trains:
            raise RuntimeError(
                "This patched model is training on a loss that is not rjm_fast's. Its forward was "
                "replaced, its labels were withheld or its loss was dropped, as TRL's trainers, "
                "use_liger_kernel, label_smoothing_factor and compute_loss_func do. Call "
                "rjm_fast.hf.patch_trainer(trainer) before training, or unpatch(model) if the "
                "other loss is what you want."
            )
