"""Holds a backend to float64 on this machine, for ``rjm-fast check``."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import binary_rjm_loss_with_logits, distillation_loss, rjm_loss

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SHAPES = ((67, 10), (5, 1003), (2, 50257), (2, 21, 6, 7))
_EVERY_OPTION = {
    "label_smoothing": 0.1,
    "q": 0.3,
    "ce_weight": 0.1,
    "logit_scale": 0.8,
    "softcap": 20.0,
    "z_loss": 1e-3,
}
_GRAD_OUTPUT = 48.0


class Finding(NamedTuple):
    case: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


def _definition(
    logits: Tensor,
    given: Tensor,
    denominator: Tensor,
    weight: Tensor,
    label_smoothing: float = 0.0,
    q: float = 0.5,
    ce_weight: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    x = logit_scale * logits.movedim(1, -1)
    if softcap is not None:
        x = softcap * torch.tanh(x / softcap)
    log_p = x.log_softmax(-1)
    shares = weight * ((1 - label_smoothing) * given + label_smoothing / x.shape[-1])
    terms = (1 - torch.exp(q * log_p)) / (2 * q) - ce_weight * log_p
    rows = (shares * terms).sum(-1) + z_loss * x.logsumexp(-1) ** 2
    return rows[given.sum(-1) > 0].sum() / denominator


def _binary_definition(target: Tensor, logits: Tensor) -> Tensor:
    misses = 1 - logits.sigmoid().sqrt(), 1 - (-logits).sigmoid().sqrt()
    return (target * misses[0] + (1 - target) * misses[1]).mean()


def _distillation_definition(teacher: Tensor, logits: Tensor) -> Tensor:
    return 2 * (logits.softmax(1).sqrt() - teacher.softmax(1).sqrt()).square().sum(1).mean()


def _binary(target: Tensor, backend: str, logits: Tensor) -> Tensor:
    return binary_rjm_loss_with_logits(logits, target, backend=backend)


def _distillation(teacher: Tensor, backend: str, logits: Tensor) -> Tensor:
    return distillation_loss(logits, teacher, q=0.5, backend=backend)


_OTHER_LOSSES = {
    "binary": (_binary, _binary_definition),
    "distillation": (_distillation, _distillation_definition),
}


def _compare(case: str, actual: Tensor, exact: Tensor) -> Finding:
    def error_of(values: Tensor) -> float:
        error = float((values.detach().cpu().double() - exact).norm() / exact.norm())
        return math.inf if math.isnan(error) else error

    bound = {torch.float32: 1e-5, torch.float64: 1e-12}.get(actual.dtype)
    return Finding(case, error_of(actual), bound or 2 * error_of(exact.to(actual.dtype)))


def _findings_of(
    form: str, logits: Tensor, device: torch.device, ours: Any, definition: Any
) -> Iterator[Finding]:
    exact_logits = logits.double().detach().requires_grad_()
    exact_loss = definition(exact_logits)
    (exact_grad,) = torch.autograd.grad(exact_loss * _GRAD_OUTPUT, exact_logits)
    leaf = logits.detach().to(device).requires_grad_()
    loss = ours(leaf)
    (grad,) = torch.autograd.grad(loss * _GRAD_OUTPUT, leaf)

    sizes, dtype = " x ".join(map(str, logits.shape)), str(logits.dtype).removeprefix("torch.")
    yield _compare(f"{sizes}, {dtype}, {form}: loss", loss, exact_loss.detach())
    yield _compare(f"{sizes}, {dtype}, {form}: gradient", grad, exact_grad)


def findings(
    backend: str, device: torch.device, dtypes: Sequence[torch.dtype] = DTYPES
) -> Iterator[Finding]:
    """Yield the relative error of the loss and of the gradient, for each of a set of cases."""
    generator = torch.Generator().manual_seed(0)
    forms = ("default", "every option", "probabilities")
    for shape, dtype, form in itertools.product(_SHAPES, dtypes, forms):
        classes = shape[1]
        logits = (2 * torch.randn(shape, generator=generator)).to(dtype)
        options: dict[str, Any] = _EVERY_OPTION if form == "every option" else {}
        weight = torch.rand(classes, generator=generator) + 0.5 if options else None
        exact_weight = torch.ones(classes).double() if weight is None else weight.double()
        if form == "probabilities":
            target = torch.randn(shape, generator=generator).softmax(1)
            given = target.movedim(1, -1).double()
            denominator = torch.tensor(given[..., 0].numel())
        else:
            target = torch.randint(classes, shape[:1] + shape[2:], generator=generator)
            target.view(-1)[1::4] = -100
            given = (target.unsqueeze(-1) == torch.arange(classes)).double()
            denominator = (given * exact_weight).sum()

        placed = {
            "target": target.to(device),
            "weight": None if weight is None else weight.to(device),
        }
        ours = functools.partial(rjm_loss, **placed, backend=backend, **options)
        exact = {"given": given, "denominator": denominator, "weight": exact_weight, **options}
        yield from _findings_of(form, logits, device, ours, functools.partial(_definition, **exact))

    if backend == "cuda":  # it has no kernel for the others
        return
    for (form, (loss, definition)), shape, dtype in itertools.product(
        _OTHER_LOSSES.items(), _SHAPES[:3:2], dtypes
    ):
        logits = (2 * torch.randn(shape, generator=generator)).to(dtype)
        other = torch.rand(shape, generator=generator).to(dtype)
        ours = functools.partial(loss, other.to(device), backend)
        exact_of = functools.partial(definition, other.double())
        yield from _findings_of(form, logits, device, ours, exact_of)
