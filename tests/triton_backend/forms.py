"""A shrunken tuning table, and for each form of kernel a small case that reaches it."""

from typing import NamedTuple

import pytest
import torch

from rjm_fast._backends.triton import TritonBackend, softmax
from rjm_fast._backends.triton.tuning import Tuning

from ..samples import LAYOUTS, OPTIONS, make_case
from ..subjects.subject import Driver, Subject
from ..subjects.triton import needs_triton
from .emulated import EmulatedTriton

SMALL = Tuning(
    held_classes=256,
    group_warps=1,
    across_classes=8,
    stream_vectors=1,
    stream_warps=2,
    programs_per_processor=2,
)


def _small_backend():
    return TritonBackend(tuning=SMALL)


EMULATED = Subject(
    "triton-small-ptx",
    make=lambda: EmulatedTriton(SMALL, processors=2, order=1),
    marks=(pytest.mark.ptx, pytest.mark.slow, needs_triton),
)
ON_GPU = Subject(
    "triton-small",
    device="cuda",
    make=_small_backend,
    marks=(pytest.mark.gpu, pytest.mark.hardware, needs_triton),
)


class Case(NamedTuple):
    shape: tuple
    form: str  # what `describe` says of its single step, with float32 logits and default options
    reads: int  # of each logit, in the single step
    layout: str = "contiguous"

    def make(self, options="default", dtype=torch.float32, device="cpu"):
        logits, target, options = make_case(self.shape, dtype, OPTIONS[options], device)
        return LAYOUTS[self.layout](logits), target, options


CASES = {
    "narrow": Case((40, 6), "held", 1),
    "held": Case((9, 100), "held", 1),
    "held_peeled": Case((9, 131), "held peeled", 1),
    "held_across": Case((2, 7, 36), "held across", 1),
    "streamed": Case((3, 520), "streamed", 2),
    "streamed_peeled": Case((3, 301), "streamed peeled", 2, "unaligned"),
    "streamed_across": Case((3, 18, 33), "streamed across", 2),
    "split_k": Case((2, 601), "split_k peeled", 2),
    "split_k_strided": Case((2, 300), "split_k", 2, "stepped"),
    "split_k_across": Case((1, 26, 36), "split_k across", 2),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def describe(schedule):
    flags = [flag for flag in ("peeled", "across") if getattr(schedule.spec, flag)]
    return " ".join([schedule.form.name.lower(), *flags])


def drive(subject, monkeypatch):
    """Return a driver that also lists the schedules made, on a device of two processors."""
    driver = Driver(subject, monkeypatch)
    driver.schedules = []
    make_schedule = softmax.make_schedule

    def recorded(geometry, features, tuning, limits):
        two = limits._replace(processors=2)
        driver.schedules.append(make_schedule(geometry, features, tuning, two))
        return driver.schedules[-1]

    monkeypatch.setattr(softmax, "make_schedule", recorded)
    monkeypatch.setattr(driver.backend, "_runners", {})
    return driver
