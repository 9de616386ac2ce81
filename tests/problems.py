"""Builds and runs what a backend takes, for tests that go round the public functions."""

import dataclasses

import torch

from rjm_fast._backends.interface import Launch, Stage
from rjm_fast._backends.sampling import Sampling
from rjm_fast._losses.loss import NO_EXTRAS, Result
from rjm_fast._losses.problem import Problem
from rjm_fast._losses.rjm import Rjm
from rjm_fast._losses.weighting import Weighting


def problem_of(
    logits, target, weight=None, sample_weight=None, reduce=True, divisor=None, **options
):
    """Return the problem of the default loss, but for `options`, which are the fields of `Rjm`."""
    loss = Rjm(target, weight=weight, **{"class_total": logits.shape[1], **options})
    return Problem(loss, logits, Weighting(reduce, divisor, sample_weight=sample_weight))


def reweighted(problem, **changes):
    """Return the problem with other values in some fields of its `Weighting`."""
    return Problem(problem.loss, problem.logits, dataclasses.replace(problem.weighting, **changes))


def run_step(backend, problem, grad, grad_output=1.0, extras=NO_EXTRAS, with_state=True):
    result = problem.new_result(extras, problem.rows(), with_state)
    backend.run(Launch(reweighted(problem, grad_output=grad_output), result, grad))
    return result


def run_forward(backend, problem, extras=NO_EXTRAS):
    return run_step(backend, problem, None, extras=extras)


def run_backward(backend, problem, state, prediction, grad, grad_output, guess=None):
    problem = reweighted(problem, grad_output=grad_output, guess=guess)
    backend.run(Launch(problem, Result(state=state, prediction=prediction), grad))


def tensors_of(launch):
    """Return every tensor of a launch by its field's name, the inputs first."""
    if not isinstance(launch, Launch):
        fields = {name: getattr(launch, name) for name in launch.__slots__}
        return {name: x for name, x in fields.items() if isinstance(x, torch.Tensor)}
    problem = launch.problem
    fields = {"logits": problem.logits, **vars(problem.loss), **vars(problem.weighting)}
    fields |= {**launch.result._asdict(), "sums": launch.sums, "grad": launch.grad}
    return {name: x for name, x in fields.items() if isinstance(x, torch.Tensor)}


def outputs_of(launch):
    """Return those of its tensors that it writes. Backward only reads the result."""
    if isinstance(launch, Launch):
        results = () if launch.stage is Stage.BACKWARD else Result._fields
        names = (*results, "sums", "grad")
    else:
        names = ("ids", "values") if isinstance(launch, Sampling) else ("out",)
    return {name: x for name, x in tensors_of(launch).items() if name in names}


def guess_of(work):
    return work.problem.weighting.guess if isinstance(work, Launch) else None
