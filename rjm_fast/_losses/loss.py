"""What a loss is."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from .._base import compat
from .._base.checks import Tensors
from .._base.layout import Layout, Part, Shape

Options = Mapping[str, Any]  # checked values, by their arguments' names


class Extras(NamedTuple):
    """Which optional values to give for each row. They are 0 where it does not count."""

    stats: bool = False  # the nll, and the prediction, which the other rows get too
    entropy: bool = False
    row_loss: bool = False  # the loss before sample_weight, which is that weight's gradient


class Result(NamedTuple):
    """What a forward pass gives. All are real and have one value a row, unless said otherwise."""

    loss: Tensor | None = None  # 0-d if it is reduced
    state: Tensor | None = None  # what backward reads: see `Loss.state_size`
    nll: Tensor | None = None
    prediction: Tensor | None = None  # int64, from class 0 of all shards
    entropy: Tensor | None = None
    row_loss: Tensor | None = None


NO_EXTRAS, NO_RESULT = Extras(), Result()


@dataclasses.dataclass
class Loss(abc.ABC):
    """A loss on logits. Its fields are its kernels' arguments: its other tensors and its options.

    A subclass needs `of`, `take` and `formula`. It then has autograd, tracing, a head and the
    fallback. It does not weigh or reduce its rows: a `Weighting` does that for every loss.
    """

    name: ClassVar[str]  # of its registered operators
    kernel: ClassVar[str] = "formula"  # its entry in each backend's table
    # Its tensors after the logits, as an operator's schema lists them. A `mask` or a
    # `sample_weight` among them goes to the `Weighting`.
    tensors: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()  # names from the table of options
    class_dim: ClassVar[int | None] = -1  # in users' logits: 1 or -1, or None for no classes
    # Those of its tensors that are another model's logits. A head makes each from three arguments.
    other_logits: ClassVar[Mapping[str, tuple[str, str, str]]] = {}
    needs_float32_logits: ClassVar[bool] = False  # whether a head must not round them to 16 bits
    kernel_counts_rows: ClassVar[bool] = False  # whether its kernels find a mean's denominator
    entropy_has_gradient: ClassVar[bool] = False  # or else only the loss has one

    @classmethod
    @abc.abstractmethod
    def of(cls, layout: Layout, tensors: Tensors, options: Options) -> Self:
        """Check the user's tensors against the logits' layout, and put them in the kernels' form.

        It must be traceable, and it runs again in backward.
        """

    @abc.abstractmethod
    def take(self, part: Part) -> Self:
        """Return the loss of some of the rows."""

    @abc.abstractmethod
    def formula(self, logits: Tensor, silent: Tensor | None) -> Tensor:
        """Return each row's loss, in torch operations that autograd differentiates to any order.

        The `silent` rows must give no tensor a gradient. Their logits are constants already.
        """

    def statistics(self, logits: Tensor, extras: Extras) -> Result:
        """Return the nll, prediction and entropy, as far as the extras ask for them."""
        raise NotImplementedError(f"the {self.name} loss has no statistics")

    def formula_and_gradient(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """For the fallback: return each row's loss, and the gradient of their sum."""
        with compat.own_graph():
            leaf = logits.detach().to(torch.promote_types(logits.dtype, torch.float32), copy=True)
            losses = self.formula(leaf.requires_grad_(), None)
            return losses.detach(), torch.autograd.grad(losses.sum(), leaf)[0]

    @classmethod
    def example(cls, logits: Tensor) -> Self:
        """Return a loss for (N, C) logits, on which to try a GPU's kernel before trusting it."""
        raise NotImplementedError(f"the {cls.name} loss has no kernel to try")

    def values_of_a_row(self) -> Shape:
        """Return the shape of one row's loss, and of its prediction."""
        return ()

    # Which rows count.

    def counted(self) -> Tensor | None:
        """Return which rows count, or None if all do."""
        return None

    def shares(self) -> Tensor | None:
        """Return what each row adds to a mean's denominator, or None if each counted row adds 1."""
        return None

    def class_ids(self) -> Tensor | None:
        """Return the classes that the rows name, on which ranks with shards must agree."""
        return None

    def invalid(self) -> Tensor | None:
        """Return the rows that name no class that exists. They are NaN, whatever their weight."""
        return None

    def check_values(self) -> None:  # noqa: B027
        """Raise if a row is `invalid`. It reads the tensors, so it is called only on a CPU."""

    # What its kernels keep from forward to backward.

    def state_size(self, rows: int) -> int:
        """Return how many reals the state has. With none, backward works from the logits alone."""
        return 0

    def needs_prediction(self) -> bool:
        """Whether the state is of no use without each row's prediction."""
        return False

    def without_entropy_gradient(self) -> Self:
        """Return the loss for a backward pass in which the entropy went unused."""
        return self
