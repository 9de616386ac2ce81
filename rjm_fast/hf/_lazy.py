"""A stand-in for logits, which records what a model does to them instead of doing it.

It follows what the kernel can reproduce: widening casts, a bias, positive factors, one tanh, and
reshaping or slicing the positions. Anything else builds the real logits, and from then on every
stand-in behaves as its tensor.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import compat
from ._head import classes_of, head_of, obstacle, with_operands

_ADDITIONS = ("add", "__add__", "__radd__")
_DIVISIONS = ("div", "__truediv__")
_REARRANGEMENTS = ("view", "reshape", "flatten", "contiguous", "__getitem__", "float", "to", "type")
_UNFOLLOWED = (
    "the model gives its logits to a custom autograd Function or to native code, which would lose "
    "their gradient; pass keep_logits=True to patch or patch_trainer"
)


class Projection(NamedTuple):
    """The logits as ``scale * z``, or ``cap * tanh(scale * z)``, of ``z = head(hidden) + bias``.

    Each method follows an operation, or returns None if the result is no such projection.
    """

    hidden: Tensor
    like: Tensor  # on the meta device, with the logits' shape and dtype
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> Projection:
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor)

    def plus(self, other: Any) -> Projection | None:
        if self.cap is not None or type(other) not in (Tensor, nn.Parameter):
            return None
        fits = 0 < other.dim() <= self.hidden.dim() and other.device == self.hidden.device
        if not fits or not other.numel() == other.shape[-1] == self.like.shape[-1]:
            return None
        like = self.like.to(torch.promote_types(self.like.dtype, other.dtype))
        bias = other.flatten().to(like.dtype) / self.scale
        return self._replace(bias=bias if self.bias is None else self.bias + bias).rearranged(like)

    def rearranged(self, like: Tensor, key: Any = ...) -> Projection | None:
        widens = like.dtype is torch.float32 and self.like.dtype.itemsize < 4
        hidden, features = self.hidden if key is ... else self.hidden[key], self.hidden.shape[-1]
        whole = like.shape[-1:] == self.like.shape[-1:] and hidden.shape[-1] == features
        if not whole or not (widens or like.dtype is self.like.dtype):
            return None
        return self._replace(like=like, hidden=hidden.reshape(*like.shape[:-1], features))

    def after(self, name: str, function: Any, rest: Any, named: Any) -> Projection | None:
        other: Any = rest[0] if len(rest) == 1 and not named else None
        if name in ("mul", "__mul__", "__rmul__", *_DIVISIONS):
            is_factor = isinstance(other, (int, float)) and 0 < other < math.inf
            return self.times(1 / other if name in _DIVISIONS else other) if is_factor else None
        if name in _ADDITIONS:
            return self.plus(other)
        if name == "tanh" and not rest and not named and self.cap is None:
            return self._replace(cap=1.0)
        if name == "to" and isinstance(other, torch.device):
            return self if other == self.hidden.device else None
        parts = other if isinstance(other, (tuple, list)) else (*rest, *named.values())
        kinds = (slice, type(...)) if name == "__getitem__" else (int, torch.SymInt, torch.dtype)
        if name not in _REARRANGEMENTS or not all(isinstance(part, kinds) for part in parts):
            return None
        if name in ("to", "type") and not (len(parts) == 1 and isinstance(parts[0], torch.dtype)):
            return None
        key = other if name == "__getitem__" else ...
        return self.rearranged(function(self.like, *rest, **named), key)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


class HeadCall:
    """One call of the head, put off, and the operations that have been put off since."""

    def __init__(self, head: nn.Module, as_tensor: bool, hidden: Tensor) -> None:
        self.head, self.as_tensor = head, as_tensor
        self.hidden = hidden.clone()  # the model may change its own before the loss
        self.modes = (torch.is_grad_enabled(), _autocast_dtype(hidden.device))
        self.steps: list[tuple[int, Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = []
        self.values: list[Tensor] = []
        self.cause = ""

    def output(self) -> LazyLogits:
        own, cast = self.hidden.dtype, self.modes[1]
        dtype = own if cast is None or own is torch.float64 else cast
        like = torch.empty(
            *self.hidden.shape[:-1], classes_of(self.head), dtype=dtype, device="meta"
        )
        return self.stand_in(Projection(self.hidden, like))

    def stand_in(self, projection: Projection) -> LazyLogits:
        """Return one for the result of the last step."""
        logits = compat.untraced(TensorLogits, projection.like) if self.as_tensor else LazyLogits()
        logits.call, logits.step, logits.projection = self, len(self.steps), projection
        return logits

    def can_follow(self) -> bool:
        """Whether an operation may be put off. Autocast changes none of those that are."""
        return not self.values and self.modes[0] == torch.is_grad_enabled()

    def build(self, cause: str) -> None:
        """Compute every stand-in at once, so that aliases and later changes in place are right."""
        with_grad, cast = self.modes
        if with_grad and not torch.is_grad_enabled() and compat.is_inside_function():
            raise RuntimeError(_UNFOLLOWED)
        if self.values:
            return
        device = self.hidden.device.type
        with torch.set_grad_enabled(with_grad), torch.autocast(device, cast, cast is not None):
            values = [self.head(self.hidden)]
            for source, function, rest, named in self.steps:
                values.append(function(values[source], *rest, **named))
        self.values, self.cause = values, cause


def replace_lazy(value: Any, replacement: Callable[[LazyLogits], Any]) -> Any:
    """Replace the stand-ins in a value, also within plain lists, tuples and dictionaries."""
    if isinstance(value, LazyLogits):
        return replacement(value)
    if type(value) in (list, tuple):
        return type(value)([replace_lazy(item, replacement) for item in value])
    if type(value) is dict:
        return {key: replace_lazy(item, replacement) for key, item in value.items()}
    return value


def _apply(name: str, function: Any, arguments: Any, named: dict[str, Any]) -> Any:
    first, rest = arguments[0] if arguments else None, arguments[1:]
    if name in _ADDITIONS and not isinstance(first, LazyLogits) and len(rest) == 1:
        first, rest = rest[0], (first,)
    if isinstance(first, LazyLogits) and not first.call.values:
        hidden, like, *_ = first.projection
        if name in ("device", "dim", "ndim", "dtype", "shape", "size"):
            return function(hidden if name == "device" else like, *rest, **named)
        followed = first.projection.after(name, function, rest, named)
        if followed is not None and first.call.can_follow():
            if name in _ADDITIONS:  # the model may change its own before the logits are built
                rest = (rest[0].clone(),)
            first.call.steps.append((first.step, function, rest, named))
            return first.call.stand_in(followed)
    cause = f"the model applies {name} to them"
    arguments, named = replace_lazy((arguments, named), lambda lazy: lazy.tensor(cause))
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
        """Return ``compute(hidden, weight, linear_bias=, logit_scale=, softcap=)``.

        Its arguments describe these logits, with the given scale and then softcap applied. If none
        can, the logits are built, and the result is None.
        """
        call, wanted = self.call, self.projection.times(logit_scale)
        moved = not call.can_follow() or call.modes[1] != _autocast_dtype(wanted.hidden.device)
        if moved or (wanted.cap is not None and softcap is not None):
            cause = "changes the autocast or gradient mode" if moved else "has a softcap of its own"
            call.build(f"the model {cause}")
            return None
        scale, cap = wanted.scale * (wanted.cap or 1.0), wanted.cap or softcap

        def with_bias(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
            if wanted.bias is not None:
                bias = (wanted.bias if bias is None else wanted.bias + bias).to(weight.dtype)
            return compute(hidden, weight, linear_bias=bias, logit_scale=scale, softcap=cap)

        return with_operands(call.head, wanted.hidden, with_bias)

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


def assign(module: nn.Module, values: dict[str, Any]) -> dict[str, Any]:
    """Set entries of the module's ``__dict__``, or remove those that are None. Return the undo."""
    attributes = module.__dict__
    earlier = {name: attributes.get(name) for name in values}
    for name, value in values.items():
        if value is not None:
            attributes[name] = value
        elif name in attributes:
            del attributes[name]
    return earlier


