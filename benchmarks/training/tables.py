"""Turns an experiment's results into Markdown tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from ..harness import pages
from ..harness.results import Results, Run
from . import losses, papers, summary
from .summary import Measure

Rows = list[list[str]]  # the first is the header
Pair = tuple[list[Run], list[Run]]
Build = Callable[[Results], dict[str, Rows]]

_FOR_ANY_POWER = ("Test scores", "The penalty", "The loss", "Complexity and bounds")
_DIVERGENCES = {"0": ", forward KL", "0.5": ", Jeffries-Matusita", "1": ", reverse KL"}
_SIDES = ("stock", "patched")
_ACCURACY, _F1 = itemgetter("test_accuracy"), itemgetter("test_macro_f1")


def _both(figures: Iterable[float], form: str = ".2f") -> str:
    return " / ".join(format(figure, form) for figure in figures)


def _means(sides: Sequence[list[Run]], measure: Measure, form: str = ".2f") -> str:
    return _both((summary.values(side, measure).mean() for side in sides), form)


def _difference(pair: Pair, measure: Measure, form: str = ".2f") -> str:
    return _with_interval(*summary.gain(pair, measure), form)


def _with_interval(mean: float, margin: float, form: str = ".2f") -> str:
    """In bold if the interval leaves out 0."""
    if math.isnan(margin):
        return f"{mean:+{form}}"
    text = f"{mean:+{form}} ± {margin:{form}}"
    return f"**{text}**" if abs(mean) > margin > 0 else text


def _pairs(
    runs: list[Run], *settings: str, sides: Callable[[list[Run]], Pair] = summary.by_loss
) -> dict[tuple[Any, ...], Pair]:
    pairs = {key: sides(group) for key, group in summary.grouped(runs, *settings).items()}
    return {key: pair for key, pair in pairs.items() if pair[0]}


def _comparison(title: str, pairs: dict[str, Pair], sides: str = "CE / RJM") -> Rows:
    rows = [[title, "Seeds", f"Accuracy, {sides}", "Difference", "Macro F1", "Difference"]]
    for name, pair in pairs.items():
        cells = [each(pair, score) for score in (_ACCURACY, _F1) for each in (_means, _difference)]
        rows.append([name, str(len(pair[0])), *cells])
    return rows


def _verdicts(title: str, pairs: dict[str, Pair], results: Results) -> Rows:
    """For data that may be the user's, where a small test set is the larger source of doubt."""
    if not summary.have_hits(results["runs"]):
        return _comparison(title, pairs)
    accuracy = ["Accuracy, CE / RJM", "Difference", "Of that, seeds", "Verdict"]
    rows = [[title, "Seeds", *accuracy, "Macro F1"]]
    for name, pair in pairs.items():
        mean, of_seeds = summary.gain(pair, _ACCURACY)
        of_samples = summary.sampling_margin(*pair, results["protocol"]["data"]["test"])
        margin = math.hypot(of_seeds, of_samples)
        if math.isnan(margin):
            doubt = ["", "needs more seeds"]
        else:
            better = "RJM is better" if mean > 0 else "CE is better"
            doubt = [f"± {of_seeds:.2f}", better if abs(mean) > margin else "no clear difference"]
        cells = [_means(pair, _ACCURACY), _with_interval(mean, margin), *doubt, _means(pair, _F1)]
        rows.append([name, str(len(pair[0])), *cells])
    return rows


def _gaps(pairs: dict[str, Pair]) -> Rows:
    ce, rjm = summary.loss_gap("ce"), summary.loss_gap("rjm")
    accuracy = summary.accuracy_gap("validation")
    scales = {"cross entropy": (ce, ".4f"), "RJM": (rjm, ".4f"), "accuracy": (accuracy, ".2f")}
    rows = [["Model", "Each in its own loss", *(f"Both in {scale}" for scale in scales)]]
    for name, pair in pairs.items():
        if "scores" in pair[0][0]:  # which the graph experiment's first files lack
            own = f"{_means(pair[:1], ce, '.3f')} / {_means(pair[1:], rjm, '.3f')}"
            common = [f"{_means(pair, *on)} ({_difference(pair, *on)})" for on in scales.values()]
            rows.append([name, own, *common])
    return rows


