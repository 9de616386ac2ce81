"""The image experiment, its backbones and its cache of features."""

import shutil

import pytest
import torch
import torchvision

from benchmarks.training import loop
from benchmarks.training.image import __main__ as experiment
from benchmarks.training.image import backbones, features, folders

CPU = torch.device("cpu")


@pytest.mark.parametrize("mode", ["cached", "uncached", "unfrozen"])
def test_quick(photos, backbone, run, monkeypatch, mode):
    calls, fit = [], loop.fit

    def watched(model, task, recipe, *arguments):
        before, first = next(model.parameters()).clone(), torch.arange(4)
        calls.append((recipe.optimizer, recipe.weight_decay, recipe.clip, recipe.rates))
        assert not torch.equal(task.augmented(first, 1), task.augmented(first, 2))
        assert not torch.equal(task.augmented(first, 1), task.splits["train"].inputs(first))
        outcome = fit(model, task, recipe, *arguments)
        assert (before.dim() == 4) == (mode == "unfrozen")  # a convolution
        assert not torch.equal(before, next(model.parameters()))
        return outcome

    monkeypatch.setattr(loop, "fit", watched)
    options = ["--quick", "--data", photos, *backbone, "--mode", mode, "--views", 2, "--seeds", 0]
    results = run(experiment, *options)
    assert (results["backend"], results["protocol"]["mode"]) == ("cpu", mode)
    assert (
        calls[::2] == calls[1::2] == [("adam", 0, 1, [1e-4, 1e-5]), ("adamw", 0.1, 1, [1e-4, 1e-5])]
    )


def test_both_losses_learn_the_colours(photos, backbone, run):
    options = ["--data", photos, *backbone, "--seeds", 0, "--optimizer", "adam", "--epochs", 200]
    assert [each["test_accuracy"] for each in run(experiment, *options)["runs"]] == [100, 100]


def test_without_views_the_whole_images_train(photos, backbone, run, monkeypatch):
    tasks, fit = [], loop.fit
    monkeypatch.setattr(loop, "fit", lambda *work: tasks.append(work[1]) or fit(*work))
    run(experiment, "--quick", "--data", photos, *backbone, "--views", 0, "--seeds", 1)
    first = torch.arange(4)
    assert torch.equal(tasks[0].augmented(first, 1), tasks[0].splits["train"].inputs(first))


@pytest.mark.slow
def test_vgg16_from_torchvisions_file(photos, tmp_path, run, monkeypatch):
    with torch.device("meta"):  # its own initialisation takes many seconds
        original = torchvision.models.vgg16().eval()
    for parameter in original.to_empty(device=CPU).requires_grad_(False).parameters():
        noise = torch.randn(100_003).repeat(parameter.numel() // 100_003 + 1)
        parameter.view(-1)[:] = noise[: parameter.numel()] * (2 / parameter[0].numel()) ** 0.5
    torch.save(original.state_dict(), tmp_path / "vgg16.pth")
    loaded = backbones.load("vgg16", tmp_path / "vgg16.pth", 64, CPU)
    (tmp_path / "vgg16.pth").unlink()
    pixels, original.classifier = torch.randn(2, 3, 64, 64), original.classifier[:-1]
    expected = original(pixels)
    assert (loaded.network(pixels) - expected).norm() < 1e-5 * expected.norm()

    for path in photos.rglob("[2-9].jpg"):
        path.unlink()
    monkeypatch.setattr(backbones, "load", lambda *_: loaded)
    results = run(experiment, "--quick", "--data", photos, "--backbone", "vgg16")
    assert [each["optimizer"] for each in results["runs"]] == ["sgd"] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backbone", "resnet51"], "no model named 'resnet51'"),
        (["--backbone", "test_convnext"], "weights.pth does not hold the weights of test_convnext"),
        (["--weights", "absent.pth"], "absent.pth is not a file"),
        (["--weights", __file__], "does not hold the weights of test_resnet"),
    ],
)
def test_a_bad_backbone_is_named(photos, backbone, refusal, arguments, message):
    assert message in refusal(experiment, "--data", photos, *backbone, *arguments)


def test_the_cache_knows_what_it_was_made_from(photos, backbone, tmp_path):
    weights, cache = backbone[3], tmp_path / "cache"

    def computes(data=photos, size=40, view=0):
        network, calls = backbones.load("test_resnet", weights, size, CPU), []
        images = folders.load(data, cache).splits["test"]
        expected = network.network(network.preparation.batch(images, view, CPU))
        network.network.register_forward_hook(lambda *_: calls.append(1))
        found = features.extract(network, images, view, cache, int)
        assert (found - expected).norm() < 1e-5 * expected.norm()
        return bool(calls)

    assert computes() and not computes()
    assert not computes(shutil.copytree(photos, tmp_path / "moved"))
    assert computes(size=48) and computes(view=1)
    red = photos / "seg_test" / "seg_test" / "red"
    shutil.copyfile(red / "1.jpg", red / "0.jpg")
    assert computes()
    torch.save({key: 2 * value for key, value in torch.load(weights).items()}, weights)
    assert computes()
    for file in cache.rglob("*.pt"):
        file.write_bytes(file.read_bytes()[:99])
    assert computes() and not computes()
