"""Takes over at the product inside a head's own call, so that everything around it still runs.

Hooks and wrappers of ``forward`` are how large models are run. Before the product they gather or
load the weight. After it they free the weight, and tie to the logits whatever must happen before
the head's backward pass. So the loss is computed in the product's place, and the hooks get a
`Placeholder` for the logits. If they only pass it on, the loss stands, and its gradient waits until
the placeholder's has come back through them. If they read or keep it, it becomes the real logits.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._base import compat
from .._linear.module_access import is_plain_linear
from ._attributes import assigned
from ._product import Compute, Logits, Product, logits_dtype

_aten = torch.ops.aten
_ALIASES = (_aten.detach.default, _aten.alias.default)
_KEEP_LOGITS = "remove the hook, or pass keep_logits=True to patch or patch_trainer"


def replace_in(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """Replace the instances of a class, also within plain lists, tuples and dictionaries."""
    if isinstance(value, kind):
        return replacement(value)
    if type(value) in (list, tuple):
        return type(value)([replace_in(item, kind, replacement) for item in value])
    if type(value) is dict:
        return {key: replace_in(item, kind, replacement) for key, item in value.items()}
    return value


def no_linear_layer(head: nn.Module) -> str:
    return f"the head, a {type(head).__module__}.{type(head).__name__}, is no F.linear"


class _Source:
    """Computes the values of some placeholders, once one of them is read."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute = compute
        self.values: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self.issued: list[weakref.ref[Placeholder]] = []

    def placeholder(self, shape: Any, dtype: torch.dtype, device: torch.device) -> Placeholder:
        result = compat.tensor_without_storage(Placeholder, shape, dtype, device)
        result.source = self
        self.issued.append(weakref.ref(result))
        return result

    def alive(self) -> list[Placeholder]:
        return [each for reference in self.issued if (each := reference()) is not None]


class Placeholder(Tensor):
    """A tensor whose values are not computed while it is only aliased, moved or widened."""

    source: _Source

    def built(self) -> Tensor:
        values, key = self.source.values, (self.device, self.dtype)
        if key not in values:
            values[key] = self.source.compute().to(*key)
        return values[key]

    def twin(self) -> Placeholder:
        return self.source.placeholder(self.shape, self.dtype, self.device)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, named = args[0], kwargs or {}
        if isinstance(first, Placeholder) and not first.source.values:
            if func in _ALIASES or (func is _aten.view.default and first.shape == tuple(args[1])):
                return first.twin()
            is_gradient = first.source.compute is _unknown_gradient
            if is_gradient and func is _aten.isnan.default:  # asked by detect_anomaly
                return torch.zeros((), dtype=torch.bool, device=first.device).expand(first.shape)
            if func is compat.CONVERSION:
                device, dtype = named.get("device") or first.device, named.get("dtype", first.dtype)
                # A gradient is narrowed where its tensor was widened.
                is_exact = is_gradient or _widens(first.dtype, dtype)
                if is_exact and (device, dtype) != (first.device, first.dtype):
                    return first.source.placeholder(first.shape, dtype, device)
        args, named = replace_in((args, named), Placeholder, Placeholder.built)
        return func(*args, **named)


def _widens(dtype: torch.dtype, to: torch.dtype) -> bool:
    return torch.promote_types(dtype, to) is to


def _unknown_gradient() -> Tensor:
    raise RuntimeError(
        f"a hook on the head reads the logits' gradient, which is never built; {_KEEP_LOGITS}"
    )


def _logits_in(dtype: torch.dtype, product: Product) -> Tensor:
    weight = product.weight
    if compat.has_own_storage(weight) and not weight.untyped_storage().nbytes():
        raise RuntimeError(
            f"a hook on the head reads the logits after its weight has been freed; {_KEEP_LOGITS}"
        )
    with torch.autocast(product.input.device.type, enabled=False):
        return product.map(lambda x: x.to(dtype)).logits()


class _BeforeHooks(torch.autograd.Function):
    """Gives a placeholder for the product. Its backward lets the results' gradients go on."""

    @staticmethod
    def forward(ctx: Any, waiting: list[Any], dtype: torch.dtype, *tensors: Any) -> Placeholder:
        input, weight, _ = operands = tensors[:3]
        ctx.save_for_backward(*operands)
        ctx.waiting, ctx.results = waiting, len(tensors) - 3
        # An alias keeps the values of a weight that ZeRO-3 shards again.
        product = Product(*operands).map(Tensor.detach)
        source = _Source(functools.partial(_logits_in, dtype, product))
        return source.placeholder((*input.shape[:-1], len(weight)), dtype, input.device)

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        if isinstance(grad_logits, Placeholder):
            return None, None, None, None, None, *ctx.waiting.pop()
        # The logits were built after all, so this is the backward pass of a linear layer.
        needs, create_graph = ctx.needs_input_grad[2:5], torch.is_grad_enabled()
        with torch.enable_grad():
            # These views keep a tied weight's gradient apart from that through the input.
            product = Product(*ctx.saved_tensors).map(lambda x: x.view_as(x))
            wanted = [x for x, needed in zip(product, needs, strict=True) if needed]
            logits = _logits_in(grad_logits.dtype, product)
        grads = iter(torch.autograd.grad(logits, wanted, grad_logits, create_graph=create_graph))
        return None, None, *(next(grads) if x else None for x in needs), *[None] * ctx.results


