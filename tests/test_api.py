"""Signatures, modules, the choice of backend, and what bad arguments are told."""

import copy
import inspect
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rjm_fast
from rjm_fast import RJMLoss, _backends, rjm_loss, rjm_loss_and_grad
from rjm_fast._backends.interface import BackendUnavailableError

from .reference import assert_close, expect
from .samples import OPTIONS, make_case

LOGITS, TARGET = torch.linspace(-2, 2, 12).view(4, 3).sin(), torch.tensor([0, 1, 2, 1])


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (rjm_loss, F.cross_entropy),
        (RJMLoss, torch.nn.CrossEntropyLoss),
        (rjm_fast.binary_rjm_loss_with_logits, F.binary_cross_entropy_with_logits),
        (rjm_fast.BinaryRJMLoss, torch.nn.BCEWithLogitsLoss),
    ],
)
def test_positional_arguments_are_torchs(ours, torchs):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert positional(ours) == positional(torchs)


def test_legacy_reduction_arguments():
    with pytest.warns(UserWarning, match="reduction='sum'"):
        loss = rjm_loss(LOGITS, TARGET, None, False)
    assert_close(loss, expect(LOGITS, TARGET, reduction="sum").loss)
    with pytest.warns(UserWarning, match="reduction='none'"):
        assert RJMLoss(reduce=False)(LOGITS, TARGET).shape == (4,)


def test_forms_that_torch_takes():
    assert rjm_loss(LOGITS[0], TARGET[:1], reduction="none").shape == ()
    options = {"label_smoothing": np.float32(0.5), "ignore_index": np.int64(1), "q": 1}
    assert_close(rjm_loss(LOGITS, TARGET, **options), expect(LOGITS, TARGET, **options).loss)
    loss = rjm_loss(torch.nn.Parameter(LOGITS), TARGET, torch.ones(6).double()[::2])
    assert_close(loss, expect(LOGITS, TARGET).loss)


def test_the_module_passes_on_every_option_and_survives_copying():
    logits, target, options = make_case((9, 5), options=OPTIONS["everything"])
    module = RJMLoss(**options, ignore_index=-100, normalizer=5, return_stats=True)
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(each(logits, target)[0], expect(logits, target, normalizer=5, **options).loss)
    module.q = options["q"] = 0.9
    loss, _ = module(logits, target, normalizer=2)
    assert_close(loss, expect(logits, target, normalizer=2, **options).loss)


def test_the_state_dict_is_cross_entropys():
    weight = torch.rand(3)
    module = RJMLoss(torch.ones(3), q=torch.tensor(0.3))
    module.load_state_dict(torch.nn.CrossEntropyLoss(weight).state_dict())
    assert torch.equal(module.double().weight, weight.double())
    assert not RJMLoss().state_dict()


def test_repr_shows_what_was_chosen():
    assert repr(RJMLoss(reduction="sum", q=0.1)) == "RJMLoss(reduction='sum', q=0.1)"


