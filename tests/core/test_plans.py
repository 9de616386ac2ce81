"""A cached plan serves every call of its structure, and accepts only what a new one would."""

import itertools
import random

import pytest
import torch

from rjm_fast import linear_rjm_loss, rjm_loss
from rjm_fast._backends import host
from rjm_fast._core import autograd, guess

from ..reference import assert_close, expect
from ..samples import LAYOUTS, make_case
from ..subjects.subject import assert_same


@pytest.mark.parametrize(
    ("valid", "equal"),
    [({"ignore_index": -100}, -100.0), ({"ignore_index": 1}, True), ({"z_loss": 1}, True)],
    ids=str,
)
def test_a_warm_cache_refuses_what_a_cold_one_does(valid, equal):
    logits, target = torch.randn(8, 20), torch.arange(8)
    (name,) = valid
    for function in (rjm_loss, lambda x, t, **given: linear_rjm_loss(x, logits, t, **given)):
        for _ in range(2):
            with pytest.raises(TypeError, match=f"{name} must be"):
                function(logits, target, **{name: equal})
            function(logits, target, **valid)


def test_calls_that_differ_in_one_thing_share_no_plan(backend):
    logits, target, _ = make_case((6, 6), device=backend.device)
    variants = [{}, {"q": 0.25}, {"ce_weight": 0.25}, {"reduction": "sum"}, {"normalizer": 3}]
    for _, options, layout in itertools.product(range(2), variants, ("contiguous", "reversed")):
        backend.check(LAYOUTS[layout](logits), target, **options)
    backend.check(logits.double(), target)
    backend.check(logits, target.int())


def test_the_caches_stay_small():
    for classes in range(2, 400):
        rjm_loss(torch.ones(1, classes, requires_grad=True), torch.tensor([0]))
        rjm_loss(torch.ones(1, 2), torch.tensor([0]), ignore_index=classes)
    assert 0 < len(autograd.plans) <= 256 and 0 < len(guess.histories) <= 256


def test_sizes_and_option_values_share_one_plan():
    for rows in range(8, 40):
        logits, target, _ = make_case((rows, 6))
        options = {"q": 1 / rows, "label_smoothing": 2 / rows, "logit_scale": rows / 4}
        normalizer = torch.tensor(rows + 3) if rows % 2 else rows + 3
        rjm_loss(logits.requires_grad_(), target, normalizer=normalizer, **options).backward()
        assert_close(logits.grad, expect(logits, target, normalizer=rows + 3, **options).grad)
    assert len(autograd.plans) == 1


def _draw_call(draw):
    """Most of these are wrong, in a way that differs little from a right one."""
    rows, classes = draw.choice([0, 1, 3, 4]), draw.choice([1, 3, 4])

    def near(*shape):
        return [size + (draw.random() < 0.1) for size in shape]

    shape = draw.choice([(rows, classes), (rows, classes), (rows, classes, 3), (classes,)])
    positions = shape[:1] + shape[2:] if len(shape) > 1 else ()
    dtype = draw.choice([torch.float32, torch.float64])
    call = {
        "input": torch.randn(shape, dtype=dtype),
        "target": torch.zeros(near(*positions)).long(),
    }
    if draw.random() < 0.3:
        call["target"] = torch.rand(near(*shape))
    if draw.random() < 0.3:
        call["weight"] = torch.rand(near(classes))
    if draw.random() < 0.3:
        call["sample_weight"] = torch.rand(near(*positions))
    call["ignore_index"] = draw.choice([-100, -100, 2])
    call["logit_scale"] = draw.choice([1.0, 2.0, 1e-10, 1e20, 1e40])
    call["softcap"] = draw.choice([None, None, 3.0, 1e-15, 1e-30])
    return call


def _outcome(call):
    try:
        return rjm_loss(**call)
    except (TypeError, ValueError) as error:
        return str(error)


def test_any_call_has_the_outcome_that_it_has_without_the_native_module(monkeypatch):
    draw = random.Random(0)
    calls = [_draw_call(draw) for _ in range(1500)]
    cached = [_outcome(call) for call in calls]
    assert len(autograd.plans) > 0 and 300 < sum(isinstance(each, str) for each in cached) < 1200
    monkeypatch.setattr(host, "structure", lambda *_: None)
    monkeypatch.setattr(host, "are_readable", lambda *_: False)
    for call, outcome in zip(calls, cached, strict=True):
        if isinstance(outcome, str):
            assert _outcome(call) == outcome
        else:
            assert_same(_outcome(call), outcome)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_only_tensors_that_a_kernel_can_read_have_a_structure():
    shrunk, freed_view = torch.ones(8), torch.ones(4, 4)[1:, ::2]
    shrunk.untyped_storage().resize_(28)
    freed_view.untyped_storage().resize_(56)
    negated = torch.ones(2, dtype=torch.cfloat).conj().imag
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    others = torch.ones(2).to_sparse(), torch.ones(2, device="meta"), [1.0]
    for value in (shrunk, freed_view, negated, nested, *others):
        assert host.structure(value) is None and not host.are_readable(value)
    for value in (torch.ones(4, 4)[1:, ::2], torch.ones(0), torch.nn.Parameter(torch.ones(()))):
        assert host.structure(value) is not None and host.are_readable(value)
