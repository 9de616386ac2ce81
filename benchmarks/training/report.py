"""Prints the tables of result files, and draws their plots beside them."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from . import plots, results, tables
from .files import InputError, write_whole

# A table's place in a page: "<!-- results/graph.json: Test scores -->", then the table if any.
_PLACE = re.compile(r"^<!-- (\S+\.json): (.+) -->\n(?:\|.*\n)*", re.MULTILINE)


def filled(page: Path) -> str:
    """Return the page with each marked table made anew from its result file."""

    def table(place: re.Match[str]) -> str:
        file, title = place.groups()
        found = tables.tables(results.read(page.parent / file))
        if title not in found:
            raise InputError(f"{file} has no table {title!r}, only {list(found)}")
        return f"<!-- {file}: {title} -->\n{found[title]}\n"

    return _PLACE.sub(table, page.read_text("utf-8"))


def _report(path: Path) -> None:
    found = results.read(path)
    try:
        text, figures = tables.describe(found), plots.figures(found)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole result of an experiment: {error!r}") from error
    print(text, end="\n\n")
    for name, figure in figures.items():
        picture = path.with_name(f"{path.stem}_{name}.png")
        figure.savefig(picture, dpi=100)
        print(f"drew {picture}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training.report", None, __doc__)
    parser.add_argument("files", nargs="+", type=Path, help="what an experiment's --json wrote")
    parser.add_argument("--page", type=Path, help="a Markdown page whose marked tables to refill")
    options = parser.parse_args(arguments)
    try:
        for path in options.files:
            _report(path)
        if options.page:
            write_whole(options.page, filled(options.page).encode())
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