BAD_CALLS = [
    ({"input": [1.0]}, TypeError, r"input must be a tensor, got \[1.0\]"),
    ({"input": LOGITS.long()}, TypeError, "input must be float16.* got torch.int64"),
    ({"input": LOGITS[0, 0]}, ValueError, "input must have shape .* 0-d"),
    ({"input": LOGITS[:, :0]}, ValueError, "input must have 1 to .* classes, got 0"),
    ({"input": LOGITS.to_sparse().requires_grad_()}, TypeError, "input must be a dense tensor"),
    ({"target": TARGET.numpy()}, TypeError, "target must be a tensor"),
    ({"target": TARGET[:3]}, ValueError, r"target must have shape \(4,\).* \(3,\)"),
    ({"target": TARGET.float()}, ValueError, r"shape \(4, 3\) for probabilities.* integer"),
    ({"target": F.one_hot(TARGET)}, ValueError, "or be floating point"),
    ({"target": TARGET.bool()}, TypeError, "int64, int32 or uint8.* torch.bool"),
    ({"target": TARGET.to("meta")}, ValueError, "target must be on input's device, cpu, got meta"),
    ({"target": LOGITS, "ignore_index": 0}, ValueError, "ignore_index must be negative"),
    ({"weight": torch.ones(4)}, ValueError, r"weight .* \(3,\), got \(4,\)"),
    ({"weight": torch.ones(3).long()}, TypeError, "weight must be float16"),
    ({"weight": [1.0] * 3}, TypeError, "weight must be a tensor"),
    ({"ignore_index": 1.5}, TypeError, "ignore_index must be an integer, got 1.5"),
    ({"ignore_index": 2**63}, ValueError, "ignore_index must fit"),
    ({"reduction": "avg"}, ValueError, "'mean', 'sum' or 'none', got 'avg'"),
    ({"label_smoothing": -0.1}, ValueError, r"label_smoothing must be in \[0, 1\], got -0.1"),
    ({"label_smoothing": 1.1}, ValueError, "label_smoothing"),
    ({"q": -0.5}, ValueError, r"q must be in \[0, 1\], got -0.5"),
    ({"return_stats": "some"}, ValueError, "return_stats must be False, True or 'all'"),
    ({"sample_weight": torch.ones(1, 9)}, ValueError, "sample_weight must have one value a pos"),
    ({"sample_weight": torch.ones(3).long()}, TypeError, "sample_weight must be float16"),
    ({"q": float("nan")}, ValueError, "q must be in"),
    ({"q": torch.tensor(1.5)}, ValueError, "q must be in"),
    ({"q": torch.ones(2)}, ValueError, "q must be a number or a real 0-d tensor"),
    ({"q": torch.ones((), requires_grad=True)}, ValueError, "requires grad"),
    ({"q": "0.5"}, TypeError, "q must be a number"),
    ({"q": [0.5]}, TypeError, "q must be a number"),
    ({"ce_weight": -1}, ValueError, "ce_weight must be finite and at least 0"),
    ({"logit_scale": 0}, ValueError, "logit_scale must be positive"),
    ({"softcap": 0}, ValueError, "softcap must be positive"),
    ({"z_loss": -1}, ValueError, "z_loss"),
    ({"normalizer": 2, "reduction": "sum"}, ValueError, "normalizer needs reduction='mean'"),
    ({"normalizer": -2}, ValueError, "normalizer"),
    ({"backend": "gpu"}, ValueError, "backend must be one of 'auto', 'cpu'.* got 'gpu'"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS)
@pytest.mark.parametrize("function", [rjm_loss, rjm_loss_and_grad])
def test_bad_arguments_are_named(function, changes, error, message):
    with pytest.raises(error, match=message):
        function(**{"input": LOGITS.clone().requires_grad_(), "target": TARGET, **changes})


def test_the_module_refuses_bad_options_at_once():
    with pytest.raises(ValueError, match="q must be in"):
        RJMLoss(q=2)


def test_out_must_be_the_input_or_apart_from_it():
    memory = torch.randn(5, 3)
    for out, message in [
        (memory[1:], "overlaps input"),
        (torch.empty(4, 3).double(), "out must be like input"),
        (torch.empty(1, 3).expand(4, 3), "overlap itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            rjm_loss_and_grad(memory[:4], TARGET, out=out)
    with pytest.raises(ValueError, match="overlaps target"):
        rjm_loss_and_grad(LOGITS, memory[:4], out=memory[:4])


def test_out_may_have_strides_of_its_own():
    logits, target, _ = make_case((2, 5, 3, 4))
    out = torch.empty(4, 3, 5, 2).permute(3, 2, 1, 0)
    assert rjm_loss_and_grad(logits, target, out=out)[1] is out
    assert_close(out, expect(logits, target).grad)


class TestChoice:
    @pytest.fixture
    def without_the_cpu_kernel(self, monkeypatch):
        def refuse():
            raise BackendUnavailableError("it was not built")

        monkeypatch.setitem(_backends.LOADERS, "cpu", refuse)
        monkeypatch.setattr(_backends, "_loaded", {})
        monkeypatch.setattr(_backends, "_picked", {})

    def test_auto_is_the_kernel_unless_the_environment_says_otherwise(self, monkeypatch):
        assert _backends.pick("auto", LOGITS.device).name == "cpu"
        monkeypatch.setenv("RJM_FAST_BACKEND", "torch")
        assert _backends.pick("auto", LOGITS.device).name == "torch"
        assert _backends.pick("cpu", LOGITS.device).name == "cpu"
        monkeypatch.setenv("RJM_FAST_BACKEND", "fast")
        with pytest.raises(ValueError, match="RJM_FAST_BACKEND must be one of"):
            rjm_loss(LOGITS, TARGET)

    @pytest.mark.usefixtures("without_the_cpu_kernel")
    def test_a_missing_kernel_warns_once_and_raises_if_named(self):
        assert "cpu" not in rjm_fast.available_backends()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            losses = [rjm_loss(LOGITS, TARGET) for _ in range(2)]
        assert [("fallback" in str(w.message), "not built" in str(w.message)) for w in caught] == [
            (True, True)
        ]
        assert_close(losses[1], expect(LOGITS, TARGET).loss)
        with pytest.raises(RuntimeError, match="'cpu' cannot run on cpu: it was not built"):
            rjm_loss(LOGITS, TARGET, backend="cpu")

    def test_a_gpu_backend_refuses_cpu_tensors(self):
        with pytest.raises(RuntimeError, match="'cuda' cannot run on cpu"):
            rjm_loss(LOGITS, TARGET, backend="cuda")


def test_the_modules_on_logits_are_instances_of_torchs():
    """Libraries such as skorch apply a softmax to a model's outputs only if so."""
    for module in (rjm_fast.RJMLoss(), rjm_fast.CrossEntropyLoss()):
        assert isinstance(module, torch.nn.CrossEntropyLoss)
    assert isinstance(rjm_fast.BinaryRJMLoss(), torch.nn.BCEWithLogitsLoss)
    for kind in (rjm_fast.LinearRJMLoss, rjm_fast.LinearCrossEntropyLoss):
        assert not isinstance(kind(2, 3), torch.nn.CrossEntropyLoss)


@pytest.mark.parametrize("name", ["RJMLoss", "CrossEntropyLoss", "BinaryRJMLoss"])
def test_skorch_predicts_probabilities(name):
    skorch = pytest.importorskip("skorch")
    is_binary = name == "BinaryRJMLoss"
    kind = skorch.NeuralNetBinaryClassifier if is_binary else skorch.NeuralNetClassifier
    layer, inputs = torch.nn.Linear(3, 1 if is_binary else 2), torch.randn(20, 3)
    net = kind(layer, criterion=getattr(rjm_fast, name), max_epochs=1, train_split=None, verbose=0)
    net.fit(inputs.numpy(), (inputs[:, 0] > 0).long().numpy())
    logits = layer(inputs).detach().double()
    expected = torch.cat([-logits, logits], 1).sigmoid() if is_binary else logits.softmax(1)
    assert_close(torch.from_numpy(net.predict_proba(inputs.numpy())), expected)


def test_the_cross_entropy_module_is_torchs():
    logits, target = torch.randn(6, 5), torch.tensor([0, 1, 2, 3, 4, 2])
    arguments = torch.rand(5), None, 2, None, "sum", 0.1
    ours, theirs = rjm_fast.CrossEntropyLoss(*arguments), torch.nn.CrossEntropyLoss(*arguments)
    ours.load_state_dict(theirs.state_dict())
    assert_close(
        pickle.loads(pickle.dumps(ours))(logits, target), theirs.double()(logits.double(), target)
    )