@contextlib.contextmanager
def assigned(*changes: tuple[Any, dict[str, Any]]) -> Iterator[None]:
    """Within it, each owner has been given its values by `assign`."""
    undo = [(owner, assign(owner, values)) for owner, values in changes]
    try:
        yield
    finally:
        for owner, earlier in undo:
            assign(owner, earlier)


class DeferredHead:
    """Looks like the head, but a call returns a stand-in for the logits if it can."""

    def __init__(self, head: nn.Module, as_tensor: bool, on_use: Any) -> None:
        self._head, self._defers, self._as_tensor, self._on_use = head, False, as_tensor, on_use
        self._with_grad = torch.is_grad_enabled()
        self._calls: list[HeadCall] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A checkpointed head is called without gradient, and again in backward.
        if self._defers and torch.is_grad_enabled() == self._with_grad and args and not kwargs:
            self._calls.append(HeadCall(self._head, self._as_tensor, *args))
            logits = self._calls[-1].output()
        else:
            logits = self._head(*args, **kwargs)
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
    cause = "" if keep_logits else obstacle(head)
    deferred = DeferredHead(head, as_tensor, on_use)
    owners = [model] if any(child is head for child in model.children()) else model.modules()
    # This hides the head from attribute access alone: the module tree stays as it is.
    hidden = [(x, {name: deferred}) for x in owners for name, y in x.named_children() if y is head]
    with assigned(*hidden, (deferred, {"_defers": not (keep_logits or cause)})):
        yield
    causes = [call.cause for call in deferred._calls]
    cause = cause or (max(causes) if causes else "the model does not call its head as usual")
    if cause and not keep_logits:
        warnings.warn(
            f"rjm_fast builds this model's logits, because {cause}. The loss is the same, but it "
            "takes more time and memory. Pass keep_logits=True to accept that without a warning.",
            stacklevel=1,
        )
