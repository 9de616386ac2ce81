"""A stand-in for logits, which records what a model does to them instead of doing it.

It follows what the kernel can reproduce: moves, widening casts, a bias, positive factors, one tanh,
reshaping or selecting the positions, and dropping the last classes. Anything else builds the real
logits, and from then on every stand-in behaves as its tensor.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import compat
from ._attributes import assigned
from ._head import classes_of, head_of, logits_of, run_head, warn_of_logits
from ._hooked import no_linear_layer, replace_in
from ._product import Logits, Product, autocast_dtype, logits_dtype

_ADDITIONS = ("add", "__add__", "__radd__")
_DIVISIONS = ("div", "__truediv__")
_REARRANGEMENTS = ("view", "reshape", "flatten", "contiguous", "float")
_SIZES = (int, torch.SymInt)
_UNFOLLOWED = (
    "the model gives its logits to a custom autograd Function or to native code, which would lose "
    "their gradient; pass keep_logits=True to patch or patch_trainer"
)


class Projection(NamedTuple):
    """The logits as ``scale * z``, or ``cap * tanh(scale * z)``, of ``z = head(hidden) + bias``.

    Each method follows an operation, or returns None if the result is no such projection.
    """

    like: Tensor  # on the meta device, with the logits' shape and dtype
    device: torch.device
    # What has been done to the positions: each entry is an index, and the shape after it.
    selections: tuple[tuple[Any, tuple[int, ...]], ...] = ()
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def rows(self, input: Tensor) -> Tensor:
        """Return the head's input for each position of these logits."""
        for key, shape in self.selections:
            key = key.to(input.device) if isinstance(key, Tensor) else key
            input = input[key].reshape(*shape, input.shape[-1])
        return input.flatten(0, -2)

    def times(self, factor: float) -> Projection:
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor)

    def plus(self, other: Any) -> Projection | None:
        if self.cap is not None or type(other) not in (Tensor, nn.Parameter):
            return None
        fits = 0 < other.dim() <= self.like.dim() and other.device == self.device
        if not fits or not other.numel() == other.shape[-1] == self.like.shape[-1]:
            return None
        dtype = torch.promote_types(self.like.dtype, other.dtype)
        bias = other.flatten().to(dtype) / self.scale
        bias = bias if self.bias is None else self.bias[: len(bias)].to(bias.device) + bias
        return self._replace(bias=bias).cast(dtype)

    def cast(self, dtype: torch.dtype) -> Projection | None:
        widens = dtype is torch.float32 and self.like.dtype.itemsize < 4
        exact = widens or dtype is self.like.dtype
        return self._replace(like=self.like.to(dtype)) if exact else None

    def moved(self, *targets: Any, non_blocking: bool = False, **named: Any) -> Projection | None:
        result: Projection | None = self
        for target in (*targets, *named.values()):
            if result is None or type(target) not in (torch.dtype, torch.device, str, int):
                return None
            if isinstance(target, torch.dtype):
                result = result.cast(target)
            else:
                result = result._replace(device=torch.device(target))
        return result

    def selected(self, key: Any, like: Tensor) -> Projection:
        return self._replace(like=like, selections=(*self.selections, (key, like.shape[:-1])))

    def indexed(self, key: Any) -> Projection | None:
        if type(key) is Tensor and key.dtype is torch.bool and key.dim() < self.like.dim():
            kept = self.like.new_empty(int(key.sum()), *self.like.shape[key.dim() :])
            fits = key.shape == self.like.shape[: key.dim()]
            return self.selected(key.clone(), kept) if fits else None
        parts = key if isinstance(key, tuple) else (key,)
        if not parts or not all(isinstance(part, (slice, type(...))) for part in parts):
            return None
        like, given = self.like[key], [part for part in parts if part is not ...]
        spans = len(given) == self.like.dim() or (len(given) < len(parts) and parts[-1] is not ...)
        if not spans:
            return self.selected(key, like)
        if given[-1].start or given[-1].step not in (None, 1) or not like.shape[-1]:
            return None  # the classes that stay are not the first ones
        positions = (given if len(given) == self.like.dim() else parts)[:-1]
        return self.selected((*positions, slice(None)), like)

    def after(self, name: str, function: Any, rest: Any, named: Any) -> Projection | None:
        other: Any = rest[0] if len(rest) == 1 and not named else None
        if name in ("mul", "__mul__", "__rmul__", *_DIVISIONS):
            is_factor = isinstance(other, (int, float)) and 0 < other < math.inf
            return self.times(1 / other if name in _DIVISIONS else other) if is_factor else None
        if name in _ADDITIONS:
            return self.plus(other)
        if name == "tanh" and not rest and not named and self.cap is None:
            return self._replace(cap=1.0)
        if name == "to" or (name == "type" and isinstance(other, torch.dtype)):
            return self.moved(*rest, **named)
        if name == "__getitem__":
            return self.indexed(other)
        sizes = other if isinstance(other, (tuple, list)) else (*rest, *named.values())
        if name not in _REARRANGEMENTS or not all(isinstance(x, _SIZES) for x in sizes):
            return None
        like = function(self.like, *rest, **named)
        if like.dim() < 2 or like.shape[-1] != self.like.shape[-1]:
            return None
        return self.selected(..., like.to(self.like.dtype)).cast(like.dtype)


