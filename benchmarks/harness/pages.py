"""The one way to write a table, and to fill a page with the tables of stored results."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tabulate import tabulate

from .arguments import InputError
from .results import Results, describe_machine, read

# A place in a page: "<!-- results/graph.json: Test scores -->", and the paragraph under it.
_PLACE = re.compile(r"^<!-- (\S+\.json): (.+) -->\n(?:.+\n)*", re.MULTILINE)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. Cells are not padded, which keeps wide tables narrow."""
    return tabulate(rows, "firstrow", "github", stralign=None, disable_numparse=True)


def filled(page: Path, tables: Callable[[Results], dict[str, str]]) -> str:
    """Return the page with each place made anew. Every result has the title "Machine"."""

    def paragraph(place: re.Match[str]) -> str:
        file, title = place.groups()
        results = read(page.parent / file)
        found = {"Machine": describe_machine(results), **tables(results)}
        if title not in found:
            raise InputError(f"{file} has no table {title!r}, only {list(found)}")
        return f"<!-- {file}: {title} -->\n{found[title]}\n"

    return _PLACE.sub(paragraph, page.read_text("utf-8"))
