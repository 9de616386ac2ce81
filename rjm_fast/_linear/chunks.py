"""Takes the rows through one reused buffer: logits in, their gradient over them, and on.

It knows nothing of autograd. With gradients a chunk costs three matrix products, and one without.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import row_math
from .._backends.counting import check_target_range
from .._backends.interface import (
    Backend,
    Extras,
    Problem,
    Result,
    real_dtype,
    state_size,
)
from .._core import checks, memory
from .._core.options import tensors_among
from . import products

# Each chunk reads the weight twice and rewrites its gradient, so a chunk needs enough rows to make
# that small beside its products: a few hundred on a CPU, a few thousand on a GPU.
_CPU_SCRATCH_BYTES = 100 << 20
_DEVICE_SCRATCH_BYTES = 1 << 30


Wanted = tuple[bool, ...]  # whether to compute each of the `Gradients`


class Head(NamedTuple):
    problem: Problem  # with the (N, H) hidden states in place of the (N, C) logits
    matrix: Tensor  # (C, H)
    bias: Tensor | None
    dtype: torch.dtype  # of the products, which autocast may have chosen
    max_scratch_bytes: int | None
    skip_ignored: bool  # whether to leave the silent rows out of the products
    predict_ignored: bool  # whether ignored rows still need their prediction

    def whole_problem(self) -> Problem:
        """Return the problem of all rows, with a stand-in for the logits."""
        hidden = self.problem.logits
        logits = hidden.new_empty((), dtype=self.dtype)
        return self.problem._replace(logits=logits.expand(hidden.shape[0], self.matrix.shape[0]))

    def tensors(self) -> dict[str, Tensor]:
        tensors = checks.name_tensors(*self.problem[:3], self.problem.sample_weight)
        tensors |= tensors_among(self.problem.options) | {"linear_weight": self.matrix}
        return tensors if self.bias is None else tensors | {"linear_bias": self.bias}

    def ignored_rows(self) -> Tensor | None:
        target = self.problem.target
        return None if target.is_floating_point() else target == self.problem.options.ignore_index

    def silent_rows(self) -> Tensor | None:
        """Return which rows give no loss and no gradient, or None if there can be none."""
        ignored, weights = self.ignored_rows(), self.problem.sample_weight
        if weights is None:
            return ignored
        return weights == 0 if ignored is None else ignored | (weights == 0)


class Engine(NamedTuple):
    backend: Backend
    group: Any = None  # the ranks among which the classes are sharded
    widest: int = 0  # the most classes that one of them may have


class Gradients(NamedTuple):
    """Each is None if not wanted. Those of the parameters are float32 or wider."""

    hidden: Tensor | None
    matrix: Tensor | None
    bias: Tensor | None


class HeadResult(NamedTuple):
    loss: Tensor
    nll: Tensor | None
    prediction: Tensor | None
    entropy: Tensor | None
    row_loss: Tensor | None
    divisor: Tensor
    gradients: Gradients


def new_head_result(head: Head, extras: Extras, wanted: Wanted) -> HeadResult:
    hidden, options, real = head.problem.logits, head.problem.options, real_dtype(head.dtype)
    rows, classes = hidden.shape[0], head.matrix.shape[0]
    # Ranks add up their parts of the hidden states' gradient, which 16 bits would blur.
    hidden_dtype = real if options.class_total else hidden.dtype
    by_row = hidden.new_zeros if head.skip_ignored else hidden.new_empty
    return HeadResult(
        by_row(() if options.reduce else (rows,), dtype=real),
        by_row(rows, dtype=real) if extras.stats else None,
        by_row(rows, dtype=torch.int64) if extras.stats else None,
        by_row(rows, dtype=real) if extras.entropy else None,
        by_row(rows, dtype=real) if extras.row_loss else None,
        hidden.new_empty((), dtype=real),
        Gradients(
            by_row(hidden.shape, dtype=hidden_dtype) if wanted[0] else None,
            hidden.new_empty(head.matrix.shape, dtype=real) if wanted[1] else None,
            hidden.new_zeros(classes, dtype=real) if wanted[2] else None,
        ),
    )


def _pitch(classes: int) -> int:
    """Pad long rows so that they start aligned, and not all in the same cache sets."""
    return classes if classes < 1024 else (classes // 128 + 1) * 128 + 64


def _chunk_rows(head: Head, engine: Engine, widens: bool) -> int:
    default = _CPU_SCRATCH_BYTES if head.matrix.is_cpu else _DEVICE_SCRATCH_BYTES
    logit_bytes = head.dtype.itemsize + (4 if widens else 0)
    # A chunk also copies its hidden states, a few times over at worst.
    row_bytes = _pitch(engine.widest or head.matrix.shape[0]) * logit_bytes
    row_bytes += 3 * head.matrix.shape[1] * real_dtype(head.dtype).itemsize
    rows = (head.max_scratch_bytes or default) // max(row_bytes, 1)
    return rows - rows % 16 if rows > 128 else max(rows, 1)


def _even_size(rows: int, most: int) -> int:
    """Return the size of the fewest chunks of nearly equal size."""
    size = -(-rows // max(-(-rows // most), 1))
    return max(min(-(-size // 16) * 16, most, rows), 1)


def _parts(rows: Tensor | int, size: int) -> Iterator[Tensor | slice]:
    for start in range(0, rows if isinstance(rows, int) else len(rows), size):
        part = slice(start, start + size)
        yield part if isinstance(rows, int) else rows[part]


def _finite(hidden: Tensor, out: Tensor | None = None) -> Tensor:
    """A masked row's zero gradient times a NaN would be NaN. A counted row's is NaN already."""
    return torch.nan_to_num(hidden, 0.0, 0.0, 0.0, out=out)


class _Pass:
    """One visit to the rows, which fills in a `HeadResult` that has a loss for each."""

    def __init__(
        self, head: Head, engine: Engine, extras: Extras, result: HeadResult, rows: int
    ) -> None:
        self.head, self.backend, self.extras, self.result = head, engine.backend, extras, result
        self.matrix = head.matrix
        if head.matrix.dtype is not head.dtype:
            fresh = torch.empty_like(head.matrix, dtype=head.dtype)
            self.matrix = engine.backend.prepare(fresh).copy_(head.matrix)
        self.bias = None if head.bias is None else head.bias.to(head.dtype)
        self.matrix_gradient_started = False

        gradients, real = result.gradients, real_dtype(head.dtype)
        # Until a chunk writes its gradient there, that memory can hold its finite hidden states.
        self.finite, hidden = None, head.problem.logits
        fits = gradients.hidden is not None and hidden.dtype is head.dtype is gradients.hidden.dtype
        if fits and gradients.matrix is not None and not head.skip_ignored:
            self.finite = _finite(hidden, gradients.hidden)
        self.way = products.Way.DIRECT
        if head.dtype is not real and (gradients.matrix is not None or gradients.bias is not None):
            self.way = products.best_way(head.matrix.device, head.dtype)
        widens = self.way is products.Way.WIDEN
        self.size = _even_size(rows, _chunk_rows(head, engine, widens))
        classes = head.matrix.shape[0]
        buffer = engine.backend.prepare(self.matrix.new_empty(self.size, _pitch(classes)))
        self.logits = buffer[:, :classes]
        self.wide = self.matrix.new_empty((self.size, classes), dtype=real) if widens else None

    def _problem(self, part: Tensor | slice) -> tuple[Tensor, Problem]:
        hidden, target, weight, options, sample_weight = self.head.problem
        hidden = hidden[part].to(self.head.dtype)
        logits = self.logits[: len(hidden)]
        if self.bias is None:
            torch.mm(hidden, self.matrix.t(), out=logits)
        else:
            torch.addmm(self.bias, hidden, self.matrix.t(), out=logits)
        weights = None if sample_weight is None else sample_weight[part]
        return hidden, Problem(logits, target[part], weight, options, weights)

    def _outputs(self, part: Tensor | slice, problem: Problem) -> Result:
        """Return where a chunk's results go: for adjacent rows, straight into the whole."""
        loss, nll, prediction, *rest = (x if x is None else x[part] for x in self.result[:5])
        assert loss is not None
        if prediction is None and problem.target.is_floating_point():
            prediction = torch.empty_like(loss, dtype=torch.int64)
        return Result(loss, loss.new_empty(state_size(problem)), nll, prediction, *rest)

    def visit(self, part: Tensor | slice, grad_output: float | Tensor | None) -> None:
        """Take a chunk's losses and, given a grad_output, its gradients."""
        hidden, problem = self._problem(part)
        out = self._outputs(part, problem)
        if grad_output is None:
            self.backend.forward(problem, self.extras, out=out)
        else:
            if isinstance(grad_output, Tensor) and grad_output.dim():
                grad_output = grad_output[part]
            self.backend.step(problem, problem.logits, grad_output, self.extras, out=out)
            self._add_to_parameters(part, hidden, problem.logits)
            self._write_hidden_gradient(part, problem.logits)
        if isinstance(part, Tensor):
            for whole, values in zip(self.result[:5], (out.loss, *out[2:]), strict=True):
                if whole is not None and values is not None:
                    whole[part] = values

    def _add_to_parameters(self, part: Tensor | slice, hidden: Tensor, grad: Tensor) -> None:
        gradients = self.result.gradients
        if self.wide is not None:
            grad = self.wide[: len(grad)].copy_(grad)
        if gradients.bias is not None:
            products.add_column_sums(gradients.bias, grad, self.way)
        if gradients.matrix is None:
            return
        if not self.head.skip_ignored:
            hidden = _finite(hidden) if self.finite is None else self.finite[part]
        first, self.matrix_gradient_started = not self.matrix_gradient_started, True
        products.add_product(gradients.matrix, grad, hidden.to(grad.dtype), self.way, first)

    def _write_hidden_gradient(self, part: Tensor | slice, grad: Tensor) -> None:
        whole = self.result.gradients.hidden
        if whole is None:
            return
        if isinstance(part, slice) and whole.dtype is grad.dtype:
            torch.mm(grad, self.matrix, out=whole[part])
        else:
            whole[part] = (grad @ self.matrix).to(whole.dtype)


