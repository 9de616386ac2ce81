"""What users stored with a release loads, and gives the results that it gave then."""

import pickle
from pathlib import Path

import pytest
import torch

import rjm_fast

from ..reference import assert_close

store = pytest.importorskip("tests.released.store")

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.pt"))


def stored(pattern):
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}-{x.stem}")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def assert_same_results(release, name, function, results=store.results):
    inputs, expected = torch.load(release / "expected.pt")[name]
    for now, then in zip(results(function, inputs), expected, strict=True):
        assert now.dtype == then.dtype
        assert_close(now, then) if then.is_floating_point() else torch.testing.assert_close(
            now, then
        )


def test_pickled_modules_and_state_dicts(release):
    modules = torch.load(release / "modules.pt", weights_only=False)
    states = torch.load(release / "states.pt")
    assert len(modules) >= 7
    for name, module in modules.items():
        assert_same_results(release, name, module)
        assert type(module).__name__ in repr(module)

        for tensor in module.state_dict().values():
            tensor.zero_()
        module.load_state_dict(states[name])
        assert_same_results(release, name, module)


def test_new_modules_take_stored_state(release):
    states = torch.load(release / "states.pt")
    head = rjm_fast.LinearRJMLoss(3, 5, bias=True, weight=torch.ones(5), **store.OPTIONS)
    loss = rjm_fast.RJMLoss(torch.ones(5), normalizer=7, **store.OPTIONS)
    for name, module in (("head", head), ("loss", loss)):
        module.load_state_dict(states[name])
        assert_same_results(release, name, module)


@stored("*.pt2")
def test_exported_programs(path):
    program = torch.export.load(path)
    code = program.graph_module.print_readable(print_output=False)
    assert "ops.rjm_fast" in code or path.stem == "binary"
    assert_same_results(path.parent, path.stem, program.module())


def test_pickled_functions_and_statistics(release):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return None if name == "compute_loss_func" else super().find_class(module, name)

    with (release / "values.pickle").open("rb") as file:
        stats, *functions = Unpickler(file).load()
    nll, prediction = stats
    assert type(stats) is rjm_fast.RJMStats and nll.shape == prediction.shape == (6,)
    for function in filter(None, functions):  # less the one that has been removed
        name = function.__name__
        assert function is (getattr(rjm_fast, name, None) or getattr(rjm_fast.hf, name))


@stored("full_stats.pickle")
def test_pickled_full_statistics(path):
    stats = pickle.loads(path.read_bytes())
    assert type(stats) is rjm_fast.RJMFullStats
    assert_close(stats.perplexity, stats.nll[stats.counted].mean().exp())


@stored("patched_*.pt")
def test_pickled_patched_models(path):
    model = torch.load(path, weights_only=False)
    tokens = torch.ones(1, 3, dtype=torch.long)
    with pytest.raises(RuntimeError, match="patch_trainer"):  # as when TRL goes round the patch
        model.train().base_model(tokens)[0].sum().backward()
    model.eval()
    assert_same_results(path.parent, path.stem, model, store.model_results)
    assert rjm_fast.hf.unpatch(model)(tokens, labels=tokens).logits is not None


def test_a_trainer_keeps_the_q_of_a_pickled_model(release, tmp_path):
    trainers = pytest.importorskip("tests.hf.trainers")
    model = torch.load(release / "patched_model.pt", weights_only=False)
    tokens, (loss, grad) = torch.load(release / "expected.pt")["patched_model"]
    start = model.get_input_embeddings().weight.detach().clone()
    settings = {"learning_rate": 1e4}  # so that the start's rounding does not matter
    trainer = trainers.make_sft_trainer(model, {"input_ids": tokens}, tmp_path, settings)
    assert_close(torch.tensor(rjm_fast.hf.patch_trainer(trainer).train().training_loss), loss)
    assert_close((start - model.get_input_embeddings().weight) / 1e4, grad)
