"""Paths that only the C++ kernel has: each count of few classes, packed rows, and no state."""

import pytest
import torch

from ..problems import run_step
from ..reference import assert_close, expect
from ..samples import DTYPES, LAYOUTS, OPTIONS, make_case
from ..subjects import cpu
from ..subjects.subject import assert_same
from .test_contract import EVERY_EXTRA, check_stages, problem_of, weights_with_zeros

pytestmark = pytest.mark.parametrize("kernel", [x.param() for x in cpu.SUBJECTS], indirect=True)

ROWS = 133  # two groups of the widest vectors, and a part of one


def test_each_count_of_few_classes(kernel):
    for classes in range(2, 18):
        logits, target, _ = make_case((ROWS, classes), DTYPES[classes % 3], seed=classes)
        check_stages(kernel, logits, target, reduction="none")
        logits = logits.float().round()  # ties, of which the first is predicted
        logits[2, classes // 2 :] = torch.nan  # an ignored row
        options = {"q": 0.3, "z_loss": 0.01, "sample_weight": weights_with_zeros(logits)}
        kernel.check(LAYOUTS["unaligned"](logits), target, **options)


def test_few_classes_give_the_bits_of_the_tiles(kernel):
    logits, target, _ = make_case((ROWS, 13))
    problem, grad, tiled = problem_of(logits, target), *torch.empty(2, ROWS, 13)
    loss = run_step(kernel.backend, problem, grad).loss
    assert_same(run_step(kernel.backend, problem, tiled, 1.0, EVERY_EXTRA).loss, loss)
    assert_same(tiled, grad)


@pytest.mark.parametrize(
    ("shape", "dtype", "name"),
    [
        ((19, 200), torch.bfloat16, "default"),
        ((5, 64), torch.float64, "probabilities"),
        ((5, 128), torch.float16, "smoothing"),
        ((3, 450, 7), torch.float64, "everything_probabilities"),
        ((2, 33000), torch.float32, "probabilities"),
    ],
    ids=str,
)
def test_long_rows_whose_classes_lie_apart(kernel, shape, dtype, name):
    logits, target, options = make_case(shape, dtype, OPTIONS[name])
    expected = expect(logits, target, **options)
    for layout in (LAYOUTS["stepped"], LAYOUTS["reversed"]):
        check_stages(kernel, layout(logits), target, **options)
        apart = layout(logits.clone())
        for source, out in ((logits, layout(torch.empty_like(logits))), (apart, apart)):
            given = layout(target) if target.is_floating_point() else target
            loss, _ = kernel.step(source, given, out=out, **options)
            assert_close(loss, expected.loss)
            assert_close(out, expected.grad)


@pytest.mark.parametrize("shape", [(37, 10), (9, 21), (5, 1003), (2, 5, 9), (1, 70001)], ids=str)
@pytest.mark.parametrize("name", ["default", "probabilities"])
def test_a_step_needs_no_state(kernel, shape, name):
    logits, target, _ = make_case(shape, options=OPTIONS[name])
    problem, grad, stateless = problem_of(logits, target), *torch.empty(2, *shape)
    result = run_step(kernel.backend, problem, stateless, 3.0, with_state=False)
    assert_same(result.loss, run_step(kernel.backend, problem, grad, 3.0).loss)
    assert_same(stateless, grad)