def _recheck(head: Head, grad_output: Tensor | None) -> tuple[Head, float | Tensor]:
    """Make the tensors safe to read, whoever has had them since they were checked."""
    hidden = head.problem.logits
    for name, tensor in (
        ("input", hidden),
        ("linear_weight", head.matrix),
        ("linear_bias", head.bias),
    ):
        if tensor is not None:
            memory.check_storage(name, tensor)
    whole = head.whole_problem()
    tensors = checks.name_tensors(*whole[:3], whole.sample_weight)
    memory.require_readable(tensors)
    try:
        whole, _ = checks.check_problem(tensors, whole.options)
    except (TypeError, ValueError) as error:
        raise RuntimeError(f"a tensor must still be as forward saw it: {error}") from error
    _, target, _, options, _ = whole
    if target.dtype is torch.int64 and target.is_cpu:
        check_target_range(target, options.class_total or len(head.matrix), options.ignore_index)
    scale = 1.0 if grad_output is None else grad_output.contiguous()
    return head._replace(problem=whole._replace(logits=hidden)), scale


def _sort_rows(head: Head, extras: Extras) -> tuple[Tensor | int, Tensor | int]:
    """Return the rows that give a gradient, and those that are visited for their extras alone.

    A number stands for that many rows from the first.
    """
    silent = head.silent_rows() if head.skip_ignored else None
    if silent is None or not silent.any():
        return len(head.problem.target), 0
    active = silent.logical_not().nonzero().squeeze(1)
    if not any(extras):
        return active, 0
    ignored = head.ignored_rows()
    if ignored is not None and not (extras.stats and head.predict_ignored):
        silent = silent & ~ignored
    return active, silent.nonzero().squeeze(1)