def _beside_paper(name: str, paper: papers.Reported, pair: Pair) -> list[str]:
    accuracy, f1 = (_means(pair, score) for score in (_ACCURACY, _F1))
    return [name, _both(paper.accuracy), accuracy, _both(paper.macro_f1), f1]


_BESIDE_PAPER = ["Model", "Paper's accuracy, CE / RJM", "Ours", "Paper's macro F1", "Ours"]


def _graph(results: Results) -> dict[str, Rows]:
    groups = _pairs(papers.fair_sample(results["runs"]), "model", "logits")
    pairs = {
        papers.spelled(model) + (f", {logits} logits" if logits else ""): pair
        for (model, logits), pair in groups.items()
    }
    ours = _pairs(papers.table_three_runs(results), "model", "logits")
    beside = [
        _beside_paper(papers.spelled(key[0]), paper, ours[key])
        for key, paper in papers.CITESEER.items()
        if key in ours
    ]
    return {
        "Seed 49 beside the paper": [_BESIDE_PAPER, *beside],
        "Test scores": _comparison("Model", pairs),
        "Gap between training and validation": _gaps(pairs),
    }


def _image(results: Results) -> dict[str, Rows]:
    backbone, seconds = papers.backbone(results), itemgetter("seconds")
    ours = {(backbone, *key): pair for key, pair in _pairs(results["runs"], "optimizer").items()}
    pairs = {papers.spelled(*key): pair for key, pair in ours.items()}
    reported = papers.INTEL if papers.is_intel(results) else {}
    times = [["Model", "Our seconds, CE / RJM", "Difference", "Paper's seconds"]]
    for key, pair in ours.items():
        theirs = _both(reported[key].seconds or (), ",") if key in reported else ""
        cells = [_means(pair, seconds, ".1f"), _difference(pair, seconds, ".1f")]
        times.append([papers.spelled(*key), *cells, theirs])
    beside = [
        _beside_paper(papers.spelled(*key), reported[key], ours[key])
        for key in ours
        if key in reported
    ]
    return {
        "Beside the paper": [_BESIDE_PAPER, *beside],
        "Test scores": _verdicts("Model", pairs, results),
        "Training time": times if reported else [row[:-1] for row in times],
        "Gap between training and validation": _gaps(pairs),
    }


def _scaled_complexity(run: Run) -> float | None:
    return run["complexity"] * run["classifier_norm"] if "complexity" in run else None


def _complexity(runs: list[Run]) -> Rows:
    titles = ["Accuracy, without / with", "Gap to training", "Complexity", "Times the classifier"]
    rows = [["Network", "Samples", "Loss", *titles, "Bound"]]
    pairs = _pairs(runs, "network", "samples", "loss", sides=summary.by_penalty)
    for (network, samples, loss), pair in pairs.items():
        sizes = [run["samples"] for run in summary.where(runs, network=network)]
        if samples in (min(sizes), max(sizes)):
            covered = any("bound" in run for run in pair[0])
            cells = [
                _means(pair, _ACCURACY, ".1f"),
                _means(pair, summary.accuracy_gap("test"), ".1f"),
                _means(pair, lambda run: run.get("complexity"), "#.3g"),
                _means(pair, _scaled_complexity, "#.3g"),
                _means(pair, lambda run: run.get("bound"), ",.0f") if covered else "none",
            ]
            rows.append([network, f"{samples:,}", papers.spelled(loss), *cells])
    return rows


