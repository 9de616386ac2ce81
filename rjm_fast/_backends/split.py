"""The kernel of the losses that see `K` classes and the rest, made of any backend's softmax kernel.

It reads the chosen logits and masks them. The kernel sums what is left, torch takes the loss of
the `K + 1` coarse logits, and the kernel spreads the last one's gradient over the rest.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from .._base import compat
from .._base.layout import real_dtype, widest_dtype
from .._losses.loss import Result
from .._losses.problem import Problem
from .._losses.rjm import Rjm
from .._losses.split import Rest, Split
from .._losses.weighting import Weighting, product, zeroed
from . import row_math
from .interface import Backend, Launch
from .row_math import RowSums


def run(backend: Backend, launch: Launch[Split]) -> None:
    problem, result, grad = launch.problem, launch.result, launch.grad
    loss, logits, weighting = problem.loss, problem.logits, problem.weighting
    problem.check_values()
    wide = widest_dtype(logits.device)
    chosen = backend.of_all_shards(loss.slots.gather(logits)).to(wide).sum(0)
    with_entropy = result.entropy is not None or weighting.grad_entropy is not None
    others = _Others(backend, loss, loss.slots.mask(_scratch(backend, launch), True), with_entropy)

    silent = problem.silent(problem.active())
    with compat.own_graph():
        inputs = [part.clone().requires_grad_(grad is not None) for part in (chosen, *others.rest)]
        found = loss.of_parts(inputs[0], Rest(*inputs[1:]), with_entropy)
    assert found.loss is not None
    _write(result, problem, found, silent)
    if grad is None:
        return

    outputs, factors = [found.loss], [problem.row_factors().to(wide).expand_as(found.loss)]
    if found.entropy is not None and weighting.grad_entropy is not None:
        outputs.append(found.entropy)
        factors.append(weighting.grad_entropy.to(wide))
    with compat.own_graph():
        gradients = torch.autograd.grad(outputs, inputs, factors, materialize_grads=True)
    of_chosen, of_logsumexp, of_entropy = (zeroed(each, silent) for each in gradients)
    others.write_gradient(of_logsumexp, of_entropy if len(outputs) > 1 else None, silent)
    loss.slots.only_in(None if silent is None else ~silent).add(grad, of_chosen, in_place=True)


def _scratch(backend: Backend, launch: Launch[Split]) -> Tensor:
    """Return the logits in memory that may be changed, and that then takes their gradient."""
    logits, scratch = launch.problem.logits, launch.grad
    if scratch is None:
        scratch = logits if launch.owns_logits else backend.empty_like(logits)
    return scratch if scratch.data_ptr() == logits.data_ptr() else scratch.copy_(logits)


def _write(result: Result, problem: Problem[Split], found: Result, silent: Tensor | None) -> None:
    assert found.loss is not None
    losses, ignored = found.loss.detach(), ~problem.loss.counted()
    if result.loss is not None:
        result.loss.copy_(problem.reduce(problem.weigh(losses, silent)).view(result.loss.shape))
    for output, values in (result.row_loss, losses), (result.entropy, found.entropy):
        if output is not None and values is not None:
            output.copy_(zeroed(values.detach(), ignored).view(output.shape))


class _Others:
    """The softmax of the classes that are left once the chosen ones are masked."""

    def __init__(self, backend: Backend, loss: Split, logits: Tensor, with_entropy: bool) -> None:
        counted, slots = loss.counted(), loss.slots
        # Any class will do as the pivot, so it is the first.
        softmax = Rjm(
            torch.where(counted, 0, Rjm.ignore_index),
            slots.class_total,
            slots.class_start,
            logit_scale=loss.logit_scale,
            softcap=loss.softcap,
        )
        self._backend = backend
        self._problem = Problem(softmax, logits, Weighting(reduce=False, divisor=1.0))
        stacked, _ = row_math.sum_rows(backend, self._problem, with_entropy)
        sums = RowSums(*stacked.view(len(stacked), *counted.shape).to(widest_dtype(logits.device)))

        self._unit, self._shift = row_math.level_unit(softmax), row_math.shift_of(sums.top)
        pivot_below = self._shift - sums.pivot_level
        self._pivot_exp = torch.exp(-self._unit * pivot_below)
        self._total = sums.others + self._pivot_exp
        self._mean_below = (sums.moment + product(self._pivot_exp, pivot_below)) / self._total
        self._is_empty = (self._total == 0) | ~counted
        log_total = self._total.log()
        self.rest = Rest(
            zeroed(self._shift * self._unit + log_total, ~counted),
            zeroed(log_total + self._mean_below * self._unit, self._is_empty),
        )

    def write_gradient(
        self, of_logsumexp: Tensor, of_entropy: Tensor | None, silent: Tensor | None
    ) -> None:
        """Write it over the logits. The state is that of a loss which is their log-sum-exp."""
        softmax, logits = self._problem.loss, self._problem.logits
        real, inverse = real_dtype(logits.dtype), 1 / self._total
        planes = [self._shift, inverse, self._pivot_exp * inverse]
        if of_entropy is not None:
            planes += [self._unit * inverse, self._mean_below]
        inverse_divisor = inverse.new_ones(1)
        state = torch.cat([*(plane.flatten() for plane in planes), inverse_divisor]).to(real)

        skipped = self._is_empty if silent is None else self._is_empty | silent
        softmax = dataclasses.replace(
            softmax,
            target=softmax.target.masked_fill(skipped, softmax.ignore_index),
            differentiable_entropy=of_entropy is not None,
        )
        weighting = Weighting(reduce=False, divisor=1.0, grad_output=of_logsumexp.to(real))
        weighting.grad_entropy = None if of_entropy is None else of_entropy.to(real)
        self._backend.run(Launch(Problem(softmax, logits, weighting), Result(state=state), logits))
