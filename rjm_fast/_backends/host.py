"""The functions of ``csrc/host``. Without that module nothing has a structure, and each call is
planned anew.

``structure(*values)`` returns a key for all that a check or a plan may depend on, or None unless
every tensor is a plain, readable one on one device. Values may nest in tuples and dicts.

- Of a tensor it holds the dtype, the device, ``requires_grad``, whether it is contiguous, and which
  sizes are 0, 1, above 2**30, or equal to which others. So a batch size that varies keeps its key.
- Of a float between 1e-16 and 1e16 it holds only how it compares with 1. All else it holds whole.

``are_readable(*tensors)`` is true only if each is None, or a plain tensor that a kernel can read.

``pack(format, fields)`` gives 8 bytes for each number. Where a tensor is absent, so is its value.

====== ===========================================================================
``a``  a tensor's address, or 0
``s``  its three sizes, padded with 1
``t``  its three strides, padded with 0
``r``  1 if it has a dimension, or 0
``q``  an integer
``d``  a real number, or 0 for a tensor or None
====== ===========================================================================
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable
from typing import Any

_VERSION = 1

try:
    _module: Any = importlib.import_module("rjm_fast._host")
except ImportError:
    _module = None
IS_BUILT = getattr(_module, "version", None) == _VERSION

structure: Callable[..., Hashable | None] = _module.structure if IS_BUILT else lambda *_: None
are_readable: Callable[..., bool] = _module.are_readable if IS_BUILT else lambda *_: False
pack: Any = _module.pack if IS_BUILT else None  # no native kernel loads without it
