"""Reads from an `nn.Sequential` what the Rademacher bounds need, and refuses what they exclude."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base import compat
from .._base.checks import describe
from ._arguments import as_finite_float64

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_POOLS = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
_SPATIAL_DIMS = dict(zip((*_CONVOLUTIONS, *_POOLS), (1, 2, 3, 1, 2, 3), strict=True))
DENSE_LAYERS: tuple[type[nn.Module], ...] = (nn.Linear, nn.ReLU, nn.Flatten)
CONVOLUTIONAL_LAYERS: tuple[type[nn.Module], ...] = (*DENSE_LAYERS, *_CONVOLUTIONS, *_POOLS)


class Kernel(NamedTuple):
    norm: float  # Frobenius
    size: int  # the positions that one filter covers: the paper's a_i


class Architecture(NamedTuple):
    kernels: list[Kernel]
    output_positions: int  # the paper's M_L / k_L


def read_network(
    network: nn.Sequential, sample_shape: torch.Size, covered: tuple[type[nn.Module], ...]
) -> Architecture:
    if not _is_plain_sequence(network):
        raise TypeError(
            f"network must be an nn.Sequential that does not override forward, "
            f"got {describe(network)}"
        )
    kernels, positions = [], 1
    shape = (1, *sample_shape)
    for name, layer in _named_layers(network, "network"):
        _check_covered(name, layer, covered)
        shape = _output_shape(name, layer, shape)
        if isinstance(layer, nn.Linear):
            # A dense layer is one filter position that covers the whole map before it.
            kernels.append(Kernel(_norm(name, layer.weight), positions))
            positions = 1
        elif isinstance(layer, _CONVOLUTIONS):
            kernels.append(Kernel(_norm(name, layer.weight), math.prod(layer.kernel_size)))
        # A pool needs no factor: folded into the next layer, a window of n positions multiplies
        # that kernel's size by n and divides its squared norm by n.
        if type(layer) in _SPATIAL_DIMS:
            positions = math.prod(shape[2:])
    if not kernels:
        raise ValueError("network must have a layer with weights, got none")
    return Architecture(kernels, positions)


def _is_plain_sequence(module: object) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _named_layers(module: Any, path: str) -> Iterator[tuple[str, nn.Module]]:
    name = f"{path} ({type(module).__name__})"
    if compat.module_hooks(module, ("forward_pre", "forward")):
        raise ValueError(f"{name} has a forward hook, which may change what it computes")
    if not _is_plain_sequence(module):
        yield name, module
        return
    # Not named_children, which would count a layer that is used twice only once.
    for index, layer in enumerate(module):
        yield from _named_layers(layer, f"{path}[{index}]")


def _check_covered(name: str, layer: nn.Module, covered: tuple[type[nn.Module], ...]) -> None:
    if type(layer) not in covered:  # a subclass may compute anything
        kinds = ", ".join(kind.__name__ for kind in covered)
        raise ValueError(f"{name} is not covered by this bound, which takes only {kinds}")
    if getattr(layer, "bias", None) is not None:
        raise ValueError(f"{name} has a bias, which the bound does not cover: use bias=False")
    if isinstance(layer, _CONVOLUTIONS) and layer.padding_mode != "zeros":
        raise ValueError(f"{name} must have padding_mode='zeros', got {layer.padding_mode!r}")
    if isinstance(layer, _POOLS) and not _averages_disjoint_windows(layer):
        raise ValueError(
            f"{name} must average whole, disjoint windows: stride equal to kernel_size, and no "
            "padding, ceil_mode or divisor_override"
        )


def _averages_disjoint_windows(pool: nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d) -> bool:
    def each_dim(value: Any) -> list[int]:
        return torch.tensor(value).expand(_SPATIAL_DIMS[type(pool)]).tolist()

    return (
        each_dim(pool.stride) == each_dim(pool.kernel_size)
        and not any(each_dim(pool.padding))
        and not pool.ceil_mode
        and getattr(pool, "divisor_override", None) is None
    )


def _output_shape(name: str, layer: nn.Module, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Run one sample of zeros through the layer."""
    got = f"samples of shape {shape[1:]}"
    # With another number of dimensions, torch would mix samples or share weights between rows.
    if isinstance(layer, nn.Linear) and len(shape) != 2:
        raise ValueError(f"{name} needs samples that are vectors, as after nn.Flatten, got {got}")
    dims = _SPATIAL_DIMS.get(type(layer))
    if dims is not None and len(shape) != 2 + dims:
        raise ValueError(f"{name} needs samples with channels and {dims} more dims, got {got}")
    if isinstance(layer, nn.Flatten) and (
        layer.start_dim != 1 or layer.end_dim not in (-1, len(shape) - 1)
    ):
        raise ValueError(f"{name} must flatten each whole sample: start_dim=1 and end_dim=-1")
    like = getattr(layer, "weight", torch.empty(0))
    try:
        with torch.no_grad():
            return tuple(layer(like.new_zeros(shape)).shape)
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"{name} cannot take {got}: {error}") from error


def _norm(name: str, weight: Tensor) -> float:
    return float(as_finite_float64(f"the weight of {name}", weight).norm())
