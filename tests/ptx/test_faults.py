"""The emulator must catch each kind of fault: in a few lines of PTX, and in real kernels."""

import re
import struct

import pytest
import torch

from ..cuda_backend.emulated import TINY_GPU, TINY_TUNING, EmulatedCuda
from ..cuda_backend.forms import FORMS
from ..problems import problem_of, run_step
from ..reference import assert_close, expect
from ..samples import make_case
from ..subjects.triton import needs_triton
from ..triton_backend import forms
from . import emulator

pytestmark = [pytest.mark.ptx, pytest.mark.slow]

# %rd1 and %r2 point at the thread's own word, in the tensor and in shared memory.
_FRAME = """
.extern .shared .align 16 .b8 shared[];
.visible .entry trial(.param .u64 tensor)
{{
.reg .pred %p<2>; .reg .b32 %r<5>; .reg .b64 %rd<2>;
ld.param.u64 %rd0, [tensor];
mov.u32 %r0, %tid.x;
mad.wide.u32 %rd1, %r0, 4, %rd0;
mad.lo.u32 %r2, %r0, 4, shared;
xor.b32 %r3, %r2, 128;
setp.lt.u32 %p0, %r0, 5;
{}
END: ret;
}}
"""
_EXCHANGE = "st.shared.u32 [%r2], %r0; {} ld.shared.u32 %r1, [%r3]; st.global.u32 [%rd1], %r1;"


def _run(code, blocks=1, order=0, step=1, **rights):
    tensor, memory = torch.zeros(64 * step, dtype=torch.int32)[::step], emulator.Memory()
    memory.map("tensor", tensor, **{"writable": True, **rights})
    kernel = emulator.Kernel(_FRAME.format(code))
    kernel.run(memory, blocks, 64, 256, struct.pack("Q", tensor.data_ptr()), order)
    return tensor, memory


def test_two_warps_exchange_values_across_a_barrier():
    tensor, memory = _run(_EXCHANGE.format("bar.sync 0;"))
    assert tensor.tolist() == [thread ^ 32 for thread in range(64)]
    assert memory.traffic("tensor") == (0, 256, 0, 0)


@pytest.mark.parametrize(
    ("code", "settings", "report"),
    [
        ("bra END; tanh.approx.f32 %r1, %r0;", {}, "unknown opcode"),
        ("mul.f32 %r1, %r0, %r0;", {}, "unknown opcode"),
        ("mov.u32 %r1, %clock;", {}, "unknown operand"),
        ("ld.global.u32 %r1, [%rd1+2];", {}, "misaligned read"),
        ("ld.global.u32 %r1, [%rd1+4];", {}, "read outside the tensors"),
        ("st.global.u32 [%rd1], 1;", {"step": 2}, "write outside the tensors"),
        ("st.shared.u32 [%r2+4], 1;", {}, "write outside shared memory"),
        ("st.global.u32 [%rd1], 1;", {"writable": False}, "write to an input"),
        ("ld.global.u32 %r1, [%rd1];", {"holds_data": False}, "uninitialised read in tensor"),
        ("@%p0 bra END; bar.sync 0;", {}, "divergent"),
        ("setp.lt.u32 %p1, %r0, 32; @%p1 bra END; bar.sync 0;", {}, "divergent barrier"),
        ("@%p0 bra END; shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;", {}, "divergent"),
        ("st.shared.u32 [%r2], 0; bar.sync 0;" + _EXCHANGE.format(""), {}, "race"),
        ("st.shared.u32 [%r2], 0; bar.sync 0;" + _EXCHANGE.format("bar.warp.sync -1;"), {}, "race"),
        ("st.global.u32 [%rd1], %ctaid.x;", {"blocks": 2}, "race of two writes"),
        ("ld.global.u32 %r1, [%rd0]; @%p0 st.global.u32 [%rd1], 1;", {}, "race"),
    ],
)
@pytest.mark.parametrize("order", [0, 1])
def test_each_kind_of_fault(code, settings, report, order):
    with pytest.raises(AssertionError, match=report):
        _run(code, order=order, **settings)


def _changing(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text)


_NO_BARRIERS = _changing(r"bar\.sync\s+0;", "")
_NO_WARP_BARRIERS = _changing(r"bar\.warp\.sync\s+-1;", "")
_NO_ORDERING = _changing(r"atom\.\S+\s+(%\w+), .*;", r"mov.u32 \1, %ctaid.x;")
_UNMASKED_LOADS = _changing(r"@%p\d+ (ld\.global\S*\.v4)", r"\1")
_ONE_TOO_MANY = _changing(r"setp\.lt\.s32", "setp.le.s32")
_NO_VECTOR_STORES = _changing(r"st\.global\.v4.*;", "")
_WRONG_POWER = _changing(r"ex2\.approx(\.ftz)?\.f32", "abs.f32")


def _check(backend, rewrite, logits, target):
    backend.rewrite, expected = rewrite, expect(logits, target)
    loss = run_step(backend, problem_of(logits, target), logits).loss
    assert_close(loss, expected.loss)
    assert_close(logits, expected.grad)


@pytest.mark.parametrize(
    ("rewrite", "form", "report"),
    [
        (_NO_BARRIERS, "tile of rows", "race|uninitialised"),
        (_NO_WARP_BARRIERS, "wide, several rows a block", "race"),
        (_NO_ORDERING, "wide, a block a row", "race"),
        # It has one row. With more, the overrun lands in the next one, and is a race.
        (_ONE_TOO_MANY, "wide, split-K", "write outside the tensors"),
        (_ONE_TOO_MANY, "wide, partly held", "race of two writes"),
        (_ONE_TOO_MANY, "tile of positions", "uninitialised read in shared memory"),
        (_NO_VECTOR_STORES, "tile of positions", "relative error"),
        (_changing(r"st\.global\.f32.*;", ""), "tile of rows", "left unwritten"),
        (_WRONG_POWER, "wide, split-K", "relative error|not close"),
    ],
)
def test_a_fault_planted_in_the_cuda_kernels(rewrite, form, report):
    backend = EmulatedCuda(TINY_GPU, TINY_TUNING)
    _check(backend, str, *make_case(FORMS[form])[:2])
    with pytest.raises(AssertionError, match=report):
        _check(backend, rewrite, *make_case(FORMS[form])[:2])


@needs_triton
@pytest.mark.parametrize(
    ("rewrite", "case", "report"),
    [
        (_NO_BARRIERS, "streamed", "race|uninitialised"),
        (_NO_ORDERING, "streamed", "race|uninitialised"),
        (_UNMASKED_LOADS, "held", "read outside the tensors"),
        (_WRONG_POWER, "split_k", "relative error|not close"),
    ],
)
def test_a_fault_planted_in_the_triton_kernels(rewrite, case, report):
    backend = forms.EMULATED.make()
    _check(backend, str, *forms.CASES[case].make()[:2])
    with pytest.raises(AssertionError, match=report):
        _check(backend, rewrite, *forms.CASES[case].make()[:2])
