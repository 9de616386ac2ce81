"""Options, values and kinds of tensor at the edge of what a loss takes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import rjm_fast

from ..losses import reference
from ..reference import assert_close, expect, relative_error


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_compiled_distillation_keeps_a_q_near_1(backend):
    logits, teacher = torch.zeros(1, 4), torch.tensor([[0, 0, -torch.inf, -torch.inf]])
    loss = compiled(rjm_fast.distillation_loss)
    for q in (0.999999, 1 - 1e-8):
        expected = (1 - 2 * 0.5 ** (1 - q) * 0.25**q) / (q * (1 - q))
        assert_close(loss(logits, teacher, q=q, backend=backend), torch.tensor(expected).double())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("jsd_beta", np.array([0.25, 0.5])),
        ("jsd_beta", np.array([0.25, 0.5], np.float32)),
        ("dim", np.array([0, 1])),
        ("max_scratch_bytes", np.array([100, 10_000])),
        ("skip_ignored", np.array([0, 1])),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_numpy_numbers_work_compiled_as_they_do_eagerly(name, values, backend):
    logits, matrix = torch.randn(4, 10), torch.randn(10, 10)

    def loss(value):
        if name in ("jsd_beta", "dim"):
            return rjm_fast.distillation_loss(logits, 2 * logits, backend=backend, **{name: value})
        return rjm_fast.linear_rjm_loss(logits, matrix, torch.arange(4), **{name: value})

    function = compiled(loss)
    for value in values:
        assert_close(function(value), loss(value.item()).double())


def test_a_numpy_number_that_the_compiler_cannot_read_is_named():
    function = compiled(lambda x, dim: rjm_fast.distillation_loss(x, -x, dim=dim))
    with pytest.raises(Exception, match=r"can read dim from a NumPy int64"):
        function(torch.ones(2, 3), np.int32(1))


def test_a_subclass_with_its_own_new_empty():
    class Named(torch.Tensor):
        def new_empty(self, shape, *others, **options):
            return super().new_empty(shape, *others, **options)

    logits, target = torch.randn(4, 5), torch.arange(4)
    for loss in (
        lambda x: rjm_fast.rjm_loss(x, target),
        lambda x: rjm_fast.linear_rjm_loss(x, torch.eye(5).as_subclass(Named), target),
    ):
        leaf = logits.as_subclass(Named).requires_grad_()
        loss(leaf).backward()
        assert_close(leaf.grad.as_subclass(torch.Tensor), expect(logits, target).grad)


HEAD_SIZES = pytest.mark.parametrize("sizes", [(4, 8, 50), (60, 4, 50), (40, 16, 6)], ids=str)
HEAD_PATHS = pytest.mark.parametrize("path", ["whole", "chunks", "checkpoint", "formula"])


def weight_gradient(path, hidden, matrix, target, **options):
    def loss(matrix):
        scratch = 600 if path == "chunks" else None
        return rjm_fast.linear_rjm_loss(
            hidden, matrix, target, max_scratch_bytes=scratch, **options
        )

    if path == "formula":
        return torch.func.grad(loss)(matrix)
    matrix = matrix.detach().requires_grad_()
    value = checkpoint(loss, matrix, use_reentrant=False) if path == "checkpoint" else loss(matrix)
    return torch.autograd.grad(value, matrix)[0]


@HEAD_SIZES
@HEAD_PATHS
@pytest.mark.parametrize("cause", ["normalizer", "weight"])
def test_a_head_with_a_divisor_of_0_has_no_gradient_whatever_it_holds(sizes, path, cause):
    rows, features, classes = sizes
    hidden, matrix = torch.randn(rows, features), torch.randn(classes, features)
    hidden[0, 0] = torch.nan
    options = {"normalizer": 0} if cause == "normalizer" else {"weight": torch.zeros(classes)}
    assert not weight_gradient(path, hidden, matrix, torch.ones(rows).long(), **options).any()


@HEAD_SIZES
@HEAD_PATHS
@pytest.mark.parametrize("second_target", [1, -100])
def test_an_infinite_hidden_state_shows_whatever_the_padding(sizes, path, second_target):
    rows, features, classes = sizes
    hidden, matrix = torch.randn(rows, features), torch.randn(classes, features).abs()
    hidden[0, 0], target = torch.inf, torch.ones(rows).long()
    target[1] = second_target
    assert weight_gradient(path, hidden, matrix, target, softcap=30.0).isnan().any()


@pytest.mark.parametrize("path", ["kept", "checkpoint"])
def test_a_teachers_weight_from_inference_mode_is_not_copied(path):
    with torch.inference_mode():
        teacher_matrix = torch.randn(64, 500).t()
    hidden, matrix = torch.randn(4, 8, requires_grad=True), torch.randn(500, 8)
    teacher = torch.randn(4, 64) / 8

    def loss():
        return rjm_fast.linear_distillation_loss(hidden, matrix, teacher, teacher_matrix)

    with torch.profiler.profile(record_shapes=True) as profile:
        (checkpoint(loss, use_reentrant=False) if path == "checkpoint" else loss()).backward()
    copies = [event for event in profile.events() if event.name in ("aten::clone", "aten::copy_")]
    assert not any([500, 64] in event.input_shapes for event in copies)
    logits, taught = F.linear(hidden.double(), matrix.double()), F.linear(teacher, teacher_matrix)
    (exact,) = torch.autograd.grad(reference.distillation(logits, taught, dim=1), hidden)
    assert_close(hidden.grad, exact.double())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("how", ["layers", "autocast", "formula"])
def test_a_distillation_head_does_not_round_its_logits(dtype, how):
    """Near the optimum the gradient is no larger than the error of 16-bit logits."""
    hidden, matrix = torch.randn(64, 256).to(dtype), (torch.randn(1000, 256) * 3 / 16).to(dtype)
    teacher = (hidden + 0.03 * torch.randn(64, 256)).to(dtype)
    wide = hidden.double().requires_grad_()
    logits, taught = (F.linear(x, matrix.double()) for x in (wide, teacher.double()))
    exact = reference.distillation(logits, taught, dim=1)
    if how == "autocast":
        hidden, matrix, teacher = hidden.float(), matrix.float(), teacher.float()

    def loss(hidden):
        with torch.autocast("cpu", dtype, enabled=how == "autocast"):
            return 1024 * rjm_fast.linear_distillation_loss(hidden, matrix, teacher, matrix)

    if how == "formula":
        grad, value = torch.func.grad_and_value(loss)(hidden)
    else:
        value = loss(hidden.requires_grad_())
        (grad,) = torch.autograd.grad(value, hidden)
    assert relative_error(value / 1024, exact) < 1e-4
    assert relative_error(grad.double() / 1024, torch.autograd.grad(exact, wide)[0]) < 5e-3