def _mnist(results: Results) -> dict[str, Rows]:
    every = results["runs"]
    runs = summary.where(every, network="paper") or summary.where(
        every, network=every[0]["network"]
    )
    by_penalty = _pairs(runs, "loss", "samples", sides=summary.by_penalty)
    penalties = {
        papers.spelled(loss, samples, f"{pair[1][0]['penalty']:.2g}"): pair
        for (loss, samples), pair in sorted(by_penalty.items())
    }
    by_loss = {
        f"{samples}, {name}": pair
        for name, side in (("without", False), ("with", True))
        for (samples,), pair in _pairs(
            [run for run in runs if bool(run["penalty"]) == side], "samples"
        ).items()
    }
    return {
        "The penalty": _comparison("Loss, samples, strength", penalties, "without / with"),
        "The loss": _comparison("Samples, penalty", by_loss),
        "Complexity and bounds": _complexity(every),
    }


def _noise(results: Results) -> dict[str, Rows]:
    found, named = {}, any("q" in run for run in results["runs"])
    for stop, title in (("best", "Stopped at the best epoch"), ("last", "Trained to the end")):
        pairs = {}
        groups = summary.grouped(summary.where(results["runs"], stop=stop), "noise")
        for (noise,), runs in groups.items():
            for q, side in summary.by_power(runs).items():
                if (pair := summary.paired(summary.where(runs, loss="ce"), side))[0]:
                    pairs[papers.noise_level(noise) + f", q={q}" * named] = pair
        rows = _verdicts("Wrong labels", pairs, results)
        rates = [_both((side[0]["rate"] for side in pair), ".2g") for pair in pairs.values()]
        found[title] = [[*row, rate] for row, rate in zip(rows, ["Rates", *rates], strict=True)]
    return found


def _against(baseline: list[Run], sides: dict[str, list[Run]], title: str, **more: Measure) -> Rows:
    """Compare language models, each at its own rate."""
    measures = {"Perplexity": summary.perplexity, "Top-1 %": summary.tested("accuracy"), **more}
    rows = [[title, "Seeds", "Rate", *(each for name in measures for each in (name, "Difference"))]]
    for name, side in sides.items():
        pair = (side, side) if side == baseline else summary.paired(baseline, side)
        if pair[1]:
            rows.append([name, str(len(pair[1])), f"{side[0]['rate']:.3g}"])
            for measure in measures.values():
                form = ",.1f" if measure is summary.perplexity else ".2f"
                difference = "" if side == baseline else _difference(pair, measure, form)
                rows[-1] += [_means(pair[1:], measure, form), difference]
    return rows


def _sweep(results: Results) -> dict[str, Rows]:
    found = {}
    for (noise,), runs in summary.grouped(results["runs"], "noise").items():
        title, powers = f"{noise}% corrupted targets", summary.by_power(runs)
        found[title if noise else "Clean targets"] = _against(powers["0"], powers, "q")
    return found


def _distillation(results: Results) -> dict[str, Rows]:
    (teacher, *runs), agreement = results["runs"], summary.tested("agreement")
    powers = summary.by_power(runs)
    sides = {"Cross entropy, no teacher": summary.where(runs, loss="ce")}
    sides |= {f"`q={q}`{_DIVERGENCES.get(q, '')}": side for q, side in powers.items()}
    sides["`jsd_beta=0.5`"] = summary.where(runs, loss="jsd")
    rows = _against(powers.get("0", []), sides, "Loss", **{"Agreement %": agreement})
    scores = (
        f"{summary.perplexity(teacher):.1f}",
        "",
        f"{teacher['scores']['test']['accuracy']:.2f}",
    )
    return {"Students": [*rows, ["The teacher", "", "", *scores, "", "", ""]]}


def _sgd(results: Results) -> dict[str, Rows]:
    pairs = {f"{rate:g}": pair for (rate,), pair in _pairs(results["runs"], "rate").items()}
    return {"Test scores": [row[:3] for row in _comparison("Rate", pairs)]}


def _spread(values: Any) -> str:
    """The mean, and the range over the seeds."""
    form = ",.0f" if values.min() >= 100 else ".1f"
    extremes = f" ({values.min():{form}} to {values.max():{form}})"
    return f"{values.mean():{form}}" + extremes * (len(values) > 1)


