"""Launch settings and plans, for any device and without running a kernel."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from rjm_fast._backends.triton import settings
from rjm_fast._backends.triton.plan import Layout, Limits, Method, Request, make_plan

from ..samples import DTYPES

H100_LIKE = Limits(warp_size=32, processors=132)
GREEDY = settings.Settings(held_warps=64, group_warps=64, stream_warps=64, stream_vectors=64)


def request_for(outer, classes, inner=1, dtype=torch.bfloat16, offset=0, **flags):
    layout = Layout(dtype, offset, classes * inner, inner, int(inner > 1))
    plain = Request(outer, classes, inner, layout, None, layout, *[False] * 6)
    return plain._replace(**flags)


@hypothesis_settings(max_examples=400)
@given(
    table=st.sampled_from([settings.DEFAULT, GREEDY, *settings.CANDIDATES.values()]),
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
def test_a_plan_covers_its_problem_within_the_device_s_limits(
    table, warp_size, outer, classes, inner, dtype, offset, flags
):
    request = request_for(outer, classes, inner, dtype, offset, **flags)
    plan = make_plan(request, table, Limits(warp_size, 132))
    form = plan.form
    assert 0 < form.threads == form.warps * warp_size <= 1024
    assert (plan.tiles - 1) * form.rows < outer * inner <= plan.tiles * form.rows
    body = classes // form.vector * form.vector if form.peeled else classes
    covered = plan.parts * plan.steps * form.block
    assert (plan.parts - 1) * plan.steps * form.block < classes and body <= covered
    assert classes + form.block < 2**31
    assert form.block % form.span == form.block % form.grad_span == form.block % form.column == 0


@pytest.mark.parametrize(
    ("shape", "method"),
    [
        ((4096, 32000), Method.HELD),
        ((4096, 128256), Method.STREAMED),
        ((4, 128256), Method.SPLIT),
        ((4096, 4_000_000), Method.SPLIT),
        ((8, 150, 4096), Method.HELD),
    ],
    ids=str,
)
def test_real_shapes_get_the_intended_method(shape, method):
    assert make_plan(request_for(*shape), settings.DEFAULT, H100_LIKE).method is method


def test_a_few_long_rows_fill_the_device():
    plan = make_plan(request_for(4, 4_000_000), settings.DEFAULT, H100_LIKE)
    assert plan.tiles * plan.parts >= H100_LIKE.processors


@pytest.mark.parametrize("rest", [(10,), (1003,), (32000,), (50257,), (19, 4096)], ids=str)
def test_the_batch_size_is_not_compiled_in(rest):
    plans = [make_plan(request_for(n, *rest), settings.DEFAULT, H100_LIKE) for n in range(1, 600)]
    assert len({plan.form for plan in plans}) == 1


def test_every_candidate_changes_a_plan():
    shapes = [(4096, classes) for classes in (100, 4096, 16000, 32000, 128256)] + [(100, 10**6)]

    def plans(table):
        return [make_plan(request_for(*shape), table, H100_LIKE) for shape in shapes]

    for name, table in settings.CANDIDATES.items():
        assert plans(table) != plans(settings.DEFAULT), name


@pytest.mark.parametrize("value", [0, 3, -4, 2.0, 2**16])
def test_settings_must_be_powers_of_two(value):
    with pytest.raises(ValueError, match="held_classes must be a power of two"):
        dataclasses.replace(settings.DEFAULT, held_classes=value)
