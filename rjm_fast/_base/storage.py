"""Tells when a kernel may read or write a tensor's memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from . import compat


def _span_bytes(tensor: Tensor) -> int:
    """Return the distance from the tensor's first byte to just past its last."""
    if tensor.is_contiguous():  # as an empty one always is
        return tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def is_readable(name: str, tensor: Tensor) -> bool:
    """Whether the tensor's values lie at its address. Not for use under torch.compile.

    Raises:
        RuntimeError: They should, but its storage has been freed or shrunk.
    """
    if type(tensor) is not Tensor and not compat.has_own_storage(tensor):
        return False
    try:
        held = tensor.untyped_storage().nbytes()
        span = _span_bytes(tensor)
    except RuntimeError:  # sparse, batched or lazy
        return False
    needed = span + tensor.storage_offset() * tensor.itemsize
    if span and held < needed and not compat.is_zero_tensor(tensor):
        raise RuntimeError(
            f"{name} needs {needed} bytes of storage and has {held}: its storage was freed or "
            "shrunk (FSDP does this to a parameter outside its module's passes)"
        )
    return not (tensor.is_neg() or tensor.is_nested) and (not span or tensor.data_ptr() != 0)


def may_check_values(name: str, tensor: Tensor) -> bool:
    """Whether looking at them, through vmap's wrappers, costs no sync and breaks no trace."""
    if not tensor.is_cpu or compat.is_tracing():
        return False
    return is_readable(name, torch.func.debug_unwrap(tensor))


def require_readable(tensors: Mapping[str, Tensor]) -> None:
    """Raise unless a kernel can read these, which have been in others' hands since their check."""
    for name, tensor in tensors.items():
        if not is_readable(name, tensor):
            raise RuntimeError(
                f"{name} must still have memory of its own, got {type(tensor).__name__}"
            )


def check_not_freed(name: str, tensor: Tensor) -> None:
    if not (torch.compiler.is_dynamo_compiling() or compat.is_jit_tracing()):
        is_readable(name, tensor)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may share an address. Exotic interleavings count as overlapping."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride <= reach:
                return tensor.numel() > 0
            reach += stride * (size - 1)
    return False


def spans_meet(first: Tensor, second: Tensor) -> bool:
    starts = first.data_ptr(), second.data_ptr()
    return max(starts) < min(starts[0] + _span_bytes(first), starts[1] + _span_bytes(second))


def keeps_more_than_itself(logits: Tensor) -> bool:
    """Whether saving this view, such as ``logits[:, -1]``, would keep far more memory alive.

    Under hooks it is not kept, and a copy would hide a change to it.
    """
    return (
        logits.grad_fn is not None
        and logits.untyped_storage().nbytes() > 2 * logits.nbytes > 0
        and not compat.has_saved_tensor_hooks()
    )


def may_overwrite(logits: Tensor) -> bool:
    """Whether backward may write over the logits, as far as forward can tell.

    Nodes that are made later run before the loss's own, so only earlier ones matter. The version
    counter would not protect those that saved the logits through hooks, or reach them by closure.
    """
    if compat.is_tracing() or compat.has_saved_tensor_hooks() or not isinstance(logits, Tensor):
        return False
    return compat.is_fresh_and_unshared(logits) and not overlaps_itself(logits)


Versions = dict[str, Callable[[], bool]]  # by name: whether the tensor has changed since


def track_versions(tensors: Mapping[str, Tensor]) -> Versions:
    """Note the versions of tensors that backward depends on, and that autograd will not check."""
    return {
        name: compat.track_version(tensor)
        for name, tensor in tensors.items()
        if compat.has_own_storage(tensor) and not tensor.is_inference()
    }


def check_versions(versions: Versions) -> None:
    for name, has_changed in versions.items():
        if has_changed():
            raise RuntimeError(
                f"{name} was modified by an inplace operation after the loss was computed, and its "
                "backward pass needs the earlier values; change a clone instead"
            )
