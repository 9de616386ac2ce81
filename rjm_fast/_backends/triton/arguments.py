"""What the kernels of the softmax loss are given. `signature.py` says how a record is filled."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._losses.rjm import Rjm
from .geometry import View, view_types
from .reduction import Reduction, reduction_types
from .scaling import Scaling, scaling_types
from .signature import number_and_address, real_name
from .tiles import TileSpec

PARTIAL_PLANES = 14  # values in the partial of one split of a row

_LOG2_E = math.log2(math.e)
_SMALLEST_FLOAT32 = torch.finfo(torch.float32).tiny


class Features(NamedTuple):
    """What a launch asks of its kernel."""

    soft: bool = False
    weighted: bool = False  # soft, with a weight for each class
    evenly_smoothed: bool = False  # see `is_evenly_smoothed`
    capped: bool = False
    predicts: bool = False
    with_moment: bool = False  # for the entropy
    differentiable_entropy: bool = False  # the state has the entropy's planes
    with_entropy_gradient: bool = False
    sums_only: bool = False  # it stops at the sums, and writes those
    backward: bool = False


@dataclasses.dataclass(frozen=True)
class Specialization(TileSpec):
    """All that is compiled into a kernel of the softmax loss."""

    logits_type: str  # Triton's name for it
    probability_type: str  # empty for index targets
    # The fields of `Features`.
    soft: bool
    weighted: bool
    evenly_smoothed: bool
    capped: bool
    predicts: bool
    with_moment: bool
    differentiable_entropy: bool
    with_entropy_gradient: bool
    sums_only: bool
    backward: bool

    @property
    def probabilities(self) -> bool:
        return self.probability_type != ""

    def argument_types(self) -> KernelArguments:
        return _argument_types(self)


def is_evenly_smoothed(loss: Rjm) -> bool:
    """Whether all classes but the target have one share, and 1 - p^q averages over a fifth.

    Then the sum of those differences can be taken as one difference of sums, with no series.
    """
    q, classes = loss.q, max(loss.class_total, 1)
    if not loss.has_indices() or loss.weight is not None or isinstance(q, Tensor):
        return False
    has_share = loss.spread() >= _SMALLEST_FLOAT32
    return has_share and (q or 0.5) * math.log(classes) >= 0.25


@dataclasses.dataclass(frozen=True)
class CountSpec:
    real: str
    threads: int
    warps: int
    registers: int = 0

    def argument_types(self) -> CountArguments:
        return CountArguments(_input_types(self.real, ""), reduction_types(self.real))


class LossScalars(NamedTuple):
    """The options of the loss. A new one needs a field here and a value in `loss_scalars`."""

    q: Any
    q_at: Any
    ce_weight: Any
    ce_weight_at: Any
    z_loss: Any
    logit_scale: Any
    unit: Any
    unit_log2: Any
    cap_decay_log2: Any
    keep: Any
    spread: Any


def loss_scalars(loss: Rjm, double: bool) -> LossScalars:
    q, q_at = number_and_address(loss.q)
    if not double and 0 < q < _SMALLEST_FLOAT32:
        q = _SMALLEST_FLOAT32  # it must not arrive as 0, where a masked target costs infinity
    ce_weight, ce_weight_at = number_and_address(loss.ce_weight)
    unit = loss.softcap or loss.logit_scale
    return LossScalars(
        q=q,
        q_at=q_at,
        ce_weight=ce_weight,
        ce_weight_at=ce_weight_at,
        z_loss=loss.z_loss,
        logit_scale=loss.logit_scale,
        unit=unit,
        unit_log2=unit * _LOG2_E,
        cap_decay_log2=-2 * _LOG2_E * loss.logit_scale / unit,
        keep=1 - loss.label_smoothing,
        spread=loss.spread(),
    )


class Inputs(NamedTuple):
    logits: View
    probabilities: View
    target: Any  # index targets
    weight: Any
    rows: Any
    inner: Any
    classes: Any
    class_start: Any
    class_total: Any
    ignore_index: Any


class Outputs(NamedTuple):
    grad: View
    unreduced_loss: Any
    state: Any
    nll: Any
    prediction: Any
    entropy: Any  # or the moment, beside `sums`
    row_loss: Any  # before the sample weight
    sums: Any


class Grid(NamedTuple):
    """How the rows and classes are shared out among programs."""

    tiles: Any  # of rows
    splits: Any  # of each row's classes
    steps: Any  # blocks in a split


class KernelArguments(NamedTuple):
    """All that a kernel takes at run time."""

    inputs: Inputs
    outputs: Outputs
    scalars: LossScalars
    scaling: Scaling
    grad_entropy: Any  # one value a row
    grid: Grid
    reduction: Reduction
    partials: Any  # of split-K: (PARTIAL_PLANES, splits, rows)


class CountArguments(NamedTuple):
    inputs: Inputs
    reduction: Reduction


def _input_types(logits_type: str, probability_type: str) -> Inputs:
    real = real_name(logits_type)
    return Inputs(
        logits=view_types(logits_type),
        probabilities=view_types(probability_type or real),
        target="*i64",
        weight=f"*{real}",
        rows="i64",
        inner="i64",
        classes="i32",
        class_start="i64",
        class_total="i64",
        ignore_index="i64",
    )


def _argument_types(spec: Specialization) -> KernelArguments:
    real = real_name(spec.logits_type)
    reals = f"*{real}"
    outputs = Outputs._make(reals for _ in Outputs._fields)
    scalars = (reals if name.endswith("_at") else real for name in LossScalars._fields)
    return KernelArguments(
        inputs=_input_types(spec.logits_type, spec.probability_type),
        outputs=outputs._replace(grad=view_types(spec.logits_type), prediction="*i64"),
        scalars=LossScalars._make(scalars),
        scaling=scaling_types(real),
        grad_entropy=reals,
        grid=Grid(tiles="i64", splits="i32", steps="i32"),
        reduction=reduction_types(real),
        partials=reals,
    )
