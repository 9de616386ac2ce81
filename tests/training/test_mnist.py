import gzip

import pytest
import torch

from benchmarks.training.mnist import __main__ as experiment
from benchmarks.training.mnist import digits


def test_quick(mnist, run):
    results = run(experiment, "--quick", "--data", mnist.parent, "--seeds", 0)
    assert (results["backend"], len(results["runs"])) == ("cpu", 3 * 2 * 4)
    for plain, penalised in zip(results["runs"][::2], results["runs"][1::2], strict=True):
        assert plain["penalty"] == 0 < penalised["penalty"]
        assert penalised["complexity"] < plain["complexity"]
        assert ("bound" in plain) == (plain["network"] != "paper")
        assert plain["complexity"] <= plain.get("bound", torch.inf)
        in_left_panel = (plain["network"], plain["samples"]) == ("paper", 100)
        assert plain["curves"]["epoch"] == ([1, 2] if in_left_panel else [])
    assert not any("test" in name for trial in results["trials"] for name in trial)


def test_validation_is_apart_and_the_seed_draws_the_rest(mnist):
    data = digits.load(mnist, mnist)

    def drawn(samples, seed, split="train"):
        chosen = data.task(samples, seed, torch.device("cpu")).splits[split]
        images = chosen.inputs(torch.arange(len(chosen.labels)))
        assert torch.equal(images[:, 0].mean(2).argmax(1), 4 + 2 * chosen.labels)
        return {image.numpy().tobytes() for image in images}

    assert drawn(20, 1) < drawn(50, 1) != drawn(50, 2)
    assert len(drawn(220, 0) | drawn(220, 0, "validation")) == 240


@pytest.mark.parametrize("spelling", ["{0}", "{0}.gz", "{0}/{0}", "dotted"])
def test_unpacked_files_under_their_usual_names(mnist, spelling):
    expected = digits.load(mnist, mnist).describe()
    for file in list(mnist.iterdir()):
        content, name = gzip.decompress(file.read_bytes()), file.stem
        file.unlink()
        path = mnist / (
            name.replace("-idx", ".idx") if spelling == "dotted" else spelling.format(name)
        )
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    assert digits.load(mnist, mnist).describe() == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: gzip.compress(content)[:-9], "damaged or cut short"),
        (lambda content: b"", "damaged or cut short"),
        (lambda content: b"<html>Not found</html>", "not an IDX file"),
        (lambda content: content[:-1], "holds 19 values for the shape [20]"),
        (lambda content: content[:-1] + b"\x0b", "has the label 11"),
        (lambda content: content[:7] + b"\x01\x00", "for each of the 1 labels"),
        (None, "has no t10k-labels"),
    ],
)
def test_a_bad_file_is_named(mnist, refusal, damage, message):
    file = mnist / "t10k-labels-idx1-ubyte.gz"
    content = gzip.decompress(file.read_bytes())
    file.write_bytes(damage(content)) if damage else file.unlink()
    said = refusal(experiment, "--quick", "--data", mnist)
    assert message in said and file.name in said
