"""A loss with its logits and its weighting: what a kernel or the formula computes."""

from __future__ import annotations

import dataclasses
import math
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import TypeVar

from .._base import compat, storage
from .._base.checks import Tensors
from .._base.layout import Layout, Part, Shape, in_dtype, real_dtype
from .loss import NO_EXTRAS, NO_RESULT, Extras, Loss, Options, Result
from .weighting import Weighting, both, divide, filled, inverse_of, zeroed

SomeLoss = TypeVar("SomeLoss", bound=Loss, default=Loss, covariant=True)


@dataclasses.dataclass
class Problem(Generic[SomeLoss]):
    """Checked tensors, all on one device."""

    loss: SomeLoss
    logits: Tensor  # (outer, C) or (outer, C, inner), with any strides
    weighting: Weighting

    @staticmethod
    def of(
        kind: type[Loss], layout: Layout, logits: Tensor, tensors: Tensors, options: Options
    ) -> Problem:
        """Check the user's tensors. The logits are in the kernels' form already."""
        weighting = Weighting.of(layout, tensors, options)
        problem = Problem(kind.of(layout, tensors, options), logits, weighting)
        if not kind.kernel_counts_rows:
            problem.weighting.divisor = problem.divisor()
        return problem

    def take(self, part: Part, logits: Tensor) -> Problem[SomeLoss]:
        """Return the problem of some of the rows, which have these logits."""
        return Problem(self.loss.take(part), logits, self.weighting.take(part))

    def rows(self) -> Shape:
        """Return the shape of one value a row."""
        shape = tuple(self.logits.shape)
        return shape if self.loss.class_dim is None else (shape[0], *shape[2:])

    def along_classes(self, by_row: Tensor) -> Tensor:
        """Make one value a row, or a 0-d tensor, broadcast against the logits."""
        return by_row if self.loss.class_dim is None or not by_row.dim() else by_row.unsqueeze(1)

    def new_result(self, extras: Extras, positions: Shape, with_state: bool) -> Result:
        """Allocate a kernel's outputs. `positions` is the shape to give one value a row."""
        logits, real = self.logits, real_dtype(self.logits.dtype)
        shape = positions + self.loss.values_of_a_row()
        if self.weighting.reduce:
            loss = logits.new_empty((), dtype=real)
        elif self.loss.class_dim is None:  # as torch's, these lie in memory as the logits do
            loss = torch.empty_like(logits, dtype=real)
        else:
            loss = logits.new_empty(shape, dtype=real)
        predicts = extras.stats or self.loss.needs_prediction()
        size = with_state and self.loss.state_size(math.prod(positions))
        return Result(
            loss,
            loss.new_empty(size) if size else None,
            loss.new_empty(positions) if extras.stats else None,
            loss.new_empty(shape, dtype=torch.int64) if predicts else None,
            loss.new_empty(positions) if extras.entropy else None,
            loss.new_empty(positions) if extras.row_loss else None,
        )

    # Which rows count, and for how much.

    def counted(self) -> Tensor | None:
        """Return the rows that count, or None if all do."""
        return both(self.loss.counted(), self.weighting.mask)

    def active(self) -> Tensor | None:
        """Return the rows that count and have a weight, or None if all must."""
        weights = self.weighting.sample_weight
        return both(self.counted(), None if weights is None else weights != 0)

    def divisor(self) -> float | Tensor:
        """Return the divisor that was given, or else the mean's denominator."""
        if self.weighting.divisor is not None:
            return self.weighting.divisor
        if (shares := self.loss.shares()) is not None:
            return shares.sum()
        if (counted := self.counted()) is not None:
            return counted.sum(dtype=real_dtype(self.logits.dtype))
        return math.prod(self.rows()) * 1.0

    def divisor_tensor(self) -> Tensor:
        return self.logits.new_zeros((), dtype=real_dtype(self.logits.dtype)) + self.divisor()

    def silent(self, active: Tensor | None) -> Tensor | None:
        """Return the rows that give no gradient, or None if there can be none.

        They are those that are not `active`, and all if the divisor is 0.
        """
        if self.weighting.divisor is not None or self.loss.shares() is not None:
            divisor = self.divisor()  # a plain count is 0 only if no row is active
            if isinstance(divisor, Tensor):
                active = both(active, (divisor != 0).expand(self.rows()))
            elif divisor == 0:
                active = self.logits.new_zeros(self.rows(), dtype=torch.bool)
        return None if active is None else ~active

    def weigh(self, losses: Tensor, silent: Tensor | None) -> Tensor:
        """Turn the rows' own losses into their terms of the loss."""
        losses, weights = zeroed(losses, silent), self.weighting.sample_weight
        if weights is not None:
            losses = losses * zeroed(weights, silent)
        return filled(losses, self.loss.invalid(), torch.nan)

    def reduce(self, terms: Tensor) -> Tensor:
        return divide(terms.sum(), self.divisor()) if self.weighting.reduce else terms

    def row_factors(self) -> Tensor:
        """Return what multiplies the gradient of each row's own loss, unless the row is silent."""
        weighting = self.weighting
        factors = inverse_of(self.divisor_tensor()) * weighting.grad_output
        return factors if weighting.sample_weight is None else factors * weighting.sample_weight

    def sample_weight_gradient(self, row_loss: Tensor, grad_output: Tensor) -> Tensor:
        """Return it in the shape of `row_loss`, which holds a kernel's unweighted losses."""
        weights, inverse = self.weighting.sample_weight, inverse_of(self.divisor_tensor())
        assert weights is not None
        is_undefined = (weights.view(row_loss.shape) == 0) & ~row_loss.isfinite()
        # A row that does not count has a loss of 0, which stays so for an infinite grad_output.
        dropped = (inverse == 0) | (row_loss == 0) | is_undefined
        return zeroed(row_loss * (inverse * grad_output), dropped)

    # The formula's route.

    def check_values(self) -> None:
        """Raise for a class that does not exist, where that costs no sync and breaks no trace."""
        ids = self.loss.class_ids()
        if ids is not None and storage.may_check_values("target", ids):
            self.loss.check_values()

    def silenced(self) -> tuple[Tensor, Tensor | None]:
        """Return real logits that are constants in the silent rows, and those rows."""
        logits = in_dtype(self.logits, real_dtype(self.logits.dtype))
        active, weights = self.active(), self.weighting.sample_weight
        if weights is not None and compat.may_be_differentiated(weights):
            # A row of weight 0 stays if it has a loss, for the weight's own derivatives.
            has_loss = self.loss.formula(logits.detach(), None).isfinite()
            active = both(self.counted(), has_loss | (weights != 0))
        silent = self.silent(active)
        if silent is not None:
            logits = torch.where(self.along_classes(silent), logits.detach(), logits)
        return logits, silent

    def evaluate(self, extras: Extras = NO_EXTRAS) -> Result:
        """Compute the loss with ordinary torch operations, which autograd differentiates."""
        self.check_values()
        logits, silent = self.silenced()
        loss = self.reduce(self.weigh(self.loss.formula(logits, silent), silent))
        found = self.statistics(logits, extras)
        return Result(loss, None, found.nll, found.prediction, found.entropy)

    def statistics(self, logits: Tensor, extras: Extras) -> Result:
        """Return those of the loss, with zeros for the rows that do not count."""
        if not (extras.stats or extras.entropy):
            return NO_RESULT
        found, counted = self.loss.statistics(logits, extras), self.counted()
        ignored = None if counted is None else ~counted
        nll, entropy = (x if x is None else zeroed(x, ignored) for x in (found.nll, found.entropy))
        return Result(nll=nll, prediction=found.prediction, entropy=entropy)
