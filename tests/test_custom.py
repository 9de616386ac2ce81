"""The loss from the user's own h, against the float64 reference and torch's cross entropy."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from rjm_fast import CustomLoss, custom_loss
from rjm_fast._functional import custom

from .reference import assert_close, expect
from .samples import DTYPES, make_case

RJM, CROSS_ENTROPY = {}, {"h": lambda log_p, *_: -log_p}
# custom_loss's arguments, and the reference's for the same loss.
FORMS = {
    "rjm": ({"h": lambda p: 1 - p.sqrt()}, RJM),
    "ce": ({"h": lambda p: -p.log()}, CROSS_ENTROPY),
    "log_rjm": ({"h": lambda x: 1 - (x / 2).exp(), "log_space": True}, RJM),
    "log_ce": ({"h": torch.neg, "log_space": True}, CROSS_ENTROPY),
}
OPTIONS = {
    "default": {},
    "weight": {"weight": True, "reduction": "none", "ignore_index": 0},
    "smoothing": {"weight": True, "label_smoothing": 0.1},
    "probabilities": {"probabilities": True, "weight": True, "label_smoothing": 0.1},
    "sum": {"probabilities": True, "reduction": "sum"},
}


class Power(torch.nn.Module):
    """1 - p**q from log p, with q to be learnt."""

    def __init__(self):
        super().__init__()
        self.q = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, log_p):
        return 1 - (self.q * log_p).exp()


def check(form, logits, target, function=custom_loss, **options):
    ours, theirs = FORMS[form] if isinstance(form, str) else form
    logits = logits.detach().requires_grad_()
    loss = function(logits, target, **ours, **options)
    grad_output = 1024 * (1 + torch.rand(loss.shape, dtype=loss.dtype))
    loss.backward(grad_output)
    expected = expect(logits, target, grad_output, **theirs, **options)
    assert loss.dtype is torch.promote_types(logits.dtype, torch.float32)
    assert_close(loss, expected.loss)
    assert_close(logits.grad, expected.grad, "gradient")


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("form", FORMS)
def test_shapes_and_options(form, name):
    for shape, dtype in zip([(2, 6, 5, 3), (37, 10), (3, 5, 4), (7,)], DTYPES, strict=True):
        logits, target, options = make_case(shape, dtype, OPTIONS[name])
        check(form, logits, target, **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_minus_log_is_torchs_cross_entropy(name):
    logits, target, options = make_case((6, 5, 3), torch.float64, OPTIONS[name])
    loss = custom_loss(logits, target, lambda p: -p.log(), **options)
    assert_close(loss, F.cross_entropy(logits, target, **options))


@pytest.mark.parametrize("margin", [-150.0, 21.0])
@pytest.mark.parametrize("form", FORMS)
def test_probabilities_that_float32_rounds_to_0_or_1(form, margin):
    check(form, torch.randn(6, 6).round() + margin * torch.eye(6), torch.arange(6))


def test_log_space_keeps_its_digits_where_float64_probabilities_do_not():
    check("log_ce", torch.randn(6, 6) - 5000 * torch.eye(6), torch.arange(6))
    loss = custom_loss(torch.tensor([60.0, 0.0]), torch.tensor(0), torch.neg, log_space=True)
    assert_close(loss, torch.tensor(-60.0, dtype=torch.float64).exp())


@pytest.mark.parametrize(("wide", "floor"), [(torch.float64, 1e-150), (torch.float32, 1e-18)])
def test_below_the_floor_the_gradient_goes_on(monkeypatch, wide, floor):
    monkeypatch.setattr(custom, "widest_dtype", lambda device: wide)
    logits, target = (torch.randn(6, 6) - 5000 * torch.eye(6)).requires_grad_(), torch.arange(6)
    loss = custom_loss(logits, target, lambda p: -p.log())
    assert_close(loss, -torch.tensor(floor, dtype=torch.float64).log())
    (grad,) = torch.autograd.grad(65536 * loss, logits)
    assert_close(grad, expect(logits, target, 65536, **CROSS_ENTROPY).grad)
    loss = custom_loss(logits, target, lambda p: 1 - p**0.5)
    (first,) = torch.autograd.grad(loss, logits, create_graph=True)
    (second,) = torch.autograd.grad(first[0, 0], logits)
    assert loss == 1
    assert torch.stack([first, second]).abs().max().item() < floor**0.5


@pytest.mark.parametrize(
    ("h", "log_space"),
    [(lambda p: -(1 - p).sqrt() * p.log(), False), (lambda x: -(-x.expm1()).sqrt() * x, True)],
)
def test_an_h_that_is_singular_at_1(h, log_space):
    logits = torch.tensor([[900.0, 0.0], [0.0, -torch.inf]], requires_grad=True)
    custom_loss(logits, torch.tensor([0, 0]), h, log_space=log_space).backward()
    assert not logits.grad.any()


@pytest.mark.parametrize("form", FORMS)
def test_ignored_rows_and_masked_classes(form):
    logits, target = torch.randn(4, 6), torch.tensor([0, -100, 2, -100])
    logits[:, 5], logits[1], logits[3] = -torch.inf, torch.nan, -torch.inf
    check(form, logits, target)
    check(form, logits, target, label_smoothing=0.1, weight=torch.tensor([1.0, 2, 3, 4, 5, 0]))
    if "rjm" in form:
        check(form, logits, target, label_smoothing=0.1)
        check(form, logits, torch.tensor([5, -100, 2, -100]))


def test_h_may_overflow_where_the_share_is_zero():
    form = {"h": lambda p: p**-3}, {"h": lambda log_p, *_: (-3 * log_p.clamp(min=-50)).exp()}
    logits = torch.randn(3, 4)
    logits[:, 2], logits[:, 3] = -1000, -torch.inf
    check(form, logits, torch.tensor([[0.4, 0.6, 0, 0]] * 3))
    check(form, logits, torch.tensor([0, 2, 3]), weight=torch.tensor([1.0, 1, 0, 0]))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_row_without_a_distribution_gives_nan(poison):
    assert custom_loss(torch.full((1, 3), poison), torch.tensor([0]), torch.nan_to_num).isnan()


@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_counted(rows):
    logits = torch.randn(rows, 4, requires_grad=True)
    loss = custom_loss(logits, torch.full((rows,), -100), lambda p: -p.log())
    loss.backward()
    assert loss.isnan() and not logits.grad.any()


def test_derivatives_by_everything_even_at_a_share_of_zero():
    logits = torch.randn(2, 3, dtype=torch.float64)
    target, weight = logits.new_tensor([[0.3, 0.7, 0], [0, 0, 1]]), logits.new_tensor([0, 1, 2])

    def loss(logits, target, weight):
        return custom_loss(logits, target, lambda p: (1 - p) ** 3, weight=weight, reduction="sum")

    tensors = [tensor.clone().requires_grad_() for tensor in (logits, target, weight)]
    assert torch.autograd.gradcheck(loss, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, tensors, fast_mode=True)
    by_target = torch.func.jacfwd(loss, 1)(logits, target, weight)
    assert_close(by_target, weight * (1 - logits.softmax(1)) ** 3)


def test_gradients_for_each_sample():
    logits, target, _ = make_case((7, 5))
    each = torch.func.vmap(
        torch.func.grad(lambda *row: custom_loss(*row, **FORMS["rjm"][0], reduction="sum"))
    )
    assert_close(each(logits, target), expect(logits, target, reduction="sum").grad)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        check("rjm", *make_case((7, 5), torch.bfloat16)[:2])


def test_compiled():
    compiled = torch.compile(custom_loss, fullgraph=True, dynamic=False, backend="aot_eager")
    logits, target, _ = make_case((7, 5))
    check("rjm", logits, target, compiled)
    target[0] = 5
    assert compiled(logits.requires_grad_(), target, **FORMS["rjm"][0]).isnan()


def test_the_module_passes_on_every_option_and_trains_h():
    chosen = {"weight": True, "ignore_index": 1, "reduction": "sum", "label_smoothing": 0.1}
    logits, target, options = make_case((9, 5), options=chosen)
    logits[:, 4] = -torch.inf
    module = CustomLoss(Power(), log_space=True, **options)
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(each(logits, target), expect(logits, target, **options).loss)
    assert list(module.state_dict()) == ["weight", "h.q"]
    module(logits, target).backward()
    by_q = expect(logits, target, **options, h=lambda x, *_: (-x * (x / 2).exp()).nan_to_num())
    assert_close(module.h.q.grad, by_q.loss)
    with pytest.raises(TypeError, match="h must be a function"):
        CustomLoss(torch.ones(3))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"h": "sqrt"}, TypeError, "h must be a function or a module, got 'sqrt'"),
        ({"h": lambda p: None}, TypeError, "h must return a floating-point tensor, got None"),
        ({"h": lambda p: p < 0.5}, TypeError, "floating-point tensor, got a torch.bool"),
        ({"h": torch.mean}, ValueError, r"keep its argument's shape, \(3, 1\), got \(\)"),
        ({"h": lambda p: p ** torch.ones(3)}, ValueError, r"each element alone.* got \(3, 3\)"),
        ({"h": torch.detach}, ValueError, "h returned a tensor without gradient"),
        ({"log_space": "no"}, TypeError, "log_space must be True or False"),
        ({"target": torch.tensor([0, 1, 3])}, IndexError, "target 3 is out of bounds for 3"),
        ({"input": torch.ones(0, 0), "target": torch.ones(0, 0)}, ValueError, "classes, got 0"),
        ({"weight": torch.ones(2)}, ValueError, "weight must have one value a class"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing must be in"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    logits = torch.ones(3, 3, requires_grad=True)
    with pytest.raises(error, match=message):
        custom_loss(**{"input": logits, "target": torch.arange(3), "h": torch.neg, **changes})
