"""Counts a step's targets, and finds which labels a model has made its targets.

A step's denominator is needed before its first forward pass, but only that pass shows whether the
model shifts its labels. So both ways are counted, and the targets that arrive choose one. All of it
stays on the device.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.checks import describe
from .._base.layout import widest_dtype
from .._losses import counting

IGNORED = -100  # in Transformers
_ALL, _AFTER_FIRST, _SHIFT_LABELS = range(3)  # the entries of a count

ADVICE = (
    "do without patch and patch_trainer, and call rjm_fast.rjm_loss on its logits, in a trainer's "
    "compute_loss_func or in your own loop"
)
UNMATCHED = (
    "the model's targets are not the labels, as they are or shifted by one. If it drops its "
    f"padding, give that the label -100; otherwise {ADVICE}"
)


def masked(labels: Tensor, ignore_index: int) -> Tensor:
    """Give the labels that do not count the value ``IGNORED``."""
    labels = labels if labels.is_floating_point() else labels.long()
    return torch.where(counting.counted(labels, ignore_index), labels, IGNORED)


def next_tokens(labels: Tensor, fill: float) -> Tensor:
    # Shifting the labels, not the logits, copies nothing large.
    return F.pad(labels[..., 1:], (0, 1), value=fill)


def labels_of(batch: Mapping[str, Any]) -> Any:
    """Sequence parallelism shifts the labels before it cuts them, and gives only the result."""
    return batch.get("labels", batch.get("shift_labels"))


def _rows(values: Tensor) -> Tensor:
    """Give a batch one row for each sample. A classifier's has one entry."""
    return values.reshape(-1, values.shape[-1] if values.dim() > 1 else 1)


class Targets(NamedTuple):
    """One way to take targets from labels. The first two have one entry for each position."""

    target: Tensor
    sample_weight: Tensor | None
    denominator: Any


class Labels:
    """A batch's labels and their weights. Floating-point labels are a multi-label classifier's."""

    def __init__(self, batch: Mapping[str, Any], options: dict[str, Any], weights: Any) -> None:
        labels, given = labels_of(batch), batch.get("shift_labels")
        if not isinstance(labels, Tensor):
            raise ValueError(f"each batch needs a tensor 'labels', but it has {list(batch)}")
        self.are_shifted, self.attention_mask = "labels" not in batch, batch.get("attention_mask")
        self.labels = _rows(masked(labels, options["ignore_index"]))
        self.shift_labels = None if given is None else _rows(masked(given, options["ignore_index"]))
        self.class_weight = None if labels.is_floating_point() else options["weight"]
        self.weights = None
        if weights is not None:
            shapes = (labels.shape, labels.shape[:1])
            if not isinstance(weights, Tensor) or weights.shape not in shapes:
                raise ValueError(
                    f"sample_weight must have the shape of labels, {tuple(labels.shape)}, or one "
                    f"entry for each sample, got {describe(weights)}"
                )
            weights = weights if weights.is_floating_point() else weights.float()
            self.weights = _rows(weights).to(labels.device).expand_as(self.labels)

    def count(self) -> Tensor:
        """Return the denominator of the batch's mean, for each way to take targets from labels."""
        device, shifted = self.labels.device, self.labels[:, 1:]
        weight = None if self.class_weight is None else self.class_weight.to(device)
        ways = (self.labels, shifted, shifted if self.shift_labels is None else self.shift_labels)
        real = widest_dtype(device)
        return torch.stack([counting.shares(way, weight, IGNORED, real).sum() for way in ways])

    def _ways(self, width: int, counts: Tensor) -> list[Targets]:
        """Return the ways to fill rows of this width, those that predict the next token first."""
        prefix = width - self.labels.shape[1]  # PEFT's virtual tokens; -1 if the model slices

        def fitted(values: Tensor, fill: int, shift: bool) -> Tensor:
            values = F.pad(values, (max(prefix, 0), 0), value=fill)
            return (next_tokens(values, fill) if shift else values)[:, :width].flatten()

        def way(shift: bool, entry: int) -> Targets:
            weights = None if self.weights is None else fitted(self.weights, 0, shift)
            return Targets(fitted(self.labels, IGNORED, shift), weights, counts[entry])

        if self.are_shifted:
            return [way(False, _ALL)]
        ways = [way(True, _ALL if prefix > 0 else _AFTER_FIRST)]
        if prefix == 0 and self.shift_labels is not None:
            given = self.shift_labels
            if self.weights is not None:  # no label, and so no weight, follows the last position
                given = F.pad(given[:, :-1], (0, 1), value=IGNORED)
            ways.insert(0, way(True, _SHIFT_LABELS)._replace(target=given.flatten()))
        return [*ways, way(False, _ALL)] if prefix >= 0 else ways

    def _without_padding(self, size: int, counts: Tensor) -> tuple[Targets, Tensor]:
        """Return the way of a model that drops its padding, and whether that has no targets."""
        mask: Any = self.attention_mask
        fits = isinstance(mask, Tensor) and mask.shape == self.labels.shape
        if not fits or mask[:, 1:].count_nonzero() != size:
            raise RuntimeError(UNMATCHED)
        kept = mask[:, 1:].flatten().to(self.labels.device) != 0
        target, weights, count = self._ways(self.labels.shape[1] - 1, counts)[0]
        way = Targets(target[kept], None if weights is None else weights[kept], count)
        return way, (target[~kept] == IGNORED).all()

    def align(self, target: Tensor, counts: Any, shift: bool) -> tuple[Targets, Tensor]:
        """Return the way that gives the model's flat, masked targets, and whether there is one.

        ``counts`` is the step's denominator, for each way or for all; None takes the batch's own.
        With ``shift``, each position predicts the next label even if the model's own does not.
        """
        target, (rows, length) = target.to(self.labels.device), self.labels.shape
        counts = self.count() if counts is None else torch.as_tensor(counts, device=target.device)
        counts, size = counts.reshape(-1).expand(3), target.numel()
        if size % rows or size < rows * (length - 1):
            way, drops_nothing = self._without_padding(size, counts)
            return way, drops_nothing & (way.target == target).all()
        ways = self._ways(size // rows, counts)
        matches = torch.stack([(way.target == target).all() for way in ways])
        if shift:
            return ways[0], matches.any()
        index = matches.int().argmax(0, keepdim=True)  # the first

        def chosen(values: list[Any]) -> Any:
            return None if values[0] is None else torch.stack(values).index_select(0, index)[0]

        weights = chosen([way.sample_weight for way in ways])
        return Targets(target, weights, chosen([way.denominator for way in ways])), matches.any()
