"""Prints the tables of result files, draws their plots beside them, and fills pages."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .harness import pages
from .harness.arguments import InputError, refusing_bad_input
from .harness.results import Results, read, write_whole


def _module(results: Results, name: str) -> Any:
    """Imported on demand, since the training experiments need many more libraries."""
    package = "kernels" if results["experiment"] == "kernels" else "training"
    return importlib.import_module(f".{package}.{name}", __package__)


def tables(results: Results) -> dict[str, str]:
    return _module(results, "tables").tables(results)


def show(results: Results, path: Path | None) -> None:
    """Print the tables and, if the results have a file, draw their plots beside it."""
    try:
        print(_module(results, "tables").describe(results), end="\n\n")
        if path is None:
            return
        figures = _module(results, "plots").figures(results)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole result of an experiment: {error!r}") from error
    for name, figure in figures.items():
        picture = path.with_name(f"{path.stem}_{name}.png" if name else f"{path.stem}.png")
        figure.savefig(picture, dpi=100)
        print(f"drew {picture}")


def fill(page: Path) -> None:
    write_whole(page, pages.filled(page, tables).encode())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", None, __doc__)
    parser.add_argument("files", nargs="*", type=Path, help="what a command's --json wrote")
    parser.add_argument("--pages", nargs="+", type=Path, default=[], help="Markdown to refill")
    options = parser.parse_args(arguments)
    if not (options.files or options.pages):
        parser.error("name a result file, or --pages")
    with refusing_bad_input(parser):
        for path in options.files:
            show(read(path), path)
        for page in options.pages:
            fill(page)


if __name__ == "__main__":
    main()
