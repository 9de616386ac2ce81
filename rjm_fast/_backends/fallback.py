"""The kernels' algorithm in plain PyTorch, for any device.

Rows go through in chunks, which bounds the temporaries. Nothing is read on the host.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from . import binary_math, counting, distillation_math, row_math
from .interface import Backend, Launch, Launcher, Options, Plan, Problem, RowSums, Stage, real_dtype

# On a CPU, temporaries that fit the cache; elsewhere, few launches.
_CPU_CHUNK_ELEMENTS = 1 << 20
_DEVICE_CHUNK_ELEMENTS = 1 << 25

_OTHER_LOSSES: dict[str, Launcher] = {
    "binary": binary_math.launch_fallback,
    "distillation": distillation_math.launch_fallback,
}


class FallbackBackend(Backend):
    name = "torch"
    skips_right_guess = False

    def describe(self) -> str:
        return "plain PyTorch, any device"

    def compile(self, plan: Plan) -> Launcher:
        return _OTHER_LOSSES.get(plan.loss, self.launch)

    def launch(self, launch: Launch) -> None:
        if launch.stage is not Stage.BACKWARD:
            _forward(launch)
        if launch.grad is not None:
            _backward(launch, launch.grad)


def _as_3d(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor.unsqueeze(2)


def _by_row(values: Tensor, logits: Tensor) -> Tensor:
    """View one value a row as (outer, 1, inner)."""
    return values.view(logits.shape[0], 1, -1)


def _chunks(problem: Problem) -> Iterator[tuple[slice, Problem]]:
    logits, target = _as_3d(problem.logits), problem.target
    target = _as_3d(target) if target.is_floating_point() else _by_row(target, logits)
    budget = _CPU_CHUNK_ELEMENTS if logits.is_cpu else _DEVICE_CHUNK_ELEMENTS
    size = max(1, budget // (logits.shape[1] * logits.shape[2]))
    for start in range(0, logits.shape[0], size):
        part = slice(start, start + size)
        yield part, problem._replace(logits=logits[part], target=target[part])


def _levels(logits: Tensor, options: Options) -> Tensor:
    logits = logits.to(real_dtype(logits.dtype))
    if not options.softcap:
        return logits
    capped = torch.tanh(logits * (options.logit_scale / options.softcap))
    return capped.masked_fill(logits == -torch.inf, -torch.inf)


def _pivot_mask(chunk: Problem, pivot: Tensor) -> Tensor:
    start, classes = chunk.options.class_start, chunk.logits.shape[1]
    return torch.arange(start, start + classes, device=pivot.device).view(1, -1, 1) == pivot


def _shares(chunk: Problem, is_pivot: Tensor) -> Tensor:
    """Return each class's weight times its smoothed share of the target."""
    logits, target, weight, options, _ = chunk
    given = (target if target.is_floating_point() else is_pivot).to(real_dtype(logits.dtype))
    shares = given * (1 - options.label_smoothing) + row_math.spread_of(chunk)
    return shares if weight is None else shares * weight.view(1, -1, 1)


def _sum_rows(chunk: Problem, pivot: Tensor, with_moment: bool) -> RowSums:
    def total(terms: Tensor) -> Tensor:
        return terms.sum(1, keepdim=True)

    options = chunk.options
    level = _levels(chunk.logits, options)
    top = level.amax(1, keepdim=True)
    below = row_math.shift_of(top) - level
    gap = below * -row_math.level_unit(options)
    is_pivot = _pivot_mask(chunk, pivot)
    shares = _shares(chunk, is_pivot)
    others = gap.exp().masked_fill(is_pivot, 0.0)
    sums = dict.fromkeys(RowSums._fields, torch.zeros_like(top))
    sums.update(
        top=top,
        pivot_level=level.masked_fill(~is_pivot, -torch.inf).amax(1, keepdim=True),
        pivot_weight=total(shares.masked_fill(~is_pivot, 0.0)),
        others=total(others),
    )
    if chunk.target.is_floating_point():
        given = chunk.target.to(level.dtype)
        sums.update(plain_mass=total(given), plain_distance=total(row_math.product(given, below)))
    elif chunk.is_soft() or with_moment:
        sums.update(tail=total(others.masked_fill(below == 0, 0.0)))
    if chunk.is_soft():
        soft = shares.masked_fill(is_pivot, 0.0)
        if not chunk.target.is_floating_point():
            sums.update(top_mass=total(soft.masked_fill(below != 0, 0.0)))
            soft.masked_fill_(below == 0, 0.0)
        scaled = row_math.mixture_of(options, gap.dtype).q * gap
        sums.update(
            mass=total(soft),
            power=total(soft * scaled.exp()),
            complement=total(-soft * scaled.expm1()),
            distance=total(row_math.product(soft, below)),
        )
    if with_moment:
        sums.update(moment=total(row_math.product(others, below)))
    return RowSums(**sums)


