"""How the logits, and the tensors that are shaped like them, lie in memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .signature import VECTOR_BYTES, AlignedPointer

_MIN_ACROSS_RUN = 32  # adjacent rows; fewer do not fill a warp

# A tensor's dtype, its bytes from an aligned address, and its strides; or None if it is absent.
Placement = tuple[torch.dtype, int, tuple[int, ...]] | None


def placement_of(tensor: Tensor | None) -> Placement:
    """Return all that its `TensorLayout` depends on, as a key that is quick to make."""
    if tensor is None:
        return None
    return tensor.dtype, tensor.data_ptr() % VECTOR_BYTES, tensor.stride()


class TensorLayout(NamedTuple):
    """A tensor as (outer, C, inner), in elements."""

    dtype: torch.dtype
    offset: int  # from the aligned address below it
    outer_stride: int
    class_stride: int
    inner_stride: int


class Geometry(NamedTuple):
    """A launch's dimensions and layouts, as the kernels see them."""

    outer: int
    classes: int
    inner: int
    across: bool  # neighbours in memory are rows, not classes
    logits: TensorLayout
    target: TensorLayout | None  # probabilities, or a teacher's logits
    grad: TensorLayout | None


def geometry_of(
    shape: tuple[int, ...], logits: Placement, target: Placement, grad: Placement
) -> Geometry:
    """Make adjacent rows the inner dimension, or drop an inner one that continues the outer."""
    outer, classes, inner = (*shape, 1)[:3]
    layouts: dict[str, TensorLayout] = {}
    for name, placement in {"logits": logits, "target": target, "grad": grad}.items():
        if placement is not None:
            dtype, misalignment, strides = placement
            offset, inner_stride = misalignment // dtype.itemsize, strides[2] if inner > 1 else 0
            layouts[name] = TensorLayout(dtype, offset, strides[0], strides[1], inner_stride)
    main = layouts["logits"]
    if inner == 1:
        across = 0 < main.outer_stride < main.class_stride
        if across:
            outer, inner = 1, outer
            for name, x in layouts.items():
                layouts[name] = x._replace(outer_stride=0, inner_stride=x.outer_stride)
    else:
        across = main.inner_stride < main.class_stride and inner >= _MIN_ACROSS_RUN
        if not across and all(x.outer_stride == inner * x.inner_stride for x in layouts.values()):
            outer, inner = outer * inner, 1
            for name, x in layouts.items():
                layouts[name] = x._replace(outer_stride=x.inner_stride, inner_stride=0)
    return Geometry(
        outer, classes, inner, across, layouts["logits"], layouts.get("target"), layouts.get("grad")
    )


class View(NamedTuple):
    """A tensor with a `TensorLayout`, as a kernel is given it."""

    base: Any  # the address rounded down to VECTOR_BYTES, so that its alignment is a fact
    offset: Any  # elements from there
    outer_stride: Any
    class_stride: Any
    inner_stride: Any


def view_types(element: str) -> View:
    return View(AlignedPointer(f"*{element}"), "i64", "i64", "i64", "i64")


_ABSENT = View(0, 0, 0, 0, 0)


def view_of(tensor: Tensor | None, layout: TensorLayout | None) -> View:
    if tensor is None or layout is None:
        return _ABSENT
    _, offset, outer_stride, class_stride, inner_stride = layout
    return View(tensor.data_ptr() & -VECTOR_BYTES, offset, outer_stride, class_stride, inner_stride)
