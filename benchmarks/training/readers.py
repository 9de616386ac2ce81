"""Reads the user's texts, tables and models. A file gives all of its rows, or an error."""

from __future__ import annotations

import csv
import io
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd
import torch
import transformers

from ..harness.arguments import InputError
from .files import digest_tensors

_GSM8K = "https://github.com/openai/grade-school-math"


def find(data: Path | None, folder: str, name: str, source: str) -> Path:
    """Look for a file in ``--data``, and in the data set's own folder there."""
    for path in (data / folder / name, data / name) if data else ():
        if path.is_file():
            return path
    raise InputError(f"pass --data with a folder that holds {name}, such as from {source}")


def text(path: Path) -> str:
    """Return the text, without a byte order mark and with one kind of line end."""
    # Unicode alone: a guess among the older encodings could change letters in silence.
    decoded = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "utf_32"]).best()
    if decoded is None or "\0" in str(decoded):
        raise InputError(f"{path} is not Unicode text; save it as UTF-8")
    return io.StringIO(str(decoded), newline=None).read()


def table(path: Path, required: list[str], optional: list[str]) -> pd.DataFrame:
    """Return these columns of a CSV or JSON Lines file, as stripped strings."""
    content = io.StringIO(text(path).strip("\n "))
    if not content.getvalue():
        raise InputError(f"{path} is empty")
    try:
        if path.suffix == ".jsonl":
            cells = pd.read_json(content, lines=True, dtype=False)
        else:
            # With a header, pandas would take a row's extra cell for an index. Only its Python
            # engine refuses a stray quote, which would swallow the rows after it.
            cells = pd.read_csv(
                content, sep=None, header=None, engine="python", dtype=str, na_filter=False
            )
            cells = cells[1:].set_axis(cells.iloc[0], axis=1)
    except (csv.Error, TypeError, ValueError) as error:
        raise InputError(
            f"cannot read {path}: {error}. Look for an unclosed quote, a separator outside "
            "quotes, or a line that is no row"
        ) from error
    cells = cells.rename(columns=lambda name: str(name).strip().lower())
    names = [name for name in cells.columns if name in required + optional]
    if not set(required) <= set(names) or len(set(names)) < len(names):
        raise InputError(
            f"{path} needs the columns {' and '.join(required)}, once each, and has "
            f"{list(cells.columns)}"
        )
    cells = cells[names].fillna("").map(lambda cell: str(cell).strip()).reset_index(drop=True)
    cells = cells[cells.ne("").any(axis=1)]
    if cells.empty:
        raise InputError(f"{path} has no rows")
    for name in names:
        if (empty := cells[name].eq("")).any():
            raise InputError(f"row {empty.idxmax() + 1} of {path} has no {name}")
    return cells


def problems(data: Path | None, split: str) -> list[tuple[str, str]]:
    """Return the questions and answers of GSM8K, or of any JSON Lines of its form."""
    cells = table(find(data, "gsm8k", f"{split}.jsonl", _GSM8K), ["question", "answer"], [])
    return list(zip(cells["question"], cells["answer"], strict=True))


def pretrained(auto_class: Any, name: str) -> tuple[Any, Any, dict[str, str]]:
    """Return the tokenizer, the model, and what tells that model from others in a cache."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = auto_class.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise InputError(f"could not load the model {name}: {error}") from error
    return tokenizer, model, {"name": name, "weights": digest_tensors(*model.state_dict().values())}