def _fine_tuned_loss(run: Run) -> str:
    if run["loss"] != "rjm":  # release 0.1.0 stored the name itself
        return "cross entropy" if run["loss"] == "ce" else run["loss"] or "not trained"
    q, weight = f", q={losses.spelled(run)}", f", ce_weight={run.get('ce_weight')}"
    return "RJM" + q * ("q" in run) + weight * ("ce_weight" in run)


def _language_model(results: Results) -> dict[str, Rows]:
    """Only the files of release 0.1.0 have the parts cost and scratch."""
    found = {"Cost of a step": [["Model", "Step, s", "Peak memory of a step, MiB"]]}
    groups = summary.grouped(results["runs"], "part", "corrupted", *losses.SETTINGS, "ce_weight")
    for (part, corrupted, loss, *_), runs in groups.items():
        if part == "cost":
            found["Cost of a step"] += [
                [side, f"{runs[0][side]['seconds']:.2f}", _mebibytes(runs[0][side])]
                for side in _SIDES
            ]
            continue
        title = "From scratch" if part == "scratch" else "Fine-tuned"
        targets = f"{corrupted:.0%} corrupted" if corrupted else "clean" if loss else ""
        scores = (
            summary.values(runs, summary.perplexity),
            100 * summary.values(runs, itemgetter("top1")),
        )
        rows = found.setdefault(title, [["Targets", "Loss", "Perplexity", "Top-1 %"]])
        rows.append([targets, _fine_tuned_loss(runs[0]), *map(_spread, scores)])
    return dict(sorted(found.items()))


def _mebibytes(run: Run) -> str:
    return "not measured" if run["peak_bytes"] is None else f"{run['peak_bytes'] / 2**20:,.0f}"


def _sft(results: Results) -> dict[str, Rows]:
    rows = [["Training", "Stock, tokens/s", "Patched", "Speed-up", "Stock, MiB", "Patched"]]
    rows[0].append("Largest relative gap in the loss")
    memory = [["Training", "Stock, MiB", "Patched", "Speed-up"]]
    for (setup,), runs in summary.grouped(results["runs"], "setup").items():
        # The first step is left out: it also allocates the optimiser's state.
        tokens = [run["tokens_so_far"][-1] - run["tokens_so_far"][0] for run in runs]
        stock, patched = tokens / summary.values(runs, lambda run: sum(run["seconds"][1:]))
        expected, found = summary.values(runs, itemgetter("losses"))
        speeds = f"{stock:.0f}", f"{patched:.0f}", f"**{patched / stock:.2f}x**"
        gap = f"{abs(found / expected - 1).max():.0e}"
        rows.append([setup.replace("-", ", "), *speeds, *map(_mebibytes, runs), gap])
        if all(run.get("step_bytes") for run in runs):
            added = (f"{run['step_bytes'] / 2**20:,.0f}" for run in runs)
            memory.append([rows[-1][0], *added, speeds[2]])
    return {"Steps": rows, "Memory of a step": memory}


def _beside_exact(runs: list[Run]) -> dict[str, Pair]:
    """Pair each kind of gradient with the exact one in float32."""
    exact = summary.where(runs, samples=None, bfloat16=False)
    sides = summary.grouped(runs, "samples", "bfloat16").values()
    pairs = {summary.gradient(side[0]): summary.paired(exact, side) for side in sides}
    return {name: pair for name, pair in pairs.items() if pair[0]}


def _above_exact(pair: Pair, measure: Measure, form: str) -> str:
    """The exact run's own figure, or another's difference from it."""
    is_exact = pair[0] == pair[1]
    return _means(pair[:1], measure, form) if is_exact else _difference(pair, measure, form)


