"""Several classes a row on hidden states: ids, a top-k teacher, offsets, and `linear_topk`."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rjm_fast
from rjm_fast._backends import top_k
from rjm_fast._linear import sampled

from ..reference import assert_close, loss_and_nll, relative_error
from . import reference
from .reference import assert_matches, layer, logits_of, slots, teacher, values_and_gradients

POSITIONS, FEATURES, CLASSES = (3, 4), 5, 70
SCRATCH = pytest.mark.parametrize("scratch", [None, 1500], ids=["whole", "chunks"])


class Case:
    """Each head that has a gradient, as a function of its floating tensors, and its twin."""

    def __init__(self, name, device="cpu", features=FEATURES, **options):
        self.name, self.options, self.device = name, options, device
        self.ids = slots(POSITIONS, 4, CLASSES - 1, unused=-1)
        self.targets = slots(POSITIONS, 3, CLASSES)
        self.target = torch.full(POSITIONS, CLASSES - 1).index_fill(1, torch.tensor(2), -100)
        self.cache = teacher(POSITIONS, 4, CLASSES)
        values = torch.randn(*POSITIONS, 4).masked_fill(self.ids < 0, torch.nan)
        values[2, :, 1] = -torch.inf
        self.ids[0, 0, 1] = CLASSES - 1  # a margin on the target
        tensors = layer(POSITIONS, features, CLASSES) + [values] * name.endswith("offsets")
        self.tensors = [tensor.to(device) for tensor in tensors]

    def ours(self, hidden, matrix, bias, values=None):
        given = {"linear_bias": bias, **self.options}
        if values is not None:
            given["logit_offsets"] = self.ids.to(self.device), values
        if self.name == "top-k":
            cache = [each.to(self.device) for each in self.cache]
            return rjm_fast.linear_topk_distillation_loss(hidden, matrix, *cache, q=0.5, **given)
        if self.name == "ids":
            targets = self.targets.to(self.device)
            return tuple(rjm_fast.linear_log_prob_and_entropy(hidden, matrix, targets, **given))
        target = self.target.to(self.device)
        if self.name == "log-prob offsets":
            return tuple(rjm_fast.linear_log_prob_and_entropy(hidden, matrix, target, **given))
        return rjm_fast.linear_rjm_loss(hidden, matrix, target, **given)

    def exact(self, hidden, matrix, bias, values=None):
        logits = logits_of(hidden, matrix, bias, None if values is None else (self.ids, values))
        names = "logit_scale", "softcap", "reduction"
        own = {name: self.options[name] for name in names if name in self.options}
        if self.name == "top-k":
            return reference.topk_distillation(logits, *self.cache, q=0.5, **own)
        if self.name == "ids":
            return reference.log_probs_and_entropy(logits, self.targets, **own)
        if self.name == "log-prob offsets":
            log_prob, entropy = reference.log_probs_and_entropy(
                logits, self.target[..., None], **own
            )
            return log_prob.squeeze(-1), entropy
        return loss_and_nll(logits.movedim(-1, 1), self.target, **own)[0]


NAMES = ["ids", "top-k", "offsets", "log-prob offsets"]
every_head = pytest.mark.parametrize("name", NAMES)


@every_head
@SCRATCH
def test_values_and_gradients(backend, skips, name, scratch):
    options = {"logit_scale": 0.5, "softcap": 6.0} if scratch else {}
    case = Case(name, backend.device, max_scratch_bytes=scratch, backend=backend.name, **options)
    assert_matches(case.ours, case.exact, case.tensors)


@pytest.mark.parametrize("name", ["top-k", "offsets"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("features", [2, 40], ids=["keeps gradients", "keeps logits"])
@pytest.mark.parametrize("frozen", [False, True])
def test_whatever_forward_keeps(skips, name, reduction, features, frozen):
    case = Case(name, features=features, reduction=reduction)
    if not frozen:
        return assert_matches(case.ours, case.exact, case.tensors)
    hidden, *parameters = case.tensors[:3]
    return assert_matches(
        lambda x, *values: case.ours(x, *parameters, *values),
        lambda x, *values: case.exact(x, *(each.double() for each in parameters), *values),
        [hidden, *case.tensors[3:]],
    )


def test_offsets_alone_may_need_a_gradient():
    case = Case("offsets")
    *others, values = case.tensors
    wide = [each.double() for each in others]
    assert_matches(lambda x: case.ours(*others, x), lambda x: case.exact(*wide, x), [values])


CONTEXTS = {
    "checkpoint": lambda function: lambda *x: checkpoint(function, *x, use_reentrant=False),
    "compile": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    "formula": lambda function: lambda *x: torch.func.vmap(function)(*(t[None] for t in x)),
}


@every_head
@pytest.mark.parametrize("context", CONTEXTS)
def test_contexts(name, context):
    torch.compiler.reset()
    case = Case(name)
    exact = (
        CONTEXTS[context](case.exact) if context == "formula" and name != "top-k" else case.exact
    )
    ours = CONTEXTS[context](case.ours)
    if context == "formula" and name == "top-k":
        return assert_matches(lambda *x: ours(*x)[0], exact, case.tensors)
    return assert_matches(ours, exact, case.tensors)


@every_head
def test_autocast(name):
    case = Case(name)
    expected = values_and_gradients(case.exact, [each.double() for each in case.tensors])
    errors = []
    for function in (case.ours, case.exact):
        with torch.autocast("cpu", torch.bfloat16):
            found = values_and_gradients(function, case.tensors)
        errors.append([relative_error(*pair) for pair in zip(found, expected, strict=True)])
    results = len(expected) - len(case.tensors)
    assert all(0 < error < torch.finfo(torch.bfloat16).eps for error in errors[0][:results])
    for ours, unfused in list(zip(*errors, strict=True))[results:]:
        assert 0 < ours <= 2 * unfused


@every_head
def test_sampled_gradients_have_the_exact_mean(monkeypatch, name):
    monkeypatch.setattr(sampled, "pays", lambda *_: True)
    case = Case(name, grad_samples=4)
    expected = values_and_gradients(case.exact, [each.double() for each in case.tensors])
    draws = [values_and_gradients(case.ours, case.tensors) for _ in range(100)]
    first = len(expected) - len(case.tensors)
    for number, (exact, *found) in enumerate(zip(expected, *draws, strict=True)):
        if first <= number < first + 3:
            one = sum(relative_error(each, exact) for each in found) / len(found)
            assert one > 0.01 and relative_error(torch.stack(found).mean(0), exact) < one / 5
        else:  # the results, and the offsets' gradient
            assert_close(found[0], exact)


def test_the_top_k_head_takes_three_products(products):
    case = Case("top-k", max_scratch_bytes=1500, features=2)
    values_and_gradients(case.ours, case.tensors)
    assert sum(products) == 3 * 11 * 2 * CLASSES  # one row has no slot in use


def test_the_modules_take_offsets():
    case = Case("offsets")
    hidden, matrix, bias, values = case.tensors
    for kind, options in (
        (rjm_fast.LinearRJMLoss, {}),
        (rjm_fast.LinearCrossEntropyLoss, {"q": 0.0, "ce_weight": 0.5}),
    ):
        head = kind(FEATURES, CLASSES, bias=True)
        head.linear.load_state_dict({"weight": matrix, "bias": bias})
        logits = logits_of(hidden.double(), matrix.double(), bias.double(), (case.ids, values))
        exact = loss_and_nll(logits.movedim(-1, 1), case.target, **options)[0]
        assert_close(head(hidden, case.target, logit_offsets=(case.ids, values)), exact)


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        (torch.zeros(2, 2, 1), TypeError, r"logit_offsets must be a pair \(ids, values\)"),
        ((torch.full((2, 1), 9), torch.zeros(2, 1)), IndexError, "logit_offsets.* 9 classes"),
        ((torch.zeros(2, 1), torch.zeros(2, 1)), TypeError, "logit_offsets.* class indices"),
        ((torch.zeros(2).long(), torch.zeros(2)), ValueError, r"logit_offsets.* shape \(2, K\)"),
        (
            (torch.zeros(2, 1).long(), torch.zeros(2, 2)),
            ValueError,
            "logit_offsets.* each of the 1",
        ),
        ((torch.zeros(2, 1).long(), 0.5), TypeError, "logit_offsets.* must be a tensor"),
    ],
)
def test_bad_offsets_are_named(offsets, error, message):
    hidden, matrix, _ = layer((2,), 3, 9)
    with pytest.raises(error, match=message):
        rjm_fast.linear_rjm_loss(hidden, matrix, torch.tensor([0, 1]), logit_offsets=offsets)
    with pytest.raises(error, match=message):
        rjm_fast.linear_topk(hidden, matrix, 2, logit_offsets=offsets)


@pytest.mark.gpu
def test_on_a_gpu_an_offset_out_of_range_makes_its_row_nan():
    hidden, matrix, _ = (each.to("cuda") for each in layer((2,), 3, 9))
    offsets = torch.tensor([[9], [8]], device="cuda"), torch.zeros(2, 1, device="cuda")
    target = torch.tensor([0, 1], device="cuda")
    losses = rjm_fast.linear_rjm_loss(
        hidden, matrix, target, logit_offsets=offsets, reduction="none"
    )
    assert losses.isnan().tolist() == [True, False]


@SCRATCH
@pytest.mark.parametrize(("classes", "k"), [(70, 5), (70, 70), (1003, 3)])
def test_linear_topk(backend, scratch, classes, k):
    hidden, matrix, bias = layer(POSITIONS, FEATURES, classes)
    offsets = slots(POSITIONS, 4, classes, unused=-1), torch.randn(*POSITIONS, 4) * 3
    offsets[1][0, 2, 0] = -torch.inf
    logits = logits_of(hidden.double(), matrix.double(), bias.double(), offsets)
    expected = reference.log_softmax(logits, 0.5, 20.0).topk(k)
    hidden, matrix, bias, *offsets = (
        x.to(backend.device) for x in (hidden, matrix, bias, *offsets)
    )
    found = rjm_fast.linear_topk(
        hidden.requires_grad_(),
        matrix,
        k,
        linear_bias=bias,
        logit_offsets=offsets,
        logit_scale=0.5,
        softcap=20.0,
        max_scratch_bytes=scratch,
        backend=backend.name,
    )
    assert torch.equal(found.ids.cpu(), expected.indices) and not found.log_probs.requires_grad
    assert_close(found.log_probs, expected.values)


@pytest.mark.parametrize("context", ["compile", "autocast", "inference_mode", "vmap"])
def test_linear_topk_in_contexts(context):
    hidden, matrix, _ = (each.bfloat16().float() for each in layer(POSITIONS, FEATURES, CLASSES))
    expected = logits_of(hidden.double(), matrix.double()).log_softmax(-1).topk(3)
    wrap = {"compile": CONTEXTS["compile"], "vmap": torch.func.vmap}.get(context, lambda f: f)
    modes = {
        "autocast": torch.autocast("cpu", torch.bfloat16),
        "inference_mode": torch.inference_mode(),
    }
    with modes.get(context, contextlib.nullcontext()):
        log_probs, ids = wrap(lambda x: rjm_fast.linear_topk(x, matrix, 3))(hidden)
    assert torch.equal(ids, expected.indices)
    assert_close(log_probs, expected.values)


@pytest.mark.parametrize("classes", [640, 641, 1999])
def test_the_search_by_groups_finds_the_largest_wherever_they_lie(classes):
    logits = torch.randn(5, classes + 9)[:, :classes]
    logits[0, -7:] += 10  # beyond the last whole group
    logits[1, :: classes // 9][:7] += 10  # in one group, or nearly
    assert torch.equal(top_k.largest(logits, 7), logits.topk(7).indices)


@pytest.mark.parametrize(("k", "error"), [(0, ValueError), (10, ValueError), (2.0, TypeError)])
def test_a_bad_k_is_named(k, error):
    with pytest.raises(error, match="k must be"):
        rjm_fast.linear_topk(*layer((2,), 3, 9)[:2], k)
