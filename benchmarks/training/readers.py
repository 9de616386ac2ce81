"""Reads the user's texts, tables and models. A file gives all of its rows, or an error."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd
import torch
import transformers

from ..harness.arguments import InputError
from .files import digest_tensors

_GSM8K = "https://github.com/openai/grade-school-math"
_LONGEST_CELL = 2**31 - 1  # the most that the csv module allows on every system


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


def _json_lines(path: Path) -> pd.DataFrame:
    """Return the records by their lines' numbers, with each number in them as it is written."""
    records = {}
    for number, line in enumerate(text(path).split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line, parse_int=str, parse_float=str)
            except json.JSONDecodeError as error:
                raise InputError(f"line {number} of {path} is not JSON: {error.msg}") from error
            if not isinstance(record, dict):
                raise InputError(f"line {number} of {path} is not a JSON object")
            records[number] = record
    return pd.DataFrame(list(records.values()), pd.Index(records, name="line"), dtype=object)


def _separated_values(path: Path) -> pd.DataFrame:
    """Return the rows that are not blank, numbered from the one below the header."""
    content = text(path).strip("\n ")
    if not content:
        raise InputError(f"{path} is empty")
    csv.field_size_limit(_LONGEST_CELL)
    try:
        # With a header, pandas would take a row's extra cell for an index. Only its Python
        # engine refuses a stray quote, which would swallow the rows after it.
        cells = pd.read_csv(
            io.StringIO(content), sep=None, header=None, engine="python", dtype=str, na_filter=False
        ).fillna("")
    except (csv.Error, ValueError) as error:
        raise InputError(
            f"cannot read {path}: {error}. Look for an unclosed quote, a separator outside "
            "quotes, or a line that is no row"
        ) from error
    # Some programs quote the cells of a tab-separated file, and others leave a text's quotes bare.
    swallowed = cells.map(lambda cell: "\t" in cell and "\n" in cell).any(axis=1)
    if "\t" in content.partition("\n")[0] and swallowed.any():
        raise InputError(
            f"row {swallowed.idxmax()} of {path} opens a quote that a later line closes, so "
            "several rows would become one. Save the file as CSV"
        )
    rows = cells[1:].set_axis(cells.iloc[0], axis=1).rename_axis("row")
    return rows[rows.map(str.strip).ne("").any(axis=1)]


def table(path: Path, required: list[str], optional: list[str]) -> pd.DataFrame:
    """Return these columns of a CSV or JSON Lines file, as stripped strings."""
    cells = _json_lines(path) if path.suffix == ".jsonl" else _separated_values(path)
    if len(cells) == 0:
        raise InputError(f"{path} has no rows")
    cells = cells.rename(columns=lambda name: str(name).strip().lower()).fillna("")
    names = [name for name in cells.columns if name in required + optional]
    if not set(required) <= set(names) or len(set(names)) < len(names):
        raise InputError(
            f"{path} needs the columns {' and '.join(required)}, once each, and has "
            f"{list(cells.columns)}"
        )
    for name in names:
        for number, cell in cells[name].items():
            place = f"{cells.index.name} {number} of {path}"
            if not isinstance(cell, str):
                raise InputError(f"the {name} in {place} is not a text or a number")
            if not cell.strip():
                raise InputError(f"{place} has no {name}")
    return cells[names].map(str.strip)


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
