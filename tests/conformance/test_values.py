"""Every kernel against float64, over shapes, layouts, dtypes and options."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rjm_fast._backends import row_math
from rjm_fast._backends.row_math import RowSums, sum_rows
from rjm_fast._losses.loss import Extras
from rjm_fast._losses.rjm import Rjm

from ..problems import problem_of, run_backward, run_step
from ..reference import assert_close, expect
from ..samples import DTYPES, EDGE_SHAPES, LAYOUTS, MAIN_SHAPES, OPTIONS, make_case
from ..subjects.subject import assert_same


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_options(kernel, shape, name):
    logits, target, options = make_case(shape, torch.float32, OPTIONS[name], kernel.device)
    kernel.check(logits, target, **options)


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
@pytest.mark.parametrize("name", ["default", "smoothing", "softcap", "everything_probabilities"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_dtypes(kernel, shape, name, dtype):
    logits, target, options = make_case(shape, dtype, OPTIONS[name], kernel.device)
    kernel.check(logits, target, grad_output=96.0, **options)


@pytest.mark.parametrize("shape", EDGE_SHAPES, ids=str)
@pytest.mark.parametrize("name", ["default", "everything_probabilities"])
def test_shapes(kernel, shape, name):
    logits, target, options = make_case(shape, torch.float32, OPTIONS[name], kernel.device)
    kernel.check(logits, target, **options)


@pytest.mark.parametrize("shape", [(21, 9), (4, 203), (3, 70, 11), (2, 6, 4, 9)], ids=str)
@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
def test_layouts(kernel, shape, layout):
    logits, target, _ = make_case(shape, torch.bfloat16, device=kernel.device)
    kernel.check(LAYOUTS[layout](logits), target)
    logits, target, _ = make_case(shape, torch.float32, OPTIONS["probabilities"], kernel.device)
    kernel.check(LAYOUTS[layout](logits), target)
    kernel.check(logits, LAYOUTS[layout](target))


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
def test_probabilities_in_16_bits(kernel, shape):
    logits, target, _ = make_case(shape, torch.bfloat16, OPTIONS["probabilities"], kernel.device)
    kernel.check(logits, target.bfloat16())
    kernel.check(logits.half(), target.half(), grad_output=512.0)


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
def test_expanded_inputs(kernel, shape):
    logits, target, _ = make_case(shape, options=OPTIONS["probabilities"], device=kernel.device)
    kernel.check(logits[:1].expand(shape), target[:1].expand(shape))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8], ids=str)
def test_narrow_and_stepped_targets(kernel, dtype):
    # 156 is -100 in eight bits, and must not be taken for ignore_index.
    target = torch.tensor([156, 9, 0, 9, 255, 9], dtype=dtype, device=kernel.device)[::2]
    kernel.check(torch.randn(3, 256, device=kernel.device), target)


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
def test_options_as_tensors(kernel, shape):
    logits, target, _ = make_case(shape, device=kernel.device)
    numbers = {"q": 0.25, "ce_weight": 0.125, "normalizer": 11}
    for device in {"cpu", kernel.device}:
        tensors = {name: torch.tensor(value, device=device) for name, value in numbers.items()}
        kernel.check(logits, target, label_smoothing=0.1, **tensors)


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
def test_kernels_read_options_from_tensors(kernel, shape):
    # The public functions turn CPU tensors into numbers, so this goes to the backend itself.
    logits, target, _ = make_case((*shape[:2], math.prod(shape[2:])), device=kernel.device)
    q, ce_weight, divisor, grad_output = torch.tensor([0.25, 0.125, 11, 3], device=kernel.device)
    problem = problem_of(
        logits, target, divisor=divisor, label_smoothing=0.1, q=q, ce_weight=ce_weight
    )
    grad = torch.empty_like(logits)
    result = run_step(kernel.backend, problem, grad, grad_output)
    expected = expect(logits, target, 3, label_smoothing=0.1, q=q, ce_weight=0.125, normalizer=11)
    assert_close(result.loss, expected.loss)
    assert_close(grad, expected.grad)


@pytest.mark.parametrize("shape", [*MAIN_SHAPES, (2, 40001)], ids=str)
@pytest.mark.parametrize("name", ["default", "everything", "probabilities"])
def test_every_route_gives_the_same_bits(kernel, shape, name):
    logits, target, options = make_case(shape, torch.float32, OPTIONS[name], kernel.device)
    loss, grad = kernel.step(logits, target, **options)
    leaf = logits.clone().requires_grad_()
    through_autograd = kernel.loss(leaf, target, **options)
    assert_same(through_autograd.detach(), loss)
    for _ in range(2):  # the single step's gradient, then one from the saved statistics
        assert_same(torch.autograd.grad(through_autograd, leaf, retain_graph=True)[0], grad)
    assert_same(kernel.loss(logits, target, **options), loss)


@pytest.mark.parametrize("shape", [*MAIN_SHAPES, (2, 40001)], ids=str)
@pytest.mark.parametrize("name", ["default", "everything"])
@pytest.mark.parametrize("layout", ["contiguous", "cropped"])
def test_step_in_place(kernel, shape, name, layout):
    logits, target, options = make_case(shape, torch.float32, OPTIONS[name], kernel.device)
    expected = expect(logits, target, -2.5, **options)
    logits = LAYOUTS[layout](logits)
    loss, grad = kernel.step(logits, target, grad_scale=-2.5, out=logits, **options)
    assert grad is logits
    assert_close(loss, expected.loss)
    assert_close(grad, expected.grad)
    if layout == "cropped":
        assert logits._base.isnan().sum() == logits._base.numel() - logits.numel()


@pytest.mark.parametrize("shape", [(19, 11), (4, 900), (2, 23, 9)], ids=str)
@pytest.mark.parametrize("name", ["default", "everything", "everything_probabilities"])
def test_sums_of_a_shard(kernel, shape, name):
    """A shard's sums, with the classes around it masked, must finish to the whole row's loss."""
    whole, target, options = make_case(shape, torch.float32, OPTIONS[name], kernel.device)
    classes, part = shape[1], slice(3, shape[1] - 2)
    weight = options.get("weight", torch.ones(classes, device=kernel.device))
    inside = torch.zeros(classes, dtype=torch.bool, device=kernel.device)
    inside[part] = True
    whole[:, ~inside] = -torch.inf
    options = {**options, "weight": weight * inside, "reduction": "none"}
    expected = expect(whole, target, **options)

    local = problem_of(
        whole[:, part],
        target[:, part] if target.is_floating_point() else target,
        weight[part].clone(),
        reduce=False,
        divisor=1.0,
        class_start=3,
        class_total=classes,
        **{key: options[key] for key in Rjm.options if key in options},
    )
    sums, prediction = sum_rows(kernel.backend, local, with_moment=True)
    result = local.new_result(Extras(entropy=True), local.rows(), with_state=True)
    row_math.write_result(row_math.finish_rows(RowSums(*sums), local), local, result)
    assert torch.equal(prediction.cpu(), expected.prediction)
    assert_close(result.loss, expected.loss)
    assert_close(result.entropy, expected.entropy)

    grad = torch.full_like(local.logits, torch.nan)
    run_backward(kernel.backend, local, result.state, prediction, grad, 1.0)
    assert_close(grad, expected.grad[:, part])


_drawn_options = st.fixed_dictionaries(
    {},
    optional={
        "weight": st.just(True),
        "probabilities": st.just(True),
        "reduction": st.sampled_from(["sum", "none"]),
        "label_smoothing": st.sampled_from([0.01, 0.3, 1.0]),
        "q": st.sampled_from([0.01, 0.1, 0.7, 1.0]),
        "ce_weight": st.sampled_from([0.05, 2.0]),
        "logit_scale": st.sampled_from([0.1, 3.0]),
        "softcap": st.sampled_from([2.0, 50.0]),
        "z_loss": st.sampled_from([1e-4, 0.1]),
    },
)


def test_any_combination(kernel):
    @settings(max_examples=12 if "triton" in kernel.name else 40)  # each compiles kernels
    @given(
        rows=st.integers(1, 20),
        classes=st.integers(3, 40) | st.integers(41, 700),
        rest=st.lists(st.integers(1, 5), max_size=2),
        dtype=st.sampled_from(DTYPES),
        layout=st.sampled_from(list(LAYOUTS)),
        options=_drawn_options,
        grad_output=st.sampled_from([1.0, -48.0]),
        seed=st.integers(0, 2**16),
    )
    def check(rows, classes, rest, dtype, layout, options, grad_output, seed):
        shape = (rows, classes, *rest)
        logits, target, options = make_case(shape, dtype, options, kernel.device, seed)
        kernel.check(LAYOUTS[layout](logits), target, grad_output, **options)

    check()


@pytest.mark.parametrize("probabilities", [False, True])
def test_one_kernel_serves_any_address_and_grad_output(kernel, probabilities):
    """A launcher must not carry one call's alignment or its numbers to the next."""
    options = {"probabilities": probabilities}
    logits, target, _ = make_case((6, 200), options=options, device=kernel.device)
    for moved, scale in ((None, 0.5), ("logits", 0.5), ("target", 3.0), (None, 3.0), (None, 3.0)):
        given = {"logits": logits, "target": target}
        if moved and given[moved].is_floating_point():
            given[moved] = LAYOUTS["unaligned"](given[moved])
        loss, grad = kernel.loss_and_grad(**given, grad_output=scale)
        expected = expect(logits, target, scale)
        assert_close(loss, expected.loss)
        assert_close(grad, expected.grad)
