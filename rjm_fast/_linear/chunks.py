"""The head's loop: a chunk's logits into one buffer, their gradient over them, and on."""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends import composed
from .._backends.interface import Backend, Launch
from .._base.layout import in_dtype
from .._losses.loss import Extras, Result
from .._ops.form import Gradients
from . import gradients, sampled
from .head import Head
from .layer import STUDENT
from .offsets import VALUES
from .visit import Visit, plan_visit_for_extras


def run_chunks(
    head: Head, backend: Backend, visit: Visit, extras: Extras, into: Gradients
) -> list[Result]:
    """Return each chunk's result, and fill in the gradients for the problem's grad_output.

    Among them may be that of the "logits", or its samples, with a row for each that is visited.
    """
    layer, chunks = head.layer, visit.chunks(head)
    size, keeps_logits = chunks[0].size, "logits" in into
    buffer = into["logits"] if keeps_logits else layer.new_buffer(size, backend)
    other_buffers = {name: other.new_buffer(size, backend) for name, other in head.others.items()}
    sampler = sampled.Sampler(head, backend, size, into) if head.samples and into else None
    silent = gradients.silent_rows(head, visit) if "linear_weight" in into and not sampler else None

    results = []
    for number, chunk in enumerate(chunks):
        hidden = in_dtype(chunk.by_row(layer.hidden), layer.dtype)
        logits = layer.write_logits(hidden, buffer, number * size if keeps_logits else 0)
        others = {
            name: other.write_logits(
                in_dtype(chunk.by_row(other.hidden), other.dtype), other_buffers[name]
            )
            for name, other in head.others.items()
        }
        if (offsets := head.offsets and head.offsets.take(chunk)) is not None:
            offsets.add_to(logits, in_place=True)
        logits = sampler.widen(logits) if sampler else logits
        problem = head.problem_of(chunk, logits, others)
        problem.weighting.divisor = visit.divisor
        results.append(problem.new_result(extras, (chunk.size,), backend.needs_state))
        composed.run(
            backend, Launch(problem, results[-1], logits if into else None, owns_logits=True)
        )
        del problem  # before the next chunk makes its own copy of the targets

        if offsets is not None and VALUES in into:  # which is exact, even if the rest is sampled
            chunk.write(into[VALUES], offsets.slots.gather(logits), number == 0)
        grad = sampler.sample(logits, chunk, number * size) if sampler else logits
        if any(name in into for name in STUDENT):
            hidden = gradients.without_silent(hidden, silent, chunk)
            gradients.backpropagate(into, grad, hidden, layer.weight, chunk, number == 0)
    gradients.add_up_ranks(head, into)
    return results


def score(head: Head, backend: Backend, visit: Visit, into: Gradients) -> Result:
    """Return the result of the whole batch, and fill in the gradients."""
    extras = head.call.extras
    result = _merge(run_chunks(head, backend, visit, extras, into), visit.rows, head.rows)
    if (left_out := plan_visit_for_extras(head, visit)) is None:
        return result
    more = _merge(run_chunks(head, backend, left_out, extras, {}), left_out.rows, head.rows)
    for values, others in zip(result._replace(loss=None), more, strict=True):
        if values is not None and others is not None:
            values.add_(others)
    return result


def _merge(results: list[Result], index: Tensor | None, rows: int) -> Result:
    """Return the result of the batch, which has zeros for the rows that no chunk visited."""
    if len(results) == 1 and index is None:
        return results[0]._replace(state=None)

    def merge(parts: tuple[Tensor, ...]) -> Tensor:
        if parts[0].dim() == 0:
            return parts[0] if len(parts) == 1 else torch.stack(parts).sum()
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return (
            joined
            if index is None
            else joined.new_zeros((rows, *joined.shape[1:])).index_copy_(0, index, joined)
        )

    fields = zip(*(result._replace(state=None) for result in results), strict=True)
    return Result(*(None if parts[0] is None else merge(parts) for parts in fields))