def _counted_weight(problem: Problem) -> Tensor:
    logits, target, weight, options, _ = problem
    if weight is not None or target.is_floating_point():
        return problem.denominator()
    # A sum of booleans would take a third launch, to convert them.
    counted = torch.empty_like(target, dtype=real_dtype(logits.dtype))
    return torch.ne(target, options.ignore_index, out=counted).sum()


def run_head(
    head: Head, engine: Engine, extras: Extras, wanted: Wanted, grad_output: Tensor | None
) -> HeadResult:
    """Return the loss and the wanted gradients, for a grad_output of 1 if none is given."""
    head, scale = _recheck(head, grad_output)
    result, options = new_head_result(head, extras, wanted), head.problem.options
    gradients = result.gradients
    if gradients.matrix is not None:
        engine.backend.prepare(gradients.matrix)
    with torch.no_grad(), _without_autocast(head.matrix.device):
        if options.divisor is None:
            result = result._replace(divisor=_counted_weight(head.whole_problem()))
        else:
            result.divisor.fill_(options.divisor)
        # The chunks keep a loss for each row, which saves each of them a sum.
        by_row = options._replace(reduce=False, divisor=result.divisor)
        head = head._replace(problem=head.problem._replace(options=by_row))
        new = result.loss.new_zeros if head.skip_ignored else result.loss.new_empty
        losses = new(len(head.problem.target)) if options.reduce else result.loss

        active, passive = _sort_rows(head, extras)
        most_rows = max(rows if isinstance(rows, int) else len(rows) for rows in (active, passive))
        work = _Pass(head, engine, extras, result._replace(loss=losses), most_rows)
        for part in _parts(active, work.size):
            work.visit(part, scale if any(wanted) else None)
        for part in _parts(passive, work.size):
            work.visit(part, None)
        if options.reduce:
            total = losses.sum(dtype=torch.float64 if losses.is_cpu else None)
            if options.divisor is None and head.problem.weight is None:  # then 0 only divides 0
                torch.div(total, result.divisor, out=result.loss)
            else:
                result = result._replace(
                    loss=row_math.divide(total, result.divisor).to(losses.dtype)
                )
        if gradients.matrix is not None and not work.matrix_gradient_started:
            gradients.matrix.zero_()
        if gradients.hidden is not None and engine.group is not None:
            dist.all_reduce(gradients.hidden, group=engine.group)
    return result


def _without_autocast(device: torch.device) -> Any:
    known = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type if known else "cpu", enabled=False)
