"""Turns the timings into Markdown tables: one for each group of cases, and some across them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..harness import pages
from ..harness.results import Results, Run, describe_machine
from ..harness.turns import is_disturbed, spread
from . import cases as c

SWEEP, NAMED = "sweep", 5  # its group, and how many of its worst cases are shown
_WITHHELD = "disturbed"  # marks a run whose time is not published, and stands in its cells
_PEERS_IN_FULL = {
    c.EAGER: "eager cross entropy",
    c.COMPILED: "compiled cross entropy",
    c.CHUNKED: "torch's chunked head",
    c.FORMULA: "RJM in plain torch",
    c.COMPILED_FORMULA: "RJM in compiled torch",
    c.TRAINER: "Transformers' `Trainer`",
}
_MIB = 2**20


class Row(NamedTuple):
    """One of our contenders on one case."""

    run: Run
    label: str
    option: str  # its own
    others: dict[str, Run]  # the peers that did the same job, and the floors
    first: Run  # of ours on this case and backend

    @property
    def peers(self) -> list[str]:
        return [name for name in self.others if name not in c.FLOORS]

    def speed_over(self, name: str) -> float:
        return self.others[name]["seconds"] / self.run["seconds"] if name in self.others else 0.0

    @property
    def speed_up(self) -> float:
        """Over the fastest peer, or 0 if none was timed."""
        return min(map(self.speed_over, self.peers), default=0.0)

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.speed_over)

    @property
    def deciding(self) -> list[Run]:
        """The runs that `speed_up` rests on: ours, and each peer's that may be the fastest."""
        best = self.others[self.fastest_peer]["seconds"]
        peers = [self.others[name] for name in self.peers]
        return [self.run, *(x for x in peers if min(x.get("samples") or [x["seconds"]]) <= best)]


def rows_of(runs: Iterable[Run]) -> list[Row]:
    by_case: dict[tuple[str, str], list[tuple[str, str, Run]]] = {}
    for run in runs:
        if "not_timed" not in run:
            name, _, option = run["contender"].partition(", ")
            by_case.setdefault((run["group"], run["case"]), []).append((name, option, run))
    rows = []
    for (_, case), entries in by_case.items():
        ours = {name for name, _, _ in entries if name.startswith(c.OURS)}
        for name, option, run in (entry for entry in entries if entry[0] in ours):
            others = {
                peer: theirs
                for wanted in ("", option)  # a peer with the same option replaces the plain one
                for peer, its_option, theirs in entries
                if peer not in ours and its_option == wanted
                if theirs.get("logits") == run.get("logits")
            }
            backend = name.removeprefix(f"{c.OURS} ") if len(ours) > 1 else ""
            first = next(its_run for its_name, _, its_run in entries if its_name == name)
            label = ", ".join(filter(None, (case, option, backend)))
            rows.append(Row(run, label, option, others, first))
    return rows


Column = Callable[[Row], str]


def _table(rows: list[Row], columns: dict[str, Column]) -> str:
    """Columns that would be empty are left out."""
    cells = {title: [*map(column, rows)] for title, column in columns.items()}
    kept = [[title, *column] for title, column in cells.items() if any(column)]
    lines = list(zip(["Case", *(row.label for row in rows)], *kept, strict=True))
    return pages.table(lines) if rows else "This run did not measure these."


def _number(form: str, value: float | None) -> str:
    return form.format(value) if value else ""


def _unless_withheld(text: str, *runs: Run) -> str:
    return _WITHHELD if any(run.get(_WITHHELD) for run in runs) else text


def _milliseconds(run: Run) -> str:
    seconds = run["seconds"]
    digits = 0 if seconds >= 0.1 else 1 if seconds >= 1e-3 else 3
    return _unless_withheld(f"{seconds * 1e3:.{digits}f}", run)


def _mebibytes(run: Run, field: str = "peak_bytes") -> str:
    return "" if run.get(field) is None else f"{run[field] / _MIB:,.0f}"


def _beyond_gradients(run: Run) -> str:
    known = run.get("peak_bytes") and run.get("result_bytes")
    return f"{max(run['peak_bytes'] - run['result_bytes'], 0) / _MIB:,.0f}" if known else ""


def _ratio(form: str, top: Run | None, bottom: Run | None) -> str:
    """Of two runs' times."""
    if top is None or bottom is None or top is bottom:
        return ""
    return _unless_withheld(form.format(top["seconds"] / bottom["seconds"]), top, bottom)


def _time_over(name: str) -> Column:
    return lambda row: _ratio("{:.2f}", row.run, row.others.get(name))


def _speed_over(name: str, memory: bool = False) -> Column:
    def cell(row: Row) -> str:
        size = _mebibytes(row.others.get(name, {})) if memory else ""
        return _ratio("{:.2f}x", row.others.get(name), row.run) + (size and f", {size} MiB")

    return cell


def _over_fastest(form: str) -> Column:
    return lambda row: _unless_withheld(form.format(row.speed_up), *row.deciding)


def _over_exact(row: Row) -> str:
    return _ratio("**{:.2f}x**", row.first, row.run) if row.option == c.SAMPLED else ""


