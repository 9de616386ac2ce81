"""A loss that has only its formula gets autograd, tracing and a head, with no edit to those."""

import contextlib
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rjm_fast._backends.interface import BackendUnavailableError
from rjm_fast._linear.form import OnHiddenStates
from rjm_fast._losses.loss import Loss
from rjm_fast._ops.autograd import Fused
from rjm_fast._ops.form import Call
from rjm_fast._ops.on_logits import OnLogits
from rjm_fast._ops.options import checked

from ..reference import assert_close


@dataclasses.dataclass
class Brier(Loss):
    name = "brier"
    tensors = "Tensor target, Tensor? mask, Tensor? sample_weight"
    options = ("temperature",)

    target: torch.Tensor
    temperature: float

    @classmethod
    def of(cls, layout, tensors, options):
        layout.check_by_row("target", tensors["target"])
        return cls(layout.by_row(tensors["target"]), options["temperature"])

    def take(self, part):
        return Brier(part.by_row(self.target), self.temperature)

    def formula(self, logits, silent):
        p = (logits / self.temperature).softmax(1)
        return p.square().sum(1) - 2 * p.gather(1, self.target.unsqueeze(1)).squeeze(1) + 1


ON_LOGITS, HEAD = Fused(OnLogits(Brier)), Fused(OnHiddenStates(Brier))
TARGET, MASK = torch.arange(12).view(2, 6) * 3, torch.arange(12).view(2, 6) % 5 != 0


def on_logits(hidden, matrix, weights, reduction, backend="auto"):
    tensors = {"input": F.linear(hidden, matrix), "target": TARGET, "mask": MASK}
    call = Call(checked(reduction, temperature=2.0), backend)
    return ON_LOGITS(call, tensors | {"sample_weight": weights}).loss


def head(hidden, matrix, weights, reduction):
    tensors = {"input": hidden, "linear_weight": matrix, "target": TARGET, "mask": MASK}
    options = checked(reduction, temperature=2.0, max_scratch_bytes=700, skip_ignored=None)
    return HEAD(Call(options, "auto"), tensors | {"sample_weight": weights}).loss


def exact(hidden, matrix, weights, reduction):
    p = (hidden.double() @ matrix.double().T / 2).softmax(-1)
    terms = (p - F.one_hot(TARGET, 40)).square().sum(-1) * weights * MASK
    return terms if reduction == "none" else terms.sum() / MASK.sum()


def inputs():
    return [torch.randn(shape, requires_grad=True) for shape in ((2, 6, 4), (40, 4), (2, 6))]


def exported(function):
    class Program(torch.nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    return lambda *arguments: torch.export.export(Program(), arguments).module()(*arguments)


CONTEXTS = {
    "eager": lambda function: function,
    "dispatch mode": lambda function: function,
    "checkpoint": lambda function: lambda *x: checkpoint(function, *x, use_reentrant=False),
    "compile": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    "export": exported,
}


@pytest.mark.parametrize("form", [on_logits, head])
@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_values_and_gradients(form, context, reduction):
    torch.compiler.reset()
    tensors = inputs()
    expected = exact(*tensors, reduction)
    grad_output = torch.rand(expected.shape)
    with FlopCounterMode(display=False) if "mode" in context else contextlib.nullcontext():
        loss = CONTEXTS[context](form)(*tensors, reduction)
        grads = torch.autograd.grad(loss, tensors, grad_output)
    assert_close(loss, expected)
    for grad, right in zip(grads, torch.autograd.grad(expected, tensors, grad_output), strict=True):
        assert_close(grad, right.double())


def test_second_derivatives():
    tensors = [each.detach().double().requires_grad_() for each in inputs()]
    assert torch.autograd.gradgradcheck(lambda *x: on_logits(*x, "mean"), tensors, fast_mode=True)


def test_a_named_backend_says_that_it_has_no_kernel():
    with pytest.raises(BackendUnavailableError, match="'cpu' has no kernel"):
        on_logits(*inputs(), "mean", "cpu")
