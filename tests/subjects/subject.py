from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import rjm_fast
from rjm_fast import _backends
from rjm_fast._backends.interface import Launch

from ..reference import assert_close, expect

EMULATED = (pytest.mark.ptx, pytest.mark.slow)


@dataclass(frozen=True)
class Subject:
    label: str  # the test id
    name: str = ""  # the value of `backend`, if it is not the label
    device: str = "cpu"
    public: bool = False  # users can name it, so the autograd and tracing tests take it too
    make: Callable | None = None  # builds a backend that only tests know; it may skip
    marks: tuple = ()
    whole_suite: bool = True  # or only the autograd and tracing tests

    def param(self):
        return pytest.param(self, id=self.label, marks=self.marks)


class Driver:
    """Calls the public API on one subject, and counts the launches that reach it."""

    def __init__(self, subject, monkeypatch):
        self.name, self.device = subject.name or subject.label, subject.device
        if subject.make is not None:
            monkeypatch.setitem(_backends.LOADERS, self.name, subject.make)
        if self.device != "cpu" and isinstance(reason := _backends.load(self.name), str):
            pytest.skip(reason)
        self.backend = _backends.pick(self.name, torch.empty(0, device=self.device).device)
        monkeypatch.setattr(self.backend, "name", self.name)  # backward finds it by that
        self.launches = []
        run = type(self.backend).run

        def counting_run(backend, work):
            if backend is self.backend:
                self.launches.append(work.stage if isinstance(work, Launch) else work.kernel)
            run(backend, work)

        monkeypatch.setattr(type(self.backend), "run", counting_run)

    def loss(self, logits, target, **options):
        return rjm_fast.rjm_loss(logits, target, backend=self.name, **options)

    def step(self, logits, target, **options):
        return rjm_fast.rjm_loss_and_grad(logits, target, backend=self.name, **options)

    def loss_and_grad(self, logits, target, grad_output=1.0, **options):
        leaf = logits.detach().requires_grad_()
        loss = self.loss(leaf, target, **options)
        return loss.detach(), torch.autograd.grad((loss * grad_output).sum(), leaf)[0]

    def check(self, logits, target, grad_output=0.75, **options):
        """Hold the loss, statistics and gradient to float64, through autograd and in one step."""
        before, target_before = logits.clone(), target.clone()
        expected = expect(logits, target, grad_output, **options)
        leaf = logits.detach().requires_grad_()
        loss, stats = self.loss(leaf, target, return_stats=True, **options)
        (grad,) = torch.autograd.grad((loss * grad_output).sum(), leaf)

        assert loss.dtype == (torch.float64 if logits.dtype is torch.float64 else torch.float32)
        assert grad.dtype == logits.dtype
        assert_close(loss, expected.loss, "loss")
        assert_close(grad, expected.grad, "gradient")
        assert_close(stats.nll, expected.nll, "nll")
        assert torch.equal(stats.prediction.cpu(), expected.prediction)
        if not isinstance(grad_output, torch.Tensor):
            step_loss, step_grad = self.step(logits, target, grad_scale=grad_output, **options)
            assert_close(step_loss, expected.loss, "loss of the single step")
            assert_close(step_grad, expected.grad, "gradient of the single step")
        assert_same(logits, before)
        assert_same(target, target_before)
        return loss.detach(), grad


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
