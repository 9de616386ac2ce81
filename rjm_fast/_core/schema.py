"""How a call travels through a registered operator: by name, as the options table says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends.interface import real_dtype
from .options import TABLE, tensors_among


def _names(arguments: str) -> list[str]:
    return [each.split()[1].partition("=")[0] for each in arguments.split(", ")]


class Schema:
    """A loss's tensors and reduction, an operator's own arguments, and then the options.

    Exported programs store it, so it may only grow at the end, by arguments with defaults.
    An option that kernels take as a number has a twin, for when it is a tensor.
    """

    def __init__(self, tensors: str, options_type: Any, own: str, results: int) -> None:
        self._tensors, self._options_type = _names(tensors), options_type
        fields = [
            name for name in options_type._fields if name in TABLE and TABLE[name].kernel_type
        ]
        self._defaults = {name: TABLE[name].default or 0 for name in fields}
        self._numbers = [name for name in fields if not TABLE[name].may_be_tensor]
        options = [
            f"{TABLE[name].kernel_type} {name}={self._default(name)}"
            if name in self._numbers
            else f"Tensor? {name}=None"
            for name in fields
        ]
        twins = [f"Tensor? {name}_tensor=None" for name in self._numbers]
        parts = [tensors, "Tensor? divisor, bool reduce", own, *options, *twins]
        arguments = ", ".join(parts)
        returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        self.text, self.names = f"({arguments}) -> {returned}", _names(arguments)

    def _default(self, name: str) -> Any:
        return (int if TABLE[name].kernel_type == "int" else float)(self._defaults[name])

    def arguments(self, tensors: Mapping[str, Tensor], options: Any) -> dict[str, Any]:
        """Return the operator's arguments, but for its own."""
        named: dict[str, Any] = {name: tensors.get(name) for name in self._tensors}
        named["reduce"] = options.reduce
        for name in (*self._defaults, "divisor"):
            value = getattr(options, name)
            if name in self._numbers:
                named[f"{name}_tensor" if isinstance(value, Tensor) else name] = value
            else:
                named[name] = None if value is None else as_tensor(value, tensors["input"])
        return named

    def parse(self, arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], Any, dict[str, Any]]:
        """Return the tensors, the options, and every argument by name."""
        # The dispatcher drops those at the end that equal their defaults.
        named = dict(zip(self.names, arguments, strict=False))
        values = {"reduce": named["reduce"], "divisor": named["divisor"]}
        for name in self._defaults:
            given = (named.get(f"{name}_tensor"), named.get(name), self._default(name))
            values[name] = next(value for value in given if value is not None)
        tensors = {name: named[name] for name in self._tensors if named[name] is not None}
        return tensors, self._options_type(**values), named


def as_tensor(value: float | Tensor, like: Tensor) -> Tensor:
    """Make a tensor of a number, in the one way that lets a trace keep the number symbolic."""
    if isinstance(value, Tensor):
        return value
    return torch.ones((), dtype=real_dtype(like.dtype), device=like.device) * value


def with_stand_ins(options: Any) -> Any:
    """Replace what a fake call cannot read by numbers that give results of the same shapes."""
    unread = [name for name in tensors_among(options) if not TABLE[name].may_be_tensor]
    return options._replace(**{name: TABLE[name].default or 0.5 for name in unread})


def filled(values: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    """Put an empty tensor for each result that is absent."""
    like = values[0]
    assert like is not None
    return tuple(like.new_empty(0) if value is None else value for value in values)
