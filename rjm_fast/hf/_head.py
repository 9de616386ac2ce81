"""Finds the one matrix product that a model's head amounts to, and computes a loss in its place."""

import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._base import compat
from .._linear.module_access import is_plain_linear
from ._hooked import through_hooks
from ._product import Compute, Logits, Product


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
    names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    return layer.base_layer, [name for name in names if name in held]


def classes_of(layer: Any) -> int:
    """Return the number of a head's classes, or 0 if it is no kind of linear layer."""
    if (inner := _unwrap(layer)[0]) is not None:
        return classes_of(inner)
    if not isinstance(layer, nn.Linear):
        return 0
    # A weight that is sharded or packed does not have the layer's shape.
    return len(layer.weight) if _is_bare(layer) and is_plain_linear(layer) else layer.out_features


def _is_bare(layer: Any) -> bool:
    """Whether a call of the layer runs its class's forward and nothing else."""
    hooks = compat.module_hooks(layer) or compat.has_global_module_hooks()
    return not hooks and "forward" not in layer.__dict__


def _is_product(layer: Any) -> bool:
    return _is_bare(layer) and is_plain_linear(layer) and not compat.is_wrapper(layer.weight)


def _adds_products(layer: Any, adapters: list[str]) -> bool:
    """Whether a wrapper of PEFT's adds to the logits only what `_adapted` does."""
    if not _is_bare(layer) or (getattr(layer, "merged", False) and layer.disable_adapters):
        return False  # in the second case its next call changes the weight
    plain = (x not in layer.lora_variant and _is_product(layer.lora_B[x]) for x in adapters)
    return all(plain) if _is_lora(layer) else not adapters or _is_product(layer.base_layer)


def _adapted(layer: Any, adapters: list[str], hidden: Tensor, product: Product) -> Product:
    input, weight, bias = product
    if not _is_lora(layer):
        return Product.of(input, layer.get_merged_weights(adapters), bias)
    # h W' + s A(h) B' is one product, of [h, s A(h)] and [W, B].
    input, weight, bias = product.gathered()
    inputs, weights = [input], [weight]
    for name in adapters:
        down, up, scaling = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        dropped = layer.lora_dropout[name](hidden.to(down.weight))
        inputs.append((down(dropped) * scaling).to(input))
        weights.append(up.weight.to(weight))
        if up.bias is not None:
            bias = (scaling * up.bias + (0 if bias is None else bias)).to(weight)
    return Product(torch.cat(inputs, -1), torch.cat(weights, -1), bias)


def run_head(head: Any, hidden: Tensor, compute: Compute) -> tuple[Any, ...] | Logits:
    """Return what is computed in the place of ``head(hidden)``'s product, or else its logits."""
    if _is_product(head):
        return compute(Product.of(hidden, head.weight, head.bias))
    inner, adapters = _unwrap(head)
    if inner is None or not _adds_products(head, adapters):
        return compat.untraced(through_hooks, head, hidden, classes_of(head), compute)
    if not adapters:
        return run_head(inner, hidden, compute)
    result = run_head(inner, hidden, lambda base: compute(_adapted(head, adapters, hidden, base)))
    return Logits(head(hidden), result.cause) if isinstance(result, Logits) else result


def logits_of(head: Any, hidden: Tensor) -> Tensor:
    """Return ``head(hidden)``, also from a head in another dtype than its model."""
    if _is_product(head):
        return Product.of(hidden, head.weight, head.bias).logits()
    if all(each.dtype is hidden.dtype for each in head.parameters()):
        return head(hidden)
    return compat.untraced(through_hooks, head, hidden, classes_of(head), None)[0]


def warn_of_logits(cause: str, advice: str = "") -> None:
    warnings.warn(
        f"rjm_fast builds this model's logits, because {cause}. The loss is the same, but it "
        f"takes more time and memory.{advice}",
        stacklevel=1,
    )
