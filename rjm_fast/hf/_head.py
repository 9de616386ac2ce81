"""Finds the one matrix product that a model's head amounts to, through PEFT's adapters too."""

import sys
from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._linear.module_access import Compute, is_plain_linear, with_parameters


def head_of(model: Any) -> Any:
    """Return the layer that makes a language model's logits, or None for other models."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def _is_peft(layer: Any, module: str, name: str) -> bool:
    """Whether the layer has the forward of this class of PEFT's, which is not imported here."""
    kind = getattr(sys.modules.get(f"peft.{module}"), name, None)
    return kind is not None and isinstance(layer, kind) and type(layer).forward is kind.forward


def _is_lora(layer: Any) -> bool:
    return _is_peft(layer, "tuners.lora.layer", "Linear")


def _unwrap(layer: Any) -> tuple[Any, list[str]]:
    """Return the layer that a wrapper of PEFT's calls, or None, and the adapters that it adds."""
    if _is_peft(layer, "utils.other", "ModulesToSaveWrapper"):
        names = [] if layer.disable_adapters else layer.active_adapters
        copied = names and all(name in layer.modules_to_save for name in names)
        return layer.modules_to_save[names[0]] if copied else layer.original_module, []
    if _is_peft(layer, "utils.other", "TrainableTokensWrapper"):
        return layer.token_adapter, []
    if _is_lora(layer):
        held = layer.lora_A
    elif _is_peft(layer, "tuners.trainable_tokens.layer", "TrainableTokensLayer"):
        held = layer.trainable_tokens_delta
    else:
        return None, []
    if layer.disable_adapters and layer.merged:
        return None, []  # its next call changes the weight
    names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    return layer.base_layer, [name for name in names if name in held]


def obstacle(layer: Any, sharded: bool = True) -> str:
    """Say why calling the layer is more than a product. It is empty if nothing does.

    With ``sharded``, FSDP's hooks are no obstacle.
    """
    inner, adapters = _unwrap(layer)
    if inner is None and not is_plain_linear(layer):
        return f"the head is a {type(layer).__module__}.{type(layer).__name__}"
    if "forward" in layer.__dict__:
        return "the head's forward has been replaced"
    hooks = compat.module_hooks(layer)
    of_fsdp = [getattr(x, "__module__", "").startswith("torch.distributed.fsdp.") for x in hooks]
    if compat.has_global_module_hooks() or (hooks and (inner or not sharded or not all(of_fsdp))):
        return "the head has hooks"
    if inner is None:  # with FSDP's hooks the weight is a DTensor now, and whole when it is used
        wrapped = not hooks and compat.is_wrapper(layer.weight)
        return f"the head's weight is a {type(layer.weight).__name__}" if wrapped else ""
    if not _is_lora(layer):
        return obstacle(inner, sharded and not adapters)
    if any(name in layer.lora_variant for name in adapters):
        return "the head's adapter is a variant of LoRA, such as DoRA"
    causes = [obstacle(inner), *[obstacle(layer.lora_B[name], False) for name in adapters]]
    return max(causes)


def classes_of(layer: Any) -> int:
    inner = _unwrap(layer)[0]
    return layer.weight.shape[0] if inner is None else classes_of(inner)


def with_operands(layer: Any, hidden: Tensor, compute: Compute) -> Any:
    """Return ``compute(input, weight, bias)``, whose ``F.linear`` would be ``layer(hidden)``.

    The layer must have no `obstacle`.
    """
    inner, adapters = _unwrap(layer)
    if inner is None:
        return with_parameters(layer, hidden, compute)

    def adapted(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if not _is_lora(layer):
            return compute(input, layer.get_merged_weights(adapters), bias)
        # h W' + s A(h) B' is one product, of [h, s A(h)] and [W, B].
        inputs, weights = [input], [weight]
        for name in adapters:
            down, up, scaling = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
            dropped = layer.lora_dropout[name](hidden.to(down.weight.dtype))
            inputs.append((down(dropped) * scaling).to(input.dtype))
            weights.append(up.weight.to(weight.dtype))
            if up.bias is not None:
                bias = (scaling * up.bias + (0 if bias is None else bias)).to(weight.dtype)
        return compute(torch.cat(inputs, -1), torch.cat(weights, -1), bias)

    return with_operands(inner, hidden, adapted if adapters else compute)
