"""Trains the RJM paper's GCN on a Planetoid citation graph, with cross entropy and with RJM.

The protocol is that of the paper's Table 3 (Lashkari and Gheibi, arXiv 2403.08408): the public
split, raw features, Adam at 1e-3, and the weights with the lowest validation loss.
"""

from __future__ import annotations

import argparse
import copy
import json
import math
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from sklearn.metrics import f1_score
from torch import nn
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GCN
from tqdm import tqdm

import rjm_fast
from rjm_fast import _backends, _measure
from rjm_fast._cli import positive_integer, usable_device

DATASETS = ("CiteSeer", "Cora", "PubMed")
_RAW_PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")
# Of the numbers of features and classes; and the paper's epochs.
MODELS: dict[str, tuple[Callable[[int, int], nn.Module], int]] = {
    "gcn": (lambda features, classes: GCN(features, 8, 2, classes, dropout=0.2), 100),
}


def load_graph(name: str, data: Path | None) -> Any:
    """Read the graph from a folder, which is left untouched, or download it."""
    if data is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rjm_fast"
        try:
            return Planetoid(str(cache / "planetoid"), name)[0]
        except Exception as error:
            raise OSError(f"could not download {name} ({error}); pass --data") from error

    files = [f"ind.{name.lower()}.{part}" for part in _RAW_PARTS]
    places = [data / "planetoid" / name / "raw", data / name / "raw", data / "raw", data]
    raw = next((place for place in places if any((place / f).exists() for f in files)), places[0])
    if missing := [file for file in files if not (raw / file).is_file()]:
        raise OSError(f"{raw} lacks {', '.join(missing)}")
    with tempfile.TemporaryDirectory() as root:  # Planetoid writes beside its files
        copies = Path(root, name, "raw")
        copies.mkdir(parents=True)
        for file in files:
            shutil.copyfile(raw / file, copies / file)
        try:
            return Planetoid(root, name, force_reload=True)[0]
        except Exception as error:
            raise OSError(f"the files in {raw} are not a Planetoid graph: {error!r}") from error


def train(
    graph: Any, model_name: str, criterion: nn.Module, seed: int, epochs: int
) -> dict[str, Any]:
    torch.manual_seed(seed)
    model = MODELS[model_name][0](graph.num_features, int(graph.y.max()) + 1).to(graph.x.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    best_loss, best_epoch, best_state = math.inf, 0, model.state_dict()
    for epoch in range(1, epochs + 1):
        logits = model(graph.x, graph.edge_index)
        optimizer.zero_grad()
        criterion(logits[graph.train_mask], graph.y[graph.train_mask]).backward()
        optimizer.step()
        # As the authors' notebooks do: judged by the training pass, and saved after its step.
        loss = float(criterion(logits.detach()[graph.val_mask], graph.y[graph.val_mask]))
        if loss < best_loss:
            best_loss, best_epoch, best_state = loss, epoch, copy.deepcopy(model.state_dict())

    model.load_state_dict(best_state)
    with torch.no_grad():
        predicted = model.eval()(graph.x, graph.edge_index).argmax(1)[graph.test_mask].cpu()
    truth = graph.y[graph.test_mask].cpu()
    return {
        "test_accuracy": 100 * int((predicted == truth).sum()) / len(truth),
        "test_macro_f1": 100 * float(f1_score(truth, predicted, average="macro")),
        "best_epoch": best_epoch,
        "validation_loss": best_loss,
    }


def _seeds(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers, got {text!r}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.training.graph", description=__doc__
    )
    spellings = {name.lower(): name for name in DATASETS}
    parser.add_argument(
        "--dataset",
        type=lambda text: spellings.get(text.lower(), text),
        choices=DATASETS,
        default="CiteSeer",
    )
    parser.add_argument("--model", choices=MODELS, default="gcn")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("RJM_DATA_DIR") or None,
        help="a folder with planetoid/<dataset>/raw; default: $RJM_DATA_DIR, or download",
    )
    parser.add_argument("--seeds", type=_seeds, nargs="+", default=[[49]], help="default: 49")
    parser.add_argument("--epochs", type=positive_integer, help="default: the paper's")
    parser.add_argument("--device", type=usable_device, default="cpu")
    parser.add_argument("--json", type=Path, help="where to write the results")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        graph = load_graph(arguments.dataset, arguments.data).to(arguments.device)
        if arguments.json:
            arguments.json.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))

    epochs = arguments.epochs or MODELS[arguments.model][1]
    runs: list[dict[str, Any]] = []
    report = {
        "format": 1,
        "dataset": arguments.dataset,
        "epochs": epochs,
        "backend": _backends.pick("auto", arguments.device).name,
        "machine": _measure.stamp(arguments.device),
        "runs": runs,
    }
    criteria = {"ce": nn.CrossEntropyLoss(), "rjm": rjm_fast.RJMLoss()}
    jobs = [(seed, loss) for seeds in arguments.seeds for seed in seeds for loss in criteria]
    for seed, loss in tqdm(jobs, unit="run"):
        scores = train(graph, arguments.model, criteria[loss], seed, epochs)
        runs.append({"model": arguments.model, "loss": loss, "seed": seed, **scores})
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")

    print(f"{arguments.model} on {arguments.dataset}; RJM ran on backend {report['backend']!r}")
    for loss in criteria:
        accuracy, f1 = (
            statistics.mean(run[score] for run in runs if run["loss"] == loss)
            for score in ("test_accuracy", "test_macro_f1")
        )
        print(f"{loss:>4}: test accuracy {accuracy:.1f}%, macro F1 {f1:.1f}%")


if __name__ == "__main__":
    main()
