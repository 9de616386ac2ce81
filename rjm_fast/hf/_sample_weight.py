"""Brings the column of weights that was named to the loss, or raises."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F

UNNAMED = "sample_weight"  # a column that is never ignored, since it is surely meant as weights
LENGTHS = "rjm_fast_lengths"  # of the samples in a batch that has been flattened into one row

# The collators that only move labels about. A subclass may do more.
_KNOWN = {
    "trl.trainer.sft_trainer.DataCollatorForLanguageModeling",
    "transformers.data.data_collator.DataCollatorForLanguageModeling",
    "transformers.data.data_collator.DataCollatorForSeq2Seq",
    "transformers.data.data_collator.DataCollatorForTokenClassification",
    "transformers.data.data_collator.DataCollatorWithFlattening",
}
_FIRST_MARK = 2**40  # beyond any token

PACKED = (
    "TRL removes the column {!r} when it packs. Pack with trl.pack_dataset, which keeps a weight "
    "for each token, and set packing=False, padding_free=True, max_length=None and "
    "dataset_kwargs={{'skip_prepare_dataset': True}}"
)


def check_named(column: str | None, columns: Collection[str]) -> None:
    if column != UNNAMED and UNNAMED in columns:
        raise ValueError(
            "the data has a sample_weight column that was not named. Name it with "
            "patch_trainer(trainer, sample_weight='sample_weight'), or remove it"
        )


def check_reaches_loss(column: str | None, batch: Mapping[str, Any], required: bool) -> None:
    check_named(column, batch)
    if column is not None and required and batch.get(column) is None:
        raise ValueError(
            f"the weights' column {column!r} is not in the batch, which has {list(batch)}: the "
            "data set lacks it, or the collator dropped it. Use the trainer's own collator, or one "
            "that pads it like the labels"
        )


def check_datasets(trainer: Any, column: str | None) -> None:
    """Raise for what can be told before the first batch."""
    args, evaluated = trainer.args, trainer.eval_dataset
    evaluated = list(evaluated.values()) if isinstance(evaluated, dict) else [evaluated]
    for dataset in (trainer.train_dataset, *evaluated):
        check_named(column, getattr(dataset, "column_names", None) or ())
    if column is None:
        return
    if column in ("input_ids", "attention_mask", *trainer.label_names):
        raise ValueError(f"sample_weight must name a column of weights, got the input {column!r}")
    packs = getattr(args, "packing", False) or (getattr(args, "eval_packing", 0) and any(evaluated))
    if packs and not getattr(trainer, "_skip_prepare_dataset", False):
        raise ValueError(PACKED.format(column))
    # Only a transform or a collator of the user's can add a column.
    dataset, collator = trainer.train_dataset, trainer.data_collator
    columns = getattr(dataset, "column_names", None)
    transformed = getattr(dataset, "format", {}).get("type") == "custom"
    is_stock = getattr(collator, "__module__", "").startswith(("transformers.", "trl."))
    if columns is not None and column not in columns and is_stock and not transformed:
        raise ValueError(f"the training set has no column {column!r} of weights, only {columns}")


class WeightedCollator:
    """Wraps a trainer's collator, which alone sees the examples of every kind of data set."""

    def __init__(
        self,
        collator: Callable[[Any], Any],
        args: Any,
        column: Any,
        *,
        with_lengths: bool,
        shifts: bool,
    ) -> None:
        self.collator, self.column = collator, column
        self.with_lengths, self.shifts = with_lengths, shifts
        name = f"{type(collator).__module__}.{type(collator).__name__}"
        self.known = name in _KNOWN and not getattr(collator, "mlm", False)
        # TRL truncates the tokens and the labels, and no other column.
        self.limit = getattr(args, "max_length", None)
        self.keeps_end = getattr(args, "truncation_mode", None) == "keep_end"

    def __call__(self, examples: Any) -> Any:
        first = examples[0] if isinstance(examples, list) else examples
        columns = list(first) if isinstance(first, Mapping) else []  # a collator may pop some
        check_named(self.column, columns)
        weighted = self.column in columns and first is not examples
        if weighted:
            examples = [self._truncated(example) for example in examples]
        batch = (self._weighted if weighted and self.known else self.collator)(examples)
        check_reaches_loss(self.column, batch, required=self.column in columns)
        if self.shifts and self.column in batch:  # as the labels will be, before both are cut
            labels = batch["labels"]
            weights = batch[self.column].reshape(len(labels), -1).expand_as(labels)
            batch[self.column] = F.pad(weights[:, 1:], (0, 1))
        if self.known and self.with_lengths and len(batch.get("labels", ())) == 1 < len(examples):
            batch[LENGTHS] = torch.tensor([len(example["input_ids"]) for example in examples])
        return batch

    def _truncated(self, example: Any) -> Any:
        weights, tokens = example[self.column], example.get("input_ids", ())
        if len(tokens) != self.limit or not torch.as_tensor(weights).dim():
            return example
        kept = weights[-len(tokens) :] if self.keeps_end else weights[: len(tokens)]
        return {**example, self.column: kept}

    def _weighted(self, examples: Any) -> Any:
        """Collate a second time with a mark for each label, which shows where its weight goes."""
        plain, marked, weights, start = [], [], [], _FIRST_MARK
        for example in examples:
            size = len(example.get("labels", example.get("input_ids")))
            given = example[self.column]
            own = torch.as_tensor(given, dtype=None if torch.is_tensor(given) else torch.float32)
            if own.shape not in ((), (size,)):
                raise ValueError(
                    f"an example's {self.column} must be one number, or one for each of its {size} "
                    f"labels, got {tuple(own.shape)}"
                )
            plain.append({name: value for name, value in example.items() if name != self.column})
            names = [x for x in ("input_ids", "labels") if x in example and len(example[x]) == size]
            marked.append(plain[-1] | {name: list(range(start, start + size)) for name in names})
            weights.append(own.expand(size))
            start += size
        batch, places = self.collator(plain), self.collator(marked)["labels"] - _FIRST_MARK
        batch[self.column] = torch.where(places >= 0, torch.cat(weights)[places.clamp(min=0)], 0)
        return batch
