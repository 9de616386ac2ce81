"""Brings a data set's ``sample_weight`` column to the loss, or raises."""

import gc
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

COLUMN = "sample_weight"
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
    "a data set has a sample_weight column, which TRL removes when it packs. Set packing=False, "
    "and padding_free=True to save the padding; or remove the column"
)


def check_kept(columns: Any, batch: Mapping[str, Any]) -> None:
    if columns is not None and COLUMN in columns and batch.get(COLUMN) is None:
        raise ValueError(
            "the data set has a sample_weight column, but the collator dropped it. Use the "
            "trainer's own collator or one that pads it like the labels, or remove the column"
        )


class WeightedCollator:
    """Wraps a trainer's collator, which alone sees the examples of every kind of data set."""

    def __init__(self, collator: Callable[[Any], Any], args: Any, with_lengths: bool) -> None:
        self.collator, self.with_lengths = collator, with_lengths
        name = f"{type(collator).__module__}.{type(collator).__name__}"
        self.known = name in _KNOWN and not getattr(collator, "mlm", False)
        # TRL truncates the tokens and the labels, and no other column.
        self.limit = getattr(args, "max_length", None)
        self.keeps_end = getattr(args, "truncation_mode", None) == "keep_end"

    def __call__(self, examples: Any) -> Any:
        first = examples[0] if isinstance(examples, list) else examples
        columns = list(first) if isinstance(first, Mapping) else []  # a collator may pop some
        weighted = COLUMN in columns and first is not examples
        if weighted:
            examples = [self._truncated(example) for example in examples]
        batch = (self._weighted if weighted and self.known else self.collator)(examples)
        check_kept(columns, batch)
        if self.known and self.with_lengths and len(batch.get("labels", ())) == 1 < len(examples):
            batch[LENGTHS] = torch.tensor([len(example["input_ids"]) for example in examples])
        return batch

    def _truncated(self, example: Any) -> Any:
        weights, tokens = example[COLUMN], example.get("input_ids", ())
        if len(tokens) != self.limit or not torch.as_tensor(weights).dim():
            return example
        kept = weights[-len(tokens) :] if self.keeps_end else weights[: len(tokens)]
        return {**example, COLUMN: kept}

    def _weighted(self, examples: Any) -> Any:
        """Collate a second time with a mark for each label, which shows where its weight goes."""
        plain, marked, weights, start = [], [], [], _FIRST_MARK
        for example in examples:
            size = len(example.get("labels", example.get("input_ids")))
            given = example[COLUMN]
            own = torch.as_tensor(given, dtype=None if torch.is_tensor(given) else torch.float32)
            if own.shape not in ((), (size,)):
                raise ValueError(
                    f"an example's sample_weight must be one number, or one for each of its {size} "
                    f"labels, got {tuple(own.shape)}"
                )
            plain.append({name: value for name, value in example.items() if name != COLUMN})
            names = [x for x in ("input_ids", "labels") if x in example and len(example[x]) == size]
            marked.append(plain[-1] | {name: list(range(start, start + size)) for name in names})
            weights.append(own.expand(size))
            start += size
        batch, places = self.collator(plain), self.collator(marked)["labels"] - _FIRST_MARK
        batch[COLUMN] = torch.where(places >= 0, torch.cat(weights)[places.clamp(min=0)], 0)
        return batch


def check_unpacked(trainer: Any) -> None:
    """Raise if TRL may have packed weights away, before the trainer could be patched.

    A stream still holds its source. A table keeps no trace of it, so any in memory may be it.
    """
    args, evaluated = trainer.args, trainer.eval_dataset
    packed = [trainer.train_dataset] if args.packing else []
    if args.packing if args.eval_packing is None else args.eval_packing:
        packed += evaluated.values() if isinstance(evaluated, dict) else [evaluated]
    table = sys.modules["datasets"].Dataset
    for dataset in () if trainer._skip_prepare_dataset else packed:
        stage = getattr(dataset, "_ex_iterable", None)
        while stage is not None and not hasattr(stage, "column_names"):  # TRL's select_columns
            stage = getattr(stage, "ex_iterable", None)
        if stage is not None and COLUMN in next(iter(stage.ex_iterable))[1]:
            raise ValueError(PACKED)
        if isinstance(dataset, table):
            gc.collect()
            if any(
                issubclass(type(x), table) and COLUMN in x.column_names for x in gc.get_objects()
            ):
                raise ValueError(f"{PACKED}, and delete every Dataset that still has it")
