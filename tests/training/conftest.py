import gzip
import importlib.util
import json
import struct

import numpy as np
import pytest

if not all(map(importlib.util.find_spec, ("timm", "torch_geometric", "sklearn", "seaborn"))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def run(tmp_path):
    """Call an experiment's main, and return what it wrote to --json."""

    def call(experiment, *arguments):
        path = tmp_path / "results" / "out.json"
        experiment.main([*map(str, arguments), "--json", str(path)])
        return json.loads(path.read_text(), parse_constant=pytest.fail)

    return call


@pytest.fixture
def refusal(run, capsys):
    """Call an experiment's main, and return the message with which it refused."""

    def call(*arguments):
        with pytest.raises(SystemExit) as exit:
            run(*arguments)
        assert exit.value.code == 2
        return capsys.readouterr().err.rpartition("error: ")[2]

    return call


@pytest.fixture
def mnist(tmp_path):
    """MNIST's files, in which the place of a bright bar gives away the digit."""
    folder = tmp_path / "data" / "mnist"
    folder.mkdir(parents=True)
    for prefix, count in (("train", 240), ("t10k", 20)):
        labels = np.arange(count, dtype=np.uint8) % 10
        pixels = np.random.default_rng(count).integers(30, size=(count, 28, 28), dtype=np.uint8)
        pixels[np.arange(count), 4 + 2 * labels] = 255
        for name, array in (("images-idx3", pixels), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return folder


@pytest.fixture
def photos(tmp_path):
    """Kaggle's layout, with the colour as the class."""
    from PIL import Image

    root = tmp_path / "photos"
    generator = np.random.default_rng(0)
    for split, count in (("seg_train", 10), ("seg_test", 3)):
        for channel, name in enumerate(("red", "green", "blue")):
            folder = root / split / split / name
            folder.mkdir(parents=True)
            for index in range(count):
                pixels = generator.integers(60, size=(24, 24, 3), dtype=np.uint8)
                pixels[..., channel] += 190
                Image.fromarray(pixels).save(folder / f"{index}.jpg")
    return root


@pytest.fixture
def backbone(tmp_path):
    """The options for a tiny network with random weights, from a file."""
    import timm
    import torch

    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pth")
    return ["--backbone", "test_resnet", "--weights", tmp_path / "weights.pth", "--size", 40]