def _device_of(head: nn.Module, hidden: Tensor) -> torch.device:
    """Return where the head will leave its logits. Under ``device_map`` it moves its input."""
    for layer in head.modules():
        device = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return hidden.device


class HeadCall:
    """One call of the head, put off, and the operations that have been put off since."""

    def __init__(self, head: nn.Module, as_tensor: bool, hidden: Tensor) -> None:
        self.head, self.as_tensor = head, as_tensor
        self.hidden = hidden.clone()  # the model may change its own before the loss
        self.modes = (torch.is_grad_enabled(), autocast_dtype(hidden.device))
        self.steps: list[tuple[int, Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = []
        self.values: list[Tensor] = []
        self.cause = ""

    def output(self, classes: int) -> LazyLogits:
        like = torch.empty(
            *self.hidden.shape[:-1], classes, dtype=logits_dtype(self.hidden), device="meta"
        )
        return self.stand_in(Projection(like, _device_of(self.head, self.hidden)))

    def stand_in(self, projection: Projection) -> LazyLogits:
        """Return one for the result of the last step."""
        logits = compat.untraced(TensorLogits, projection.like) if self.as_tensor else LazyLogits()
        logits.call, logits.step, logits.projection = self, len(self.steps), projection
        return logits

    def can_follow(self) -> bool:
        """Whether an operation may be put off. Autocast changes none of those that are."""
        return not self.values and self.modes[0] == torch.is_grad_enabled()

    def build(self, cause: str, logits: Tensor | None = None) -> None:
        """Compute every stand-in at once, so that aliases and later changes in place are right."""
        with_grad, cast = self.modes
        if with_grad and not torch.is_grad_enabled() and compat.is_inside_function():
            raise RuntimeError(_UNFOLLOWED)
        if self.values:
            return
        device = self.hidden.device.type
        with torch.set_grad_enabled(with_grad), torch.autocast(device, cast, cast is not None):
            values = [logits_of(self.head, self.hidden) if logits is None else logits]
            for source, function, rest, named in self.steps:
                values.append(function(values[source], *rest, **named))
        self.values, self.cause = values, cause


def _apply(name: str, function: Any, arguments: Any, named: dict[str, Any]) -> Any:
    first, rest = arguments[0] if arguments else None, arguments[1:]
    if name in _ADDITIONS and not isinstance(first, LazyLogits) and len(rest) == 1:
        first, rest = rest[0], (first,)
    if isinstance(first, LazyLogits) and not first.call.values:
        if name == "device":
            return first.projection.device
        if name in ("dim", "ndim", "dtype", "shape", "size"):
            return function(first.projection.like, *rest, **named)
        followed = first.projection.after(name, function, rest, named)
        if followed is not None and first.call.can_follow():
            # The model may change its own tensors before the logits are built.
            rest = tuple([x.clone() if isinstance(x, Tensor) else x for x in rest])
            first.call.steps.append((first.step, function, rest, named))
            return first.call.stand_in(followed)
    cause = f"the model applies {name} to them"
    arguments, named = replace_in((arguments, named), LazyLogits, lambda lazy: lazy.tensor(cause))
    return function(*arguments, **named)


def _method(name: str) -> Callable[..., Any]:
    def on_tensor(tensor: Tensor, *rest: Any, **named: Any) -> Any:
        return getattr(tensor, name)(*rest, **named)

    return lambda *arguments, **named: _apply(name, on_tensor, arguments, named)


class LazyLogits:
    """No Tensor, so that torch.compile cannot put it into a graph, as it would for some calls."""

    call: HeadCall
    step: int
    projection: Projection

    def tensor(self, cause: str) -> Tensor:
        self.call.build(cause)
        return self.call.values[self.step]

    def if_built(self) -> Tensor | None:
        return self.call.values[self.step] if self.call.values else None

    def fuse(self, compute: Any, logit_scale: float = 1.0, softcap: float | None = None) -> Any:
        """Return ``compute(input, shard, logit_scale, softcap)``, on the head's device.

        Its arguments describe these logits, with the given scale and then softcap applied. If none
        can, the logits are built, and the result is None.
        """
        call, wanted = self.call, self.projection.times(logit_scale)
        moved = not call.can_follow() or call.modes[1] != autocast_dtype(call.hidden.device)
        if moved or (wanted.cap is not None and softcap is not None):
            cause = "changes the autocast or gradient mode" if moved else "has a softcap of its own"
            call.build(f"the model {cause}")
            return None
        scale, cap = wanted.scale * (wanted.cap or 1.0), wanted.cap or softcap

        def at_product(product: Product) -> Any:
            shard = product.shard(wanted.like.shape[-1])
            if wanted.bias is not None:
                added = wanted.bias[shard.classes].to(shard.weight.device)
                bias = added if shard.bias is None else added + shard.bias
                shard = shard._replace(bias=bias.to(shard.weight.dtype))
            return compute(wanted.rows(product.input), shard, scale, cap)

        result = run_head(call.head, call.hidden, at_product)
        if isinstance(result, Logits):
            call.build(result.cause, result.values)
            return None
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "a function")
        name = func.__self__.__name__ if name == "__get__" else name  # an attribute's
        return _apply(name, func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"logits have no attribute {name!r}")
        if callable(getattr(Tensor, name)):
            return lambda *rest, **named: _method(name)(self, *rest, **named)
        return _apply(name, lambda tensor: getattr(tensor, name), (self,), {})


class TensorLogits(LazyLogits, Tensor):
    """For code that may test their type or use an autograd Function: both pass over non-tensors."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # it also keeps this out of graphs
        raise RuntimeError(_UNFOLLOWED)


# Python looks operators up on the class, without __getattr__.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    for _special in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        if hasattr(Tensor, _special):
            setattr(LazyLogits, _special, _method(_special))
for _name in "neg pos abs eq ne lt le gt ge bool len iter getitem setitem".split():  # noqa: SIM905
    setattr(LazyLogits, f"__{_name}__", _method(f"__{_name}__"))


class DeferredHead:
    """Looks like the head, but a call returns a stand-in for the logits if it can."""

    def __init__(self, head: nn.Module, as_tensor: bool, on_use: Any) -> None:
        self._head, self._as_tensor, self._on_use = head, as_tensor, on_use
        self._classes = 0  # while calls are put off, the head's
        self._with_grad = torch.is_grad_enabled()
        self._calls: list[HeadCall] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        logits: Any
        if len(args) != 1 or kwargs:
            logits = self._head(*args, **kwargs)
        # A checkpointed head is called without gradient, and again in backward.
        elif self._classes and torch.is_grad_enabled() == self._with_grad:
            self._calls.append(HeadCall(self._head, self._as_tensor, *args))
            logits = self._calls[-1].output(self._classes)
        else:
            logits = logits_of(self._head, *args)
        self._on_use()
        return logits

    def __getattr__(self, name: str) -> Any:
        self._on_use()
        return getattr(self._head, name)


@contextlib.contextmanager
def deferred_head(model: Any, keep_logits: bool, as_tensor: bool, on_use: Any) -> Iterator[None]:
    """Within it, the model's logits are `LazyLogits`. It warns if they get built.

    ``on_use()`` is called whenever the model has used its head.
    """
    head = head_of(model)  # at each call: resizing, adapters and FSDP may all come later
    classes = 0 if keep_logits else classes_of(head)
    deferred = DeferredHead(head, as_tensor, on_use)
    owners = [model] if any(child is head for child in model.children()) else model.modules()
    # This hides the head from attribute access alone: the module tree stays as it is.
    hidden = [(x, {name: deferred}) for x in owners for name, y in x.named_children() if y is head]
    with assigned(*hidden, (deferred, {"_classes": classes})):
        yield
    unused = "the model does not call its head as usual" if classes else no_linear_layer(head)
    cause = max([call.cause for call in deferred._calls] or [unused])  # noqa: SLF001
    if cause and not keep_logits:
        warn_of_logits(cause, " Pass keep_logits=True to accept that without a warning.")