def _sampled_scratch(results: Results) -> dict[str, Rows]:
    groups, first = results["protocol"]["test_tokens"], ["Embeddings", "Gradient"]
    scores = [[*first, "Seeds", "Rate", "Perplexity", "Difference", "Seconds"]]
    by_frequency = [[*first, *groups]]
    for (tied,), runs in summary.grouped(results["runs"], "tied").items():
        for name, pair in _beside_exact(runs).items():
            side, label = pair[1], ["tied" if tied else "untied", name]
            difference = "" if side == pair[0] else _difference(pair, summary.perplexity, ".1f")
            seconds = _means([side], lambda run: run["curves"]["seconds"][-1], ".0f")
            figures = _means([side], summary.perplexity, ".1f"), difference, seconds
            scores.append([*label, str(len(side)), f"{side[0]['rate']:g}", *figures])
            means = (summary.values(side, summary.by_frequency(each)).mean() for each in groups)
            by_frequency.append([*label, *(f"{math.exp(nll):,.{int(nll < 5)}f}" for nll in means)])
    return {"From scratch": scores, "Perplexity by frequency": by_frequency}


def _sampled_finetune(results: Results) -> dict[str, Rows]:
    rows = [["Trained", "Gradient", "Seeds", "Rate", "Held-out problems", "The other text"]]
    measures = summary.tested("nll"), lambda run: run["scores"]["other"]["nll"]
    for (trains,), runs in summary.grouped(results["runs"], "trains").items():
        for name, pair in _beside_exact(runs).items():
            label = ["LoRA" if trains == "lora" else "all weights", name, str(len(pair[1]))]
            figures = (_above_exact(pair, measure, ".4f") for measure in measures)
            rows.append([*label, f"{pair[1][0]['rate']:g}", *figures])
    return {"Cross entropy": rows}


def _sampled_error(results: Results) -> dict[str, Rows]:
    rows = [["Model", "Text", *dict.fromkeys(map(summary.gradient, results["runs"]))]]
    for (model, text), runs in summary.grouped(results["runs"], "model", "text").items():
        errors = (_both(run["errors"], ".1%") for run in runs)
        rows.append([model.rpartition("/")[2], text, *errors])
    return {"Relative error": rows}


def _for_each_power(build: Build) -> Build:
    """Repeat a paper's comparison for each q. Its figures and its gap belong to plain RJM alone."""

    def build_all(results: Results) -> dict[str, Rows]:
        found: dict[str, Rows] = {}
        for q, side in summary.by_power(results["runs"]).items():
            runs = [run for run in results["runs"] if run["loss"] == "ce" or run in side]
            some = build({**results, "runs": runs})
            if "q" in side[0]:
                some = {f"{title}, q={q}": some[title] for title in _FOR_ANY_POWER if title in some}
            found |= some
        return found

    return build_all


def tables(results: Results) -> dict[str, str]:
    """Return the tables that have rows, by title."""
    build = {
        "graph": _for_each_power(_graph),
        "image": _for_each_power(_image),
        "mnist": _for_each_power(_mnist),
        "noise": _noise,
        "sgd": _for_each_power(_sgd),
        "sweep": _sweep,
        "distillation": _distillation,
        "language_model": _language_model,
        "sft": _sft,
        "sampled_error": _sampled_error,
        "sampled_scratch": _sampled_scratch,
        "sampled_finetune": _sampled_finetune,
    }
    found = build[results["experiment"]](results)
    return {title: pages.table(rows) for title, rows in found.items() if rows[1:]}


def describe(results: Results) -> str:
    experiment, dataset = results["experiment"], papers.data_name(results)
    about = experiment + (f" on {dataset}" if dataset else "")
    parts = [f"{about}; RJM ran on backend {results['backend']!r}"]
    parts += [f"{title}\n\n{table}" for title, table in tables(results).items()]
    if experiment == "graph" and papers.fair_sample(results["runs"]) != results["runs"]:
        parts.append(f"The means leave out seed {papers.SEED}, which the authors chose to report.")
    if experiment in ("image", "noise"):
        test = f"a test set of {results['protocol']['data']['test']:,}"
        parts.append(
            f"The verdicts allow for the seeds and for {test}."
            if summary.have_hits(results["runs"])
            else f"No verdict: these intervals cover the seeds alone, not the chance in {test}. "
            "Train again with --fresh for intervals that cover both."
        )
    return "\n\n".join(parts)
