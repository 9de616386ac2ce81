"""Trains the RJM paper's graph networks on a Planetoid graph, with cross entropy and with RJM.

The protocol is that of the paper's Table 3 (Lashkari and Gheibi, arXiv 2403.08408): the public
split, raw features, Adam at 1e-3, and the weights with the lowest validation loss.
"""

from __future__ import annotations

import argparse
import functools
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GAT, GCN, GraphSAGE

from ..harness.cache import Recorder
from . import command, loop, papers
from .files import digest_tensors

DATASETS = ("CiteSeer", "Cora", "PubMed")
_RAW_PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")
# Of the numbers of features and logits.
MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "gcn": lambda features, logits: GCN(features, 8, 2, logits, dropout=0.2),
    "sage": lambda features, logits: GraphSAGE(features, 16, 1, logits),
    "gat": lambda features, logits: GAT(features, 64, 2, logits),
}
_PAPER_LOGITS = {"sage": 16, "gat": 64}  # the authors leave these models their hidden width


def load_graph(name: str, data: Path | None, cache: Path) -> Any:
    """Read the graph from a folder, which is left untouched, or download it."""
    if data is None:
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


class _NodeClassifier(nn.Module):
    """Gives the logits of some nodes, by a stock model's pass over the whole graph."""

    def __init__(self, network: nn.Module, graph: Any) -> None:
        super().__init__()
        self.network: Any = network
        # Bags of words are 99% zeros.
        self.words = graph.x.to_sparse() if graph.x.is_cpu else graph.x
        self.edges = graph.edge_index
        self.training_logits = torch.empty(0)

    def forward(self, nodes: Tensor) -> Tensor:
        if isinstance(self.network, GraphSAGE):
            # The stock layer's result, but with the neighbours averaged after they are narrowed.
            [layer] = self.network.convs
            narrow = self.words @ layer.lin_l.weight.T
            logits = layer.propagate(self.edges, x=(narrow, narrow), size=None)
            logits = logits + layer.lin_l.bias + layer.lin_r(self.words)
        else:
            logits = self.network(self.words, self.edges)
        if self.training:
            self.training_logits = logits.detach()
        return logits[nodes]


def train(graph: Any, job: command.Job) -> dict[str, Any]:
    model_name, seed, criterion = job["model"], job["seed"], loop.criterion_of(job)
    torch.manual_seed(seed)
    network = MODELS[model_name](graph.num_features, job["logits"])
    model = _NodeClassifier(network.to(graph.x.device), graph)
    masks = {"train": graph.train_mask, "validation": graph.val_mask, "test": graph.test_mask}
    splits = {
        name: loop.Split(graph.y[mask], mask.nonzero()[:, 0].__getitem__)
        for name, mask in masks.items()
    }

    def judge(_: loop.Scores) -> float:
        # As the authors' notebooks do: judged by the training pass, and saved after its step.
        return float(criterion(model.training_logits[graph.val_mask], graph.y[graph.val_mask]))

    clip = 1.0 if model_name == "gat" else None
    recipe = loop.Recipe([1e-3] * job["epochs"], graph.num_nodes, clip=clip, track_every=5)
    task = loop.Task(splits, scoring_batch=graph.num_nodes)
    outcome = loop.fit(model, task, recipe, criterion, seed, judge)
    outcome["validation_loss"] = outcome.pop("verdict")
    return outcome


def _experiment(options: argparse.Namespace) -> Recorder:
    graph = load_graph(options.dataset, options.data, options.cache)
    protocol = {"data": digest_tensors(graph.x, graph.edge_index, graph.y)}
    graph, classes = graph.to(options.device), int(graph.y.max()) + 1
    given = options.epochs or (10 if options.quick else None)
    epochs = {model: given or papers.GRAPH_EPOCHS[model] for model in options.model}
    fields = {"dataset": options.dataset, "epochs": max(epochs.values()), "classes": classes}
    recorder = command.record("graph", protocol, options, ["torch_geometric"], **fields)
    widths = {"paper": _PAPER_LOGITS, "classes": {}}
    models = [
        {"model": model, "logits": widths[width].get(model, classes), "epochs": epochs[model]}
        for model in options.model
        for width in options.logits
    ]
    for job in command.jobs(options, models):
        recorder.add(recorder.obtain(job, functools.partial(train, graph, job)))
    return recorder


def main(argv: Sequence[str] | None = None) -> None:
    data = "a folder with planetoid/<dataset>/raw; without one, the graph is downloaded"
    parser = command.parser("graph", __doc__, data, seeds="49")
    add, names = parser.add_argument, {name.lower(): name for name in DATASETS}
    add("--dataset", type=lambda x: names.get(x.lower(), x), choices=DATASETS, default="CiteSeer")
    add("--model", nargs="+", choices=MODELS, default=["gcn"], help="default: gcn")
    widths = "the paper's 16 for sage and 64 for gat (the default), or one for each class"
    add("--logits", nargs="+", choices=("paper", "classes"), default=["paper"], help=widths)
    command.run(parser, _experiment, argv)


if __name__ == "__main__":
    main()
