"""Reuses the memory of large CPU buffers, since fresh pages cost more than the kernels do.

A buffer is an ordinary tensor, with a resizable storage from torch's allocator. Torch keeps a
storage's Python object for as long as any tensor, array or other reference uses that storage. When
the object is destroyed, and before torch frees the memory, the memory is moved to a spare storage.

Autograd adds in place only to a gradient whose storage has no Python object. So that object is
made late, when the tensor itself dies.

Either may die on any thread and between any two lines, so a lock could deadlock. Each change to
the shared containers is one atomic operation.
"""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType

from torch import Tensor, UntypedStorage

from .._core import compat

# Smaller blocks stay in malloc's heap, and may hold no whole huge page.
REUSED_FROM_BYTES = 4 << 20
# As many as a head uses at once: its weight in another dtype, that weight's gradient, and a chunk.
_MOST_SPARES = 3
# A spare serves a buffer of down to half its size, so that a batch size which varies still hits.
_MOST_SLACK = 2

_spares: collections.deque[UntypedStorage] = collections.deque(maxlen=_MOST_SPARES)
_watched: dict[int, weakref.ref[object]] = {}  # a callback needs its reference kept


def prepare(fresh: Tensor, kernels: ModuleType) -> None:
    """Give a new, dense and unwritten tensor pages that are in place, or else huge ones."""
    spare = _take_spare(fresh.nbytes)
    nbytes = fresh.nbytes if spare is None else spare.nbytes()
    if spare is None:
        kernels.advise_huge_pages(fresh.data_ptr(), nbytes)
    else:
        compat.move_memory(spare, fresh)
    if compat.CAN_MOVE_MEMORY:
        _at_death(fresh, functools.partial(_watch_storage, kernels, fresh.data_ptr(), nbytes))


def release() -> None:
    """Free the memory that is kept for reuse. Whoever measures memory calls this first."""
    _spares.clear()


def _take_spare(nbytes: int) -> UntypedStorage | None:
    """Return the smallest spare that fits. If none does, free those that have been outgrown."""
    spares = sorted(_spares.copy(), key=UntypedStorage.nbytes)
    for spare in spares:
        if nbytes <= spare.nbytes() <= _MOST_SLACK * nbytes and _claim(spare):
            return spare
    for spare in spares:
        if spare.nbytes() < nbytes:
            _claim(spare)
    return None


def _claim(spare: UntypedStorage) -> bool:
    try:
        _spares.remove(spare)
    except ValueError:  # another thread was first
        return False
    return True


def _at_death(value: object, action: Callable[[int], None]) -> None:
    """Have action(id of the value) called while the value is being destroyed."""
    key, is_exiting = id(value), sys.is_finalizing  # at exit, this module may go first

    def callback(_: object) -> None:
        if not is_exiting():
            del _watched[key]
            action(key)

    _watched[key] = weakref.ref(value, callback)


def _watch_storage(kernels: ModuleType, address: int, nbytes: int, tensor_id: int) -> None:
    with compat.without_torch_function():
        storage = kernels.call_on_dying(Tensor.untyped_storage, tensor_id)
    if storage is None or storage.device.type != "cpu":
        return
    is_last_use = compat.watch_storage_uses(storage)

    def take_back(storage_id: int) -> None:
        spare = UntypedStorage(device="cpu")
        if is_last_use():
            kernels.call_on_dying(functools.partial(compat.swap_storages, spare), storage_id)
        # The user may have resized it, shared it, or fixed its size by showing it to NumPy.
        is_ordinary = spare.resizable() and not spare.is_shared()
        if is_ordinary and (spare.data_ptr(), spare.nbytes()) == (address, nbytes):
            kernels.advise_free(address, nbytes)
            _spares.append(spare)

    _at_death(storage, take_back)
