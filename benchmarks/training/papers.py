"""What Lashkari and Gheibi report (arXiv 2403.08408), and which results can stand beside it."""

from __future__ import annotations

from typing import NamedTuple

from ..harness.results import Results, Run


class Reported(NamedTuple):  # each for cross entropy, then for RJM
    accuracy: tuple[float, float]
    macro_f1: tuple[float, float]
    seconds: tuple[int, int] | None = None


SEED = 49
GRAPH_EPOCHS = {"gcn": 100, "sage": 200, "gat": 200}
INTEL_EPOCHS = 20
# Table 3, by model and number of logits.
CITESEER = {
    ("gcn", 6): Reported((60.70, 61.30), (57.73, 58.21)),
    ("sage", 16): Reported((58.80, 59.20), (55.99, 56.33)),
    ("gat", 64): Reported((62.10, 62.40), (59.72, 59.91)),
}
# Table 2, by backbone and optimizer.
INTEL = {
    ("resnet50", "adam"): Reported((93.03, 93.33), (93.16, 93.44), (1159, 1155)),
    ("resnet50", "adamw"): Reported((92.40, 93.27), (92.50, 93.38), (1231, 1225)),
    ("vgg16", "sgd"): Reported((79.55, 79.65), (79.59, 79.79), (1535, 1536)),
}
_INTEL_DATA = {
    "classes": ["buildings", "forest", "glacier", "mountain", "sea", "street"],
    "train": 10000,
    "test": 3000,
}
_NAMES = {
    "gcn": "GCN",
    "sage": "GraphSAGE",
    "gat": "GAT",
    "resnet50": "ResNet50",
    "vgg16": "VGG16",
    "adam": "Adam",
    "adamw": "AdamW",
    "sgd": "SGD",
    "ce": "CE",
    "rjm": "RJM",
}


def is_intel(results: Results) -> bool:
    protocol = results["protocol"]
    return protocol["epochs"] == INTEL_EPOCHS and _INTEL_DATA.items() <= protocol["data"].items()


def data_name(results: Results) -> str | None:
    """``--dataset intel`` also stands for the user's own images, so the classes decide."""
    protocol = results["protocol"]
    if "backbone" not in protocol:
        return results.get("dataset") or protocol.get("dataset")
    if protocol["data"]["classes"] == _INTEL_DATA["classes"]:
        return "the Intel scenes"
    return results.get("dataset", "your images")


def table_three_runs(results: Results) -> list[Run]:
    return [
        run
        for run in results["runs"]
        if run["seed"] == SEED
        and results["dataset"] == "CiteSeer"
        and run.get("epochs", results["epochs"]) == GRAPH_EPOCHS[run["model"]]
    ]


def backbone(results: Results) -> str:
    """The architecture, without timm's tag for the weights."""
    return results["protocol"]["backbone"]["name"].partition(".")[0]


def spelled(*settings: object) -> str:
    return ", ".join(_NAMES.get(str(setting), str(setting)) for setting in settings)


def noise_level(noise: int | str) -> str:
    return f"{noise}%" if isinstance(noise, int) else noise


def fair_sample(runs: list[Run]) -> list[Run]:
    """Leave out the seed that the authors chose to report, if there are others."""
    return [run for run in runs if run["seed"] != SEED] or runs
