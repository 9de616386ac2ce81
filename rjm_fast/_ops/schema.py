"""How a call travels through a registered operator: every argument by its name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.layout import widest_dtype
from .options import TABLE, moved_to


def names_in(arguments: str) -> list[str]:
    """Return the names of arguments as a schema lists them, such as "Tensor a, int b=1"."""
    return [each.split()[1].partition("=")[0] for each in arguments.split(", ")]


def _number_default(name: str) -> float:
    """A schema's numbers are never absent, so 0 stands for an option that is None."""
    return TABLE[name].default or 0.0


class Schema:
    """A loss's tensors and reduction, an operator's own arguments, and then the loss's options.

    Exported programs store it, so it may only grow at the end, by arguments with defaults. An
    option that kernels read on the device is always a tensor here, so that a value which changes
    compiles nothing. Each of the others is a number, and has a twin for when it is a tensor.
    """

    def __init__(self, tensors: str, own: str, options: Sequence[str], results: int) -> None:
        self.tensors, self._options = names_in(tensors), options
        declared, twins = [], []
        for name in options:
            if TABLE[name].on_device:
                declared.append(f"Tensor? {name}=None")
            else:
                default = _number_default(name)
                declared.append(f"{type(default).__name__} {name}={default}")
                twins.append(f"Tensor? {name}_tensor=None")
        arguments = ", ".join([tensors, "Tensor? divisor, bool reduce", own, *declared, *twins])
        returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        self.text, self.names = f"({arguments}) -> {returned}", names_in(arguments)
        self._own = names_in(own)

    def arguments(
        self, tensors: Mapping[str, Tensor], options: Mapping[str, Any], own: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the operator's arguments. Its own may also be among the options."""
        device, values = tensors["input"].device, {**options, **own}
        named: dict[str, Any] = {name: tensors.get(name) for name in self.tensors}
        named |= {name: values.get(name) for name in (*self._own, "reduce")}
        normalizer = options["normalizer"]
        named["divisor"] = None if normalizer is None else on_device(normalizer, device)
        for name in self._options:
            value = options[name]
            if TABLE[name].on_device:
                named[name] = on_device(value, device)
            elif value is not None:
                named[f"{name}_tensor" if isinstance(value, Tensor) else name] = value
        return named

    def parse(
        self, arguments: Sequence[Any]
    ) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, Any]]:
        """Undo `arguments`: return the tensors, the options and the operator's own."""
        # The dispatcher drops those at the end that equal their defaults.
        named = dict(zip(self.names, arguments, strict=False))
        options = {"reduce": named["reduce"], "normalizer": named["divisor"]}
        for name in self._options:
            value, default = named.get(f"{name}_tensor"), TABLE[name].default
            value = named.get(name) if value is None else value
            is_absent = value is None or (default is None and type(value) is float and value == 0)
            options[name] = default if is_absent else value
        tensors = {name: named[name] for name in self.tensors if named[name] is not None}
        return tensors, options, {name: named[name] for name in self._own}


def on_device(value: float | Tensor, device: torch.device) -> Tensor:
    """Make a 0-d tensor on the device, by operations that a trace records.

    A number stays symbolic this way. A CPU tensor is copied in each step, where a CUDA graph would
    otherwise replay the value that the operator read while it was recorded.
    """
    if isinstance(value, Tensor):
        return moved_to(value, device)
    return torch.ones((), dtype=widest_dtype(device), device=device) * value