class _AfterHooks(torch.autograd.Function):
    """Makes the results depend on the head's output, and gives that output again."""

    @staticmethod
    def forward(ctx: Any, waiting: list[Any], output: Placeholder, results: list[Tensor]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.waiting, ctx.like = waiting, (output.shape, output.dtype, output.device)
        return output.twin(), *(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor | None, *grad_results: Tensor | None) -> Any:
        if grad_logits is None:
            ctx.waiting.append(grad_results)
            grad_logits = _Source(_unknown_gradient).placeholder(*ctx.like)
        return None, grad_logits, None


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _AtProduct(TorchFunctionMode):
    """Computes in the place of the first ``F.linear`` that gives logits of the expected shape."""

    def __init__(self, head: nn.Module, shape: tuple[int, ...], compute: Compute | None) -> None:
        super().__init__()
        self.shape, self.compute, self.with_grad = shape, compute, torch.is_grad_enabled()
        self.sharded: list[Any] = [each for each in head.parameters() if compat.is_dtensor(each)]
        self.cause = no_linear_layer(head)
        self.busy = False
        self.results: tuple[Any, ...] = ()
        self.source: _Source | None = None
        self.waiting: list[Any] = []  # the results' gradients, between the two Functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_linear = getattr(func, "__name__", "") == "linear" and not self.busy
        return (self.linear if is_linear else func)(*args, **(kwargs or {}))

    def forward(self, layer: Any, input: Tensor) -> Tensor:
        return self.linear(input, layer.weight, layer.bias)

    def linear(self, input: Any, weight: Any, bias: Any = None) -> Tensor:
        with assigned((self, {"busy": True})):
            product = self._product(input, weight, bias) if self.source is None else None
            if product is None:
                return F.linear(input, weight, bias)
            if self.compute is None:
                return F.linear(*Product.of(input, weight, bias))
            self.results = self.compute(product)
            dtype, results = logits_dtype(product.input), filter(_has_gradient, self.results)
            logits = _BeforeHooks.apply(self.waiting, dtype, *product, *results)
            self.source = logits.source
            if compat.is_dtensor(product.weight):
                from torch.distributed.tensor import DTensor, Replicate

                # Each rank seems to have all logits already, so no hook has any to gather.
                return DTensor.from_local(logits, product.weight.device_mesh, [Replicate()])
            return logits

    def _product(self, input: Any, weight: Any, bias: Any) -> Product | None:
        """Return the operands, if a fused loss can stand for this product."""
        if compat.is_dtensor(weight) and not compat.is_dtensor(input):
            # FSDP's shard, in a head that is called outside its model. Ranks have their own rows.
            input, weight, bias = Product(input, weight, bias).gathered()
        weight, bias = self._as_dtensor(weight), self._as_dtensor(bias)
        if compat.is_dtensor(weight):
            by_class = len(weight.placements) == 1 and weight.placements[0].is_shard(0)
            if not by_class or not all(x.is_replicate() for x in getattr(input, "placements", ())):
                self.cause = "the head is sharded, but not by its classes"
                return None
            input = input.to_local() if compat.is_dtensor(input) else input
        elif compat.is_wrapper(weight) or not weight.is_floating_point():
            self.cause = f"the head's weight is a {type(weight).__name__}"
            return None
        fits = (*input.shape[:-1], len(weight)) == self.shape
        # Gradients are off inside an autograd Function, such as a quantised layer's.
        if not fits or torch.is_grad_enabled() != self.with_grad:
            return None
        return Product.of(compat.wait_for_collective(input), weight, bias)

    def _as_dtensor(self, tensor: Any) -> Any:
        """Without gradients, Transformers' tensor parallelism gives the product a local shard."""
        if tensor is None or not compat.has_own_storage(tensor):
            return tensor
        return next((x for x in self.sharded if x.to_local().is_set_to(tensor)), tensor)


def through_hooks(
    head: nn.Module, hidden: Tensor, classes: int, compute: Compute | None
) -> tuple[Any, ...] | Logits:
    """Call the head, and return what is computed in its product's place, or else its logits."""
    has_backward_hooks = compat.module_hooks(head, ("backward_pre", "backward"))
    mode = _AtProduct(head, (*hidden.shape[:-1], classes), None if has_backward_hooks else compute)
    # DeepSpeed puts a Function of its own under the name F.linear, which no mode sees.
    plain = [x for x in head.modules() if is_plain_linear(x) and "forward" not in vars(x)]
    with assigned(*((x, {"forward": functools.partial(mode.forward, x)}) for x in plain)), mode:
        output = head(hidden)
    if (source := mode.source) is None:
        return Logits(output, "the head has backward hooks" if has_backward_hooks else mode.cause)
    if not isinstance(output, Placeholder):
        return Logits(output, "the head does more to them after its product")

    results = [each.detach() for each in mode.results if _has_gradient(each)]
    output, *tied = _AfterHooks.apply(mode.waiting, output, results)
    if source.values or len(source.alive()) > 1:
        for placeholder in source.alive():
            placeholder.built()  # now, before the weight changes
        return Logits(output.clone(), "a hook on the head reads them or keeps them")
    return tuple(tied.pop(0) if _has_gradient(each) else each for each in mode.results)
