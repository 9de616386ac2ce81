"""Inputs for the linear head, and its float64 reference."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from rjm_fast import linear_rjm_loss
from rjm_fast._losses.loss import NO_EXTRAS
from rjm_fast._ops.form import Call
from rjm_fast._ops.options import defaults

from ..reference import assert_close, loss_and_nll, relative_error
from ..samples import make_case

SMALL_CHUNKS = 2000  # bytes: a few rows of the default case


class HeadCase(NamedTuple):
    hidden: torch.Tensor
    matrix: torch.Tensor
    bias: torch.Tensor
    target: torch.Tensor
    options: dict

    @property
    def inputs(self):
        return self[:3]


def make_head(
    positions=(3, 7), features=8, classes=50, dtype=torch.float32, options=None, device="cpu"
):
    generator = torch.Generator().manual_seed(1)
    shapes = [(*positions, features), (classes, features), (classes,)]
    inputs = [torch.randn(shape, generator=generator) * features**-0.25 for shape in shapes]
    rows = torch.Size(positions).numel()
    _, target, options = make_case((rows, classes), dtype, options, device)
    target = target.view((*positions, *target.shape[1:]))
    if "sample_weight" in options:
        options["sample_weight"] = options["sample_weight"].view(positions)
    return HeadCase(*(x.to(device, dtype).requires_grad_() for x in inputs), target, options)


def unfused(case, grad_output=1.0, dtype=torch.float64):
    """Return the loss, the gradients, the nll and the logits, with the products in `dtype`."""
    device = "cpu" if dtype is torch.float64 else case.hidden.device  # its own products' error
    inputs = [x.detach().to(device, dtype).requires_grad_() for x in case.inputs]
    logits = F.linear(*inputs).cpu()
    positions, classes = logits.shape[:-1], logits.shape[-1]
    target = case.target.cpu()
    target = target.reshape(-1, classes) if target.is_floating_point() else target.reshape(-1)
    wide = logits.reshape(-1, classes).to(torch.promote_types(dtype, torch.float32))
    options = dict(case.options)
    if "sample_weight" in options:
        options["sample_weight"] = options["sample_weight"].flatten()
    loss, nll = loss_and_nll(wide, target, **options)
    loss = loss.view(positions) if loss.dim() else loss
    scale = grad_output.cpu() if isinstance(grad_output, torch.Tensor) else grad_output
    grads = torch.autograd.grad((loss * scale).sum(), inputs)
    return loss.detach(), grads, nll.detach().view(positions), logits.detach()


def assert_as_good_as_unfused(grads, case, grad_output, dtype):
    exact, plain = unfused(case, grad_output)[1], unfused(case, grad_output, dtype)[1]
    for grad, exact_grad, plain_grad in zip(grads, exact, plain, strict=False):
        assert relative_error(grad, exact_grad) <= 2 * relative_error(plain_grad, exact_grad)


def fused(case, backend="auto", **options):
    options = {"max_scratch_bytes": SMALL_CHUNKS, **case.options, **options}
    return linear_rjm_loss(
        case.hidden, case.matrix, case.target, linear_bias=case.bias, backend=backend, **options
    )


def gradients(loss, case, grad_output=1.0):
    return torch.autograd.grad((loss * grad_output).sum(), case.inputs, retain_graph=True)


def assert_right(loss, case, grad_output=0.3):
    exact_loss, exact_grads, *_ = unfused(case, grad_output)
    assert_close(loss, exact_loss, "loss")
    grads = gradients(loss, case, grad_output)
    for name, grad, exact in zip(case._fields, grads, exact_grads, strict=False):
        assert_close(grad, exact, name)
    return grads


def default_call(extras=NO_EXTRAS, **settings):
    """Return a call of the RJM head as its form has settled it, for tests that start there."""
    options = defaults("head") | {"reduce": True, "autocast_dtype": None, "predict_ignored": True}
    return Call(options | {"skip_ignored": False} | settings, "auto", extras)
