import json
import pickle

import numpy as np
import pytest
import scipy.sparse

pytest.importorskip("torch_geometric")

from benchmarks.training import graph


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


def run(tmp_path, *arguments):
    graph.main([*map(str, arguments), "--json", str(tmp_path / "results" / "out.json")])
    return json.loads((tmp_path / "results" / "out.json").read_text())


def test_both_losses_learn_and_the_data_is_left_alone(planetoid, tmp_path):
    before = sorted(planetoid.parent.rglob("*"))
    report = run(tmp_path, "--dataset", "cora", "--data", tmp_path, "--seeds", "1,2")
    assert report["backend"] == "cpu"
    runs = [(each["model"], each["loss"], each["seed"]) for each in report["runs"]]
    assert runs == [("gcn", loss, seed) for seed in (1, 2) for loss in ("ce", "rjm")]
    assert all(90 <= each["test_accuracy"] <= 100 for each in report["runs"])
    assert sorted(planetoid.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "lacks ind.cora.ty"),
        (lambda file: file.write_text("?"), "not a Planetoid"),
    ],
)
def test_damaged_data_is_named(planetoid, tmp_path, capsys, damage, message):
    damage(planetoid / "ind.cora.ty")
    with pytest.raises(SystemExit):
        run(tmp_path, "--dataset", "Cora", "--data", planetoid)
    assert message in capsys.readouterr().err


def test_citeseer_is_near_the_papers_figures(data_dir, tmp_path):
    report = run(tmp_path, "--dataset", "CiteSeer", "--data", data_dir, "--seeds", 49)
    assert [each["test_accuracy"] for each in report["runs"]] == pytest.approx([60.7, 61.3], abs=2)
