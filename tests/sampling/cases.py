"""Every kind of head, with its loss in float64 beside it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import rjm_fast

from ..losses.reference import distillation
from ..reference import loss_and_nll
from ..several.reference import topk_distillation
from . import reference

ROWS, FEATURES, CLASSES, POINTS = 12, 64, 3001, 24
INPUTS = ("input", "linear_weight", "linear_bias")


class Case(NamedTuple):
    """Its tensors are float64, but have no more digits than bfloat16 and float16 both hold."""

    layer: tuple  # of the tensors that `INPUTS` names
    call: Callable  # (input, linear_weight, **options) -> the loss
    formula: Callable  # of the logits
    grad_output: torch.Tensor

    def leaves(self, dtype=torch.float64, device="cpu", frozen=()):
        pairs = zip(INPUTS, self.layer, strict=True)
        return [x.to(device, dtype, copy=True).requires_grad_(n not in frozen) for n, x in pairs]

    def loss(self, leaves, **options):
        options.setdefault("grad_samples", POINTS)
        return self.call(*leaves[:2], linear_bias=leaves[2], **options)

    def backward(self, loss, leaves, **options):
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return torch.autograd.grad(loss, wanted, self.grad_output.to(loss), **options)

    def gradients(self, dtype=torch.float64, device="cpu", frozen=(), **options):
        leaves = self.leaves(dtype, device, frozen)
        return self.backward(self.loss(leaves, **options), leaves)

    def logits_gradient(self):
        logits = torch.nn.functional.linear(*self.layer).requires_grad_()
        return torch.autograd.grad(self.formula(logits), logits, self.grad_output)[0]

    def through_layer(self, grad):
        hidden, weight, _ = self.layer
        return grad @ weight, grad.T @ hidden, grad.sum(0)

    def sampled(self, device="cpu", points=POINTS):
        """Return the gradients that the generator's next numbers give, and leave it as it is."""
        draws = next_draws(len(self.layer[0]), device)
        return self.through_layer(reference.sampled(self.logits_gradient(), draws, points))


def next_draws(rows, device="cpu"):
    if device == "cpu":
        with torch.random.fork_rng(devices=[]):
            return torch.rand(rows, dtype=torch.float64)
    torch.manual_seed(1)
    draws = torch.rand(rows, dtype=torch.float64, device=device)
    torch.manual_seed(1)
    return draws


def _short(tensor):
    return tensor.bfloat16().half().double()


def _layer(rows, features, classes):
    hidden, weight = torch.randn(rows, features), torch.randn(classes, features) * 2 / features**0.5
    return _short(hidden), _short(weight), _short(torch.randn(classes))


def _beside(input, value):
    """Move an argument to the input's device. Class weights and teachers get its dtype too."""
    if isinstance(value, tuple):
        return tuple(_beside(input, each) for each in value)
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(input) if value.is_floating_point() else value.to(input.device)


def _calling(function, *arguments, finish=lambda loss: loss, **fixed):
    copies = {}  # to move them again would wait for a GPU

    def call(input, weight, **options):
        if (key := f"{input.device} {input.dtype}") not in copies:
            moved = {name: _beside(input, value) for name, value in fixed.items()}
            copies[key] = [_beside(input, value) for value in arguments], moved
        rest, moved = copies[key]
        return finish(function(input, weight, *rest, **(moved | options)))

    return call


def _of_labels(target, **options):
    formula = functools.partial(loss_and_nll, target=target, **options)
    return _calling(rjm_fast.linear_rjm_loss, target, **options), lambda z: formula(z)[0]


def _log_prob_and_entropy(target, logits):
    log_p, counted = logits.log_softmax(1), target >= 0
    entropy = -(log_p.exp() * log_p.masked_fill(log_p.isinf(), 0)).sum(1)
    chosen = log_p.gather(1, target.clamp(min=0).view(len(target), -1)).view(target.shape)
    return chosen * counted, entropy * counted.view(len(target), -1).any(1)


def _of_log_prob(target, finish, **options):
    call = _calling(rjm_fast.linear_log_prob_and_entropy, target, finish=finish, **options)
    return call, lambda z: finish(_log_prob_and_entropy(target, z))


def _of_teacher(target, classes, **options):
    hidden, weight, _ = _layer(len(target), 24, classes)
    options["mask"] = target >= 0
    call = _calling(rjm_fast.linear_distillation_loss, hidden, weight, **options)
    return call, lambda z: distillation(z, hidden @ weight.T, **options)


