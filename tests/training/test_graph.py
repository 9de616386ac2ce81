import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

from benchmarks.training import graph, loop


@pytest.fixture
def planetoid(tmp_path):
    """A graph in Planetoid's files, whose features give away the class."""
    labelled, known, nodes = 30, 600, 700
    labels = np.eye(3)[np.arange(nodes) % 3]
    features = scipy.sparse.csr_matrix(np.repeat(labels, 8, axis=1))
    parts = {"x": features[:labelled], "allx": features[:known], "tx": features[known:]}
    parts |= {"y": labels[:labelled], "ally": labels[:known], "ty": labels[known:]}
    parts["graph"] = {node: [(node + 3) % (nodes - 1)] for node in range(nodes)}
    raw = tmp_path / "planetoid" / "Cora" / "raw"
    raw.mkdir(parents=True)
    for name, value in parts.items():
        (raw / f"ind.cora.{name}").write_bytes(pickle.dumps(value))
    (raw / "ind.cora.test.index").write_text("".join(f"{n}\n" for n in range(known, nodes)))
    return raw


def test_both_losses_learn_and_the_data_is_left_alone(planetoid, tmp_path, run):
    before = sorted(planetoid.parent.rglob("*"))
    report = run(graph, "--dataset", "cora", "--data", tmp_path, "--seeds", "1,2")
    assert (report["backend"], report["dataset"], report["epochs"]) == ("cpu", "Cora", 100)
    runs = [(each["model"], each["loss"], each["seed"]) for each in report["runs"]]
    assert runs == [("gcn", loss, seed) for seed in (1, 2) for loss in ("ce", "rjm")]
    assert all(90 <= each["test_accuracy"] <= 100 for each in report["runs"])
    assert sorted(planetoid.parent.rglob("*")) == before


def test_quick_with_every_model(planetoid, run, capsys):
    models = ["--model", "gcn", "sage", "gat", "--logits", "paper", "classes"]
    report = run(graph, "--quick", "--dataset", "Cora", "--data", planetoid, *models)
    widths = [(each["model"], each["logits"]) for each in report["runs"] if each["loss"] == "rjm"]
    assert widths == [("gcn", 3), ("sage", 16), ("sage", 3), ("gat", 64), ("gat", 3)]
    printed = capsys.readouterr().out
    assert "| GAT, 64 logits | 1 |" in printed
    assert "paper" not in printed  # which has no figures for Cora


@pytest.mark.parametrize("name", graph.MODELS)
def test_the_protocol_is_a_plain_loop_over_the_stock_model(planetoid, name):
    data, criterion = graph.load_graph("Cora", planetoid, planetoid), loop.CRITERIA["rjm"]
    data.x = data.x * torch.rand_like(data.x) + torch.rand_like(data.x).gt(0.8)
    data.y[data.val_mask] = (data.y[data.val_mask] + 1) % 3  # so that an early epoch is the best
    torch.manual_seed(7)
    model = graph.MODELS[name](data.num_features, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    epochs = []
    for epoch in range(1, 9):
        logits = model.train()(data.x, data.edge_index)
        optimizer.zero_grad()
        criterion(logits[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
        with torch.no_grad():
            after = model.eval()(data.x, data.edge_index)
            judged = criterion(logits[data.val_mask], data.y[data.val_mask])
            tested = criterion(after[data.test_mask], data.y[data.test_mask])
        epochs.append((float(judged), epoch, float(tested)))

    outcome = graph.train(data, {"model": name, "logits": 3, "loss": "rjm", "seed": 7, "epochs": 8})
    kept = outcome["validation_loss"], outcome["best_epoch"], outcome["scores"]["test"]["rjm"]
    assert kept == pytest.approx(min(epochs), rel=1e-5)
    assert outcome["last_scores"]["test"]["rjm"] == pytest.approx(epochs[-1][2], rel=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "lacks ind.cora.ty"),
        (lambda file: file.write_text("?"), "not a Planetoid"),
    ],
)
def test_damaged_data_is_named(planetoid, refusal, damage, message):
    damage(planetoid / "ind.cora.ty")
    assert message in refusal(graph, "--dataset", "Cora", "--data", planetoid)


def test_citeseer_is_near_the_papers_figures(data_dir, run):
    report = run(graph, "--dataset", "CiteSeer", "--data", data_dir, "--seeds", 49)
    assert [each["test_accuracy"] for each in report["runs"]] == pytest.approx([60.7, 61.3], abs=2)
