"""Runs `CudaBackend` and the extension module, built on the shim, with CPU tensors.

It is a program because the shim ends the process on a fault: ``python -m ... FOLDER``.
"""

import contextlib
import sys
from unittest import mock

import torch

import rjm_fast
from rjm_fast import _backends
from rjm_fast._backends.cuda import CudaBackend

from ..reference import assert_close, expect
from ..samples import OPTIONS, make_case

# kDevice and kStream in shim/machine.h, which refuses any other.
DEVICE, STREAM = 1, 0x5EED0


def pretend_that_tensors_are_on_the_gpu():
    guarded = []

    @contextlib.contextmanager
    def guard(index):
        guarded.append(index)
        yield
        guarded.pop()

    def raw_stream(index):
        assert guarded == [index] == [DEVICE]
        return STREAM

    for patch in (
        mock.patch.object(CudaBackend, "_why_off", return_value=None),
        mock.patch.object(CudaBackend, "refusal", return_value=None),
        mock.patch.object(torch.Tensor, "get_device", return_value=DEVICE),
        mock.patch.object(torch.cuda, "device", guard),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", raw_stream, create=True),
    ):
        patch.start()


def check_both_passes():
    for shape, name in [((37, 10), "default"), ((1, 40001), "everything"), ((2, 21, 35), "none")]:
        logits, target, options = make_case(shape, options=OPTIONS[name])
        expected = expect(logits, target, 3.0, **options)
        loss = rjm_fast.rjm_loss(logits.requires_grad_(), target, backend="cuda", **options)
        assert_close(loss, expected.loss)
        assert_close(torch.autograd.grad(3 * loss.sum(), logits)[0], expected.grad)


def check_offsets_beyond_32_bits():
    far = 2**31 + 3
    # Only the pages that are touched take memory.
    memory = torch.empty(far + 2**20, dtype=torch.bfloat16)
    for shape, strides in [
        ((3, 301), (far // 2, 1)),  # wide rows
        ((301, 301), (1, far // 300 + 1)),  # tiles of positions
        ((301, 21), (far // 300 + 1, 1)),  # tiles of rows
        ((3, 301), (far // 2, 2)),  # classes that are not adjacent
        ((3, 21, 300), (far // 2, 300, 1)),  # far images
    ]:
        values, target, _ = make_case(shape, torch.bfloat16)
        logits = memory.as_strided(shape, strides, 5).copy_(values)
        rjm_fast.rjm_loss_and_grad(logits, target, out=logits, backend="cuda")
        assert_close(logits, expect(values, target).grad)


if __name__ == "__main__":
    rjm_fast.__path__.insert(0, sys.argv[1])
    pretend_that_tensors_are_on_the_gpu()
    assert _backends.load("cuda").describe().endswith("built for the shim")
    check_both_passes()
    check_offsets_beyond_32_bits()