def _of_top_k(target, classes):
    log_probs, ids = (2 * torch.randn(len(target), classes)).log_softmax(1).topk(5)
    teacher = _short(log_probs), ids.masked_fill(target[:, None] < 0, -1)
    call = _calling(rjm_fast.linear_topk_distillation_loss, *teacher, q=0.5)
    return call, lambda z: topk_distillation(z, *teacher, q=0.5)


def _with_offsets(target, classes):
    ids, values = torch.randint(classes, (len(target), 4)), _short(3 * torch.randn(len(target), 4))
    call = _calling(rjm_fast.linear_rjm_loss, target, q=0.1, logit_offsets=(ids, values))
    return call, lambda z: loss_and_nll(z.scatter_add(1, ids, values), target, q=0.1)[0]


def _cross_entropy(target, classes):
    formula = functools.partial(torch.nn.functional.cross_entropy, target=target)
    return _calling(rjm_fast.linear_cross_entropy, target), formula


def _weights(count):
    return _short(torch.rand(count) + 0.5)


def _soft(rows, classes):
    return _short((3 * torch.randn(rows, classes)).softmax(1))


# Each takes the targets, of which some are ignored, and the number of classes.
LOSSES = {
    "cross entropy": _cross_entropy,
    "rjm": lambda y, c: _of_labels(y, q=0.1, reduction="sum"),
    "by row": lambda y, c: _of_labels(y, q=0.1, reduction="none"),
    "weights": lambda y, c: _of_labels(
        y, q=0.1, weight=_weights(c), sample_weight=_weights(len(y)) * (torch.arange(len(y)) != 2)
    ),
    "capped": lambda y, c: _of_labels(
        y, q=0.2, ce_weight=0.3, logit_scale=1.5, softcap=20.0, z_loss=1e-3, normalizer=7.0
    ),
    "smoothing": lambda y, c: _of_labels(y, q=0.1, label_smoothing=0.1),
    "soft": lambda y, c: _of_labels(_soft(len(y), c), q=0.1),
    "log prob": lambda y, c: _of_log_prob(y, lambda both: both[0]),
    "entropy": lambda y, c: _of_log_prob(y, lambda both: both[0] - 0.7 * both[1]),
    "several targets": lambda y, c: _of_log_prob(
        torch.stack([y, y.roll(5)], 1), lambda both: both[0]
    ),
    "offsets": _with_offsets,
    "top-k": _of_top_k,
    "distillation": lambda y, c: _of_teacher(y, c, temperature=2.0),
    "jensen-shannon": lambda y, c: _of_teacher(y, c, jsd_beta=0.5, reduction="none"),
}
_WITH_MASKED_CLASSES = (
    "cross entropy",
    "rjm",
    "by row",
    "weights",
    "capped",
    "log prob",
    "entropy",
)


def make_case(name, rows=ROWS, features=FEATURES, classes=CLASSES):
    layer, target = _layer(rows, features, classes), torch.randint(classes // 3, (rows,)) * 3
    target[1::5] = -100
    if name in _WITH_MASKED_CLASSES:
        layer[2][1::3] = -torch.inf
    call, formula = LOSSES[name](target, classes)
    shape = formula(torch.zeros(rows, classes, dtype=torch.float64)).shape
    grad_output = _short(torch.randn(shape)) if shape else torch.tensor(-0.75, dtype=torch.float64)
    return Case(layer, call, formula, grad_output)


def convergence(estimate, exact, counts=(16, 256)):
    """Return how far the mean of so many estimates is, as a multiple of what chance explains.

    There is one figure for each count and gradient. Without a bias all are near 1.
    """
    sums, squares, found = [0.0] * len(exact), torch.zeros(len(exact)), []
    for count in range(1, max(counts) + 1):
        errors = [x.double() - y for x, y in zip(estimate(), exact, strict=True)]
        sums = [total + error for total, error in zip(sums, errors, strict=True)]
        squares += torch.stack([error.square().sum() for error in errors])
        if count in counts:
            found.append(torch.stack([total.norm() for total in sums]) / squares.sqrt())
    return torch.stack(found)


def is_unbiased(estimate, exact):
    ratios = convergence(estimate, exact)
    return bool(((ratios > 0.7) & (ratios < 1.3)).all())
