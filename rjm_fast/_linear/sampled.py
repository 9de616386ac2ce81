"""`grad_samples`: the head samples each chunk's gradient, and multiplies only the samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import pick
from .._backends.interface import Backend
from .._backends.sampling import Sampling
from .._base.layout import real_dtype, widest_dtype
from .._ops.form import Gradients
from .head import Chunk, Head
from .layer import new_tensor
from .sparse import Samples


class _Costs(NamedTuple):
    """What the work on one row costs. Only the ratios matter."""

    dense: int  # a multiply-add of a dense product
    dense_16_bits: int
    sparse: int  # a multiply-add of a sparse one
    entry: int  # the sampler's look at one class
    hit: int  # and its finding of one that a point hits
    sort: int  # for each slot
    points_a_hit: int


_COSTS = {
    # Picoseconds of a Zen 5 core. They hold for flat rows, where the target takes half the points.
    "cpu": _Costs(9, 4, sparse=40, entry=100, hit=22_000, sort=2_000, points_a_hit=2),
    # Femtoseconds of an H100, for the rows of a trained model: estimated, and not measured.
    "cuda": _Costs(40, 3, sparse=550, entry=2_000, hit=0, sort=100_000, points_a_hit=8),
}


def draw(input: Tensor) -> Tensor:
    """Return one number for each position.

    Every call draws them, even one that will sample nothing. A reentrant checkpoint first runs
    without gradients, and would otherwise repeat one draw in every step.
    """
    rows = math.prod(input.shape[:-1])
    return torch.rand(rows, dtype=widest_dtype(input.device), device=input.device)


def pays(head: Head, holds: Callable[[Any], bool]) -> bool:
    """Whether sampling is faster than the dense products, judged by the sizes alone."""
    layer, wanted = head.layer, head.call.wanted
    if (costs := _COSTS.get(layer.weight.device.type)) is None:
        return False
    sorts = ("linear_weight" in wanted) + ("linear_bias" in wanted)
    products = ("input" in wanted) + ("linear_weight" in wanted)
    multiply_adds, hits = products * layer.weight.shape[1], head.samples // costs.points_a_hit
    is_narrow = layer.dtype is torch.bfloat16 if layer.weight.is_cpu else layer.dtype.itemsize == 2
    dense = head.classes * multiply_adds * (costs.dense_16_bits if is_narrow else costs.dense)
    sampling = head.classes * costs.entry + hits * costs.hit + sorts * head.samples * costs.sort
    return holds(sampling + hits * multiply_adds * costs.sparse < dense)


def drop_unless_faster(head: Head, holds: Callable[[Any], bool] = bool) -> None:
    """Take the option out of the call where the dense products are cheaper.

    `holds` decides a comparison of sizes, which in a trace may be symbolic.
    """
    if head.samples and not pays(head, holds):
        head.call.options["grad_samples"] = None


def nbytes(head: Head, rows: int) -> int:
    """Return the size of the ids and values of so many rows."""
    return rows * head.samples * (4 + real_dtype(head.layer.dtype).itemsize)


def sort_bytes(head: Head) -> int:
    """Return what sorting a row's samples by class takes. On a GPU that is torch's radix sort."""
    return nbytes(head, 1) * (1 if head.layer.weight.is_cpu else 5)


def allocate(head: Head, rows: int, backend: Backend | None) -> tuple[Tensor, Tensor]:
    shape, weight = (rows, head.samples), head.layer.weight
    ids = new_tensor(shape, torch.int32, weight, backend)
    return ids, new_tensor(shape, real_dtype(head.layer.dtype), weight, backend)


def samples_of(head: Head, ids: Tensor, values: Tensor) -> Samples:
    """Give them a backend. Each rank works alone on its own, and "cuda" has no kernels for them."""
    named = pick(head.call.backend, ids.device)
    backend = named if named.kernel(Sampling.kernel) else pick("auto", ids.device, Sampling.kernel)
    return Samples(backend, ids, values)


class Sampler:
    """Samples chunks of up to `size` rows: into what forward keeps, or else each over the last."""

    def __init__(self, head: Head, backend: Backend, size: int, into: Gradients) -> None:
        assert head.draws is not None
        self._draws, self._keeps = head.draws, "sample_values" in into
        slots = (
            (into["sample_ids"], into["sample_values"])
            if self._keeps
            else allocate(head, size, backend)
        )
        self._samples, self._wide, weight = samples_of(head, *slots), None, head.layer.weight
        if head.gradient_dtype is not head.layer.logits_dtype:
            self._wide = new_tensor((size, len(weight)), head.gradient_dtype, weight, backend)

    def widen(self, logits: Tensor) -> Tensor:
        """Return the logits in the dtype of their gradient, which will be written over them."""
        return logits if self._wide is None else self._wide[: len(logits)].copy_(logits)

    def sample(self, grad: Tensor, chunk: Chunk, rows_before: int) -> Samples:
        samples = self._samples.rows(rows_before if self._keeps else 0, chunk.size)
        if grad.numel():  # or else no product reads them
            draws = chunk.by_row(self._draws)
            samples.backend.run(Sampling(grad, draws, samples.ids, samples.values))
        return samples