def _group(name: str, rows: list[Row]) -> str:
    peers = dict.fromkeys(peer for row in rows for peer in row.peers)
    if name == "summed":
        held = {"MiB held": lambda row: _mebibytes(row.run, "held_bytes")}
        held["By eager torch"] = lambda row: _mebibytes(row.others.get(c.EAGER, {}), "held_bytes")
        return _table(rows, held)
    memory = name not in ("small", "warm", "reuse", SWEEP)
    columns: dict[str, Column] = {"ms": lambda row: _milliseconds(row.run)}
    columns["Spread"] = lambda row: _number("{:.0%}", spread(row.run))
    columns["Over exact"] = _over_exact
    if name in ("scaling", "several-classes"):
        columns["Time over the first row's"] = lambda row: _ratio("{:.2f}", row.run, row.first)
    columns |= {"Copies": _time_over(c.COPY), "Bare products": _time_over(c.PRODUCTS)}
    columns["Forward products"] = _time_over(c.FORWARD_PRODUCTS)
    if memory:
        columns["MiB"] = lambda row: _mebibytes(row.run)
    if name.endswith(("head", "scaling")):
        columns["Beyond the gradients"] = lambda row: _beyond_gradients(row.run)
    return _table(rows, columns | {f"Over {peer}": _speed_over(peer, memory) for peer in peers})


def _sweep(rows: list[Row]) -> str:
    speeds = [row.speed_up for row in rows if row.speed_up] or [0.0]
    slower, median = sum(speed < 1 for speed in speeds), statistics.median(speeds)
    return f"Of {len(rows)} cases, {slower} were slower than torch. The median was {median:.1f}x."


def _headline(groups: dict[str, list[Row]]) -> str:
    rows = [
        row._replace(label=title)
        for title, (group, place, option) in c.HEADLINE.items()
        for row in groups[group]
        if (row.run["case"], row.option) == (c.CPU[group][place].label, option) and row.peers
    ]
    columns: dict[str, Column] = {
        "Our speed": _over_fastest("**{:.2f}x**"),
        "Over the fastest peer": lambda row: _PEERS_IN_FULL.get(x := row.fastest_peer, x),
        "Our MiB": lambda row: _mebibytes(row.run),
        "Its MiB": lambda row: _mebibytes(row.others[row.fastest_peer]),
    }
    return _table(rows, columns)


def _losses(rows: list[Row]) -> str:
    lost = [
        row for row in rows if 0 < row.speed_up < 1 and row.run["group"] not in (SWEEP, "summed")
    ]
    columns: dict[str, Column] = {
        "Group": lambda row: row.run["group"],
        "Fastest peer": lambda row: row.fastest_peer,
        "Our speed over it": _over_fastest("{:.2f}x"),
    }
    return _table(lost, columns) if lost else "No peer was faster in any of the fixed cases."


def not_timed(runs: list[Run]) -> str:
    reasons: dict[tuple[str, str], list[str]] = {}
    for run in (run for run in runs if "not_timed" in run):
        name = run["contender"].partition(", ")[0]
        reasons.setdefault((name, run["not_timed"]), []).append(run["case"])
    lines = [[*key, x[0] + " and others" * (len(set(x)) > 1)] for key, x in reasons.items()]
    return pages.table([["Not timed", "Reason", "Case"], *lines]) if lines else "All were timed."


def _disturbed(runs: list[Run]) -> str:
    fixed = [run for run in runs if run["group"] not in (SWEEP, "summed") and is_disturbed(run)]
    lines = [[run["case"], run["contender"], f"{spread(run):.0%}"] for run in fixed]
    return (
        pages.table([["Case", "Contender", "Spread"], *lines]) if lines else "No run was disturbed."
    )


def grouped(results: Results) -> dict[str, list[Row]]:
    rows = rows_of(results["runs"])
    names = dict.fromkeys([*c.CPU, SWEEP, *(row.run["group"] for row in rows)])
    return {name: [row for row in rows if row.run["group"] == name] for name in names}


def _tables(results: Results) -> dict[str, str]:
    groups, runs = grouped(results), results["runs"]
    named = [row for row in groups[SWEEP] if row.run.get("confirmed")]
    worst = sorted(named, key=lambda row: row.speed_up)[:NAMED]
    return {
        **{name: _group(name, rows) for name, rows in (groups | {SWEEP: worst}).items()},
        "Sweep in all": _sweep(groups[SWEEP]),
        "Headline": _headline(groups),
        "Losses": _losses(rows_of(runs)),
        "Not timed": not_timed(runs),
        "Disturbed": _disturbed(runs),
    }


def tables(results: Results) -> dict[str, str]:
    """Return them for a page, which gets no figure that rests on a disturbed run."""
    return _tables({"runs": [run | {_WITHHELD: is_disturbed(run)} for run in results["runs"]]})


def describe(results: Results) -> str:
    found, titles = _tables(results), [*dict.fromkeys(run["group"] for run in results["runs"])]
    titles += ["Sweep in all"] * (SWEEP in titles) + ["Not timed", "Disturbed"]
    parts = [f"{title}\n\n{found.get(title, 'None was timed.')}" for title in titles]
    return "\n\n".join([describe_machine(results), *parts])
