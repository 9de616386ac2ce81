"""Turns the four kinds of result file that release 0.1.0 wrote into today's one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

_RENAMED = {"CE": "eager", "compiled CE": "compiled", "chunked CE": "chunked"}
_RENAMED["three bare products"] = "bare products"


def _timings(entry: Json) -> Iterator[Json]:
    case = entry["case"]
    (rows, classes, *_), features = case["shape"], case["features"]
    scale, use = case.get("grad_output", case.get("upstream")), case.get("use", "")
    label = [
        features and "head",
        " x ".join(map(str, (rows, features, classes) if features else case["shape"])),
        case["dtype"] != "float32" and case["dtype"],
        scale != 1 and f"loss * {scale}",
        case["label_smoothing"] and f"smoothing {case['label_smoothing']}",
        case.get("probabilities") and "probability targets",
        case["inplace"] and "in place",
        case["alone"] and "alone",
        use,
    ]
    warm = case.get("allocator", "warm") == "warm"
    about = {"group": "head" if features else "warm" if warm else "logits"}
    about["case"] = ", ".join(filter(None, label))
    width = features * (4 if case["dtype"] == "float32" else 2)
    gradients = {"result_bytes": (rows + classes * ("frozen" not in use)) * width} if width else {}
    reasons = {name: f"failed: {why}" for name, why in entry["failures"].items()}
    reasons |= {n: f"a call would take {s:.0f} s" for n, s in entry.get("skipped", {}).items()}
    reasons |= dict.fromkeys(entry.get("absent", ()), "not installed")
    for name, figures in entry["results"].items():
        yield {**about, "contender": _RENAMED.get(name, name), **gradients, **figures}
    for name, reason in reasons.items():
        yield {**about, "contender": _RENAMED.get(name, name), "not_timed": reason}


def upgraded(old: Json) -> Json:
    # The graph experiment's first files lack these.
    new = {"experiment": "graph", "protocol": {}, "trials": [], **old}
    if "cases" in old:
        runs = [run for entry in new.pop("cases") for run in _timings(entry)]
        new |= {"experiment": "kernels", "protocol": new.pop("settings", {}), "runs": runs}
    elif "setups" in old:
        setups = new.pop("setups").items()
        runs = [{"setup": x, "side": y, **run} for x, sides in setups for y, run in sides.items()]
        protocol = {name: new.pop(name) for name in ("model", "batch")}
        new |= {"experiment": "sft", "protocol": protocol, "runs": runs}
    elif "parts" in old:
        runs = [{"part": x, **run} for x, part in old["parts"].items() for run in part.pop("runs")]
        protocol = {name: new.pop(name) for name in ("data", "tokenizer", "parts")}
        new |= {"experiment": "language_model", "protocol": protocol, "runs": runs}
    if "stamp" in old:
        new["machine"] = new.pop("stamp")
    return {"backend": new["machine"].get("device_type"), **new}
