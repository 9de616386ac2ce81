"""Tuning tables and schedules, for any device and without running a kernel."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rjm_fast._backends.triton import tuning
from rjm_fast._backends.triton.arguments import Features
from rjm_fast._backends.triton.distillation import distillation_tile
from rjm_fast._backends.triton.geometry import geometry_of
from rjm_fast._backends.triton.schedule import KernelForm, make_schedule
from rjm_fast._backends.triton.signature import DeviceLimits

from ..samples import DTYPES

H100_LIKE = DeviceLimits(warp_size=32, processors=132)
GREEDY = tuning.Tuning(held_warps=64, group_warps=64, stream_warps=64, stream_vectors=64)


def geometry_for(outer, classes, inner=1, dtype=torch.bfloat16, offset=0):
    dense = dtype, offset * dtype.itemsize, (classes * inner, inner, 1)
    return geometry_of((outer, classes, inner), dense, None, dense)


def schedule_for(shape, table=tuning.DEFAULT):
    return make_schedule(geometry_for(*shape), Features(), table, H100_LIKE)


@settings(max_examples=400)
@given(
    table=st.sampled_from([tuning.DEFAULT, GREEDY, *tuning.CANDIDATES.values()]),
    warp_size=st.sampled_from([32, 64]),
    outer=st.integers(1, 9) | st.integers(1, 10**6),
    classes=st.integers(1, 300) | st.integers(1, 40000) | st.integers(1, 2**31 - 2**16),
    inner=st.sampled_from([1, 1, 7, 64, 4097]),
    dtype=st.sampled_from(DTYPES),
    offset=st.integers(0, 1),
    flags=st.dictionaries(
        st.sampled_from(["soft", "weighted", "capped", "backward"]), st.just(True)
    ),
)
def test_a_schedule_covers_its_problem_within_the_device_s_limits(
    table, warp_size, outer, classes, inner, dtype, offset, flags
):
    geometry = geometry_for(outer, classes, inner, dtype, offset)
    _, spec, grid = make_schedule(geometry, Features(**flags), table, DeviceLimits(warp_size, 132))
    assert 0 < spec.threads == spec.warps * warp_size <= 1024
    assert (grid.tiles - 1) * spec.rows < outer * inner <= grid.tiles * spec.rows
    body = classes // spec.vector * spec.vector if spec.peeled else classes
    covered = grid.splits * grid.steps * spec.block
    assert (grid.splits - 1) * grid.steps * spec.block < classes and body <= covered
    assert classes + spec.block < 2**31
    assert spec.block % spec.span == spec.block % spec.grad_span == spec.block % spec.column == 0


@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ((4096, 16000), KernelForm.HELD),
        ((4096, 128256), KernelForm.STREAMED),
        ((4, 128256), KernelForm.SPLIT_K),
        ((4096, 4_000_000), KernelForm.SPLIT_K),
        ((8, 150, 4096), KernelForm.HELD),
    ],
    ids=str,
)
def test_real_shapes_get_the_intended_form(shape, form):
    assert schedule_for(shape).form is form


def test_a_few_long_rows_fill_the_device():
    grid = schedule_for((4, 4_000_000)).grid
    assert grid.tiles * grid.splits >= H100_LIKE.processors


@pytest.mark.parametrize("rest", [(10,), (1003,), (32000,), (50257,), (19, 4096)], ids=str)
def test_the_batch_size_is_not_compiled_in(rest):
    schedules = [schedule_for((n, *rest)) for n in range(1, 600)]
    assert len({schedule.spec for schedule in schedules}) == 1


def test_every_candidate_changes_a_schedule():
    shapes = [(4096, classes) for classes in (100, 4096, 16000, 32000, 128256)] + [(100, 10**6)]

    def schedules(table):
        return [schedule_for(shape, table) for shape in shapes]

    for name, table in tuning.CANDIDATES.items():
        assert schedules(table) != schedules(tuning.DEFAULT), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_candidate_gives_distillation_a_tile_of_its_own_that_can_be_launched(dtype):
    geometry = geometry_for(4096, 50257, dtype=dtype)
    tables = tuning.DISTILLATION_CANDIDATES.values()
    tiles = {distillation_tile(geometry, table, H100_LIKE) for table in (tuning.DEFAULT, *tables)}
    assert len(tiles) == len(tables) + 1
    assert all(0 < tile.registers * tile.threads <= 65536 for tile in tiles)


@pytest.mark.parametrize("value", [0, 3, -4, 2.0, 2**16])
def test_a_table_holds_powers_of_two(value):
    with pytest.raises(ValueError, match="held_classes must be a power of two"):
        dataclasses.replace(tuning.DEFAULT, held_classes=value)