def _forward(launch: Launch) -> None:
    problem = launch.problem
    logits, target, _, options, _ = problem
    parts = []
    for part, chunk in _chunks(problem):
        pivot = chunk.target
        if launch.prediction is not None:
            prediction = chunk.logits.argmax(1, keepdim=True) + options.class_start
            _by_row(launch.prediction, logits)[part] = prediction
            pivot = prediction if target.is_floating_point() else pivot
        parts.append(torch.stack(_sum_rows(chunk, pivot, launch.entropy is not None)).flatten(1))
    sums = torch.cat(parts, 1)
    if launch.sums is not None:
        launch.sums.copy_(sums[:-1])
        if launch.entropy is not None:
            launch.entropy.copy_(sums[-1])
        return

    if options.divisor is None:
        divisor = problem.denominator()
    else:
        divisor = sums.new_zeros(()) + options.divisor
    row_math.write_results(row_math.finish_rows(RowSums(*sums), problem), problem, divisor, launch)


def _backward(launch: Launch, grad: Tensor) -> None:
    problem, state = launch.problem, launch.state
    logits, target, _, options, _ = problem
    pivots = launch.prediction if target.is_floating_point() else target
    assert state is not None and pivots is not None
    inverse = state[-1]
    planes = state[:-1].view(-1, logits.shape[0], 1, _as_3d(logits).shape[2])
    grad_output = launch.grad_output
    if isinstance(grad_output, Tensor) and grad_output.dim():
        grad_output = _by_row(grad_output, logits)
    scales = (inverse * options.logit_scale * grad_output).expand(planes.shape[1:])
    zeroed = (inverse == 0).expand(scales.shape)
    if problem.sample_weight is not None:
        sample_weight = _by_row(problem.sample_weight, logits)
        scales, zeroed = scales * sample_weight, zeroed | (sample_weight == 0)
    if not target.is_floating_point():
        zeroed = zeroed | ~counting.counted(_by_row(target, logits), options.ignore_index)
    q, _, ce_weight = row_math.mixture_of(options, state.dtype)

    for part, chunk in _chunks(problem):
        shift, coefficient, pivot_gradient = planes[:3, part]
        below = shift - _levels(chunk.logits, options)
        gap = below * -row_math.level_unit(options)
        is_pivot = _pivot_mask(chunk, _by_row(pivots, logits)[part])
        exp = gap.exp()
        values = exp * coefficient
        if problem.is_soft():
            power_scale, top_share = planes[3:, part]
            term = _shares(chunk, is_pivot) * (torch.exp(q * gap) * power_scale + ce_weight)
            values += exp * (top_share * (power_scale + ce_weight)) - term
        values = torch.where(is_pivot, pivot_gradient, values).mul_(scales[part])
        if launch.entropy_grad_output is not None:
            entropy_scale, mean_below = planes[3:, part]
            factor = _by_row(launch.entropy_grad_output, logits)[part] * options.logit_scale
            values += row_math.product(exp, below - mean_below) * (entropy_scale * factor)
        if options.softcap:
            ratio = options.logit_scale / options.softcap
            decay = torch.exp(chunk.logits.to(values.dtype).abs() * (-2 * ratio))
            values *= 4 * decay / (1 + decay) ** 2
        _as_3d(grad)[part] = values.masked_fill_(zeroed[part], 0.0)
