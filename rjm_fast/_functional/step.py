"""A loss and its gradient in one step, without autograd."""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends.interface import Launch
from .._base import checks, storage
from .._base.layout import in_dtype, real_dtype
from .._losses.loss import Result
from .._ops import routes
from .._ops.autograd import Fused
from .._ops.form import Backward, Call
from .._ops.on_logits import OnLogits
from .._ops.options import read_tensors, tensors_among
from .._ops.schema import on_device


@torch.no_grad()
def step(
    fused: Fused, call: Call, tensors: dict[str, Tensor], scale: float | Tensor, out: Tensor | None
) -> tuple[Result, Tensor]:
    """Return the result, and `scale` times the gradient of its loss."""
    input, given = tensors["input"], tensors | tensors_among(call.options)
    route = routes.forward_route(
        "step" if call.shard is None else "sharded", given, call.backend, ()
    )
    if out is not None:
        checks.check_out(out, tensors)
    checks.check_float("input", input)
    if isinstance(scale, Tensor) or route == routes.OPERATOR:
        scale = in_dtype(on_device(scale, input.device), real_dtype(input.dtype))
    if route == routes.FORMULA:
        result, grad = _by_formula(fused, call, tensors, scale)
    elif route == routes.OPERATOR:
        result, grad = _by_operator(fused, call, tensors, scale)
    else:
        result, grad = _by_kernel(fused, call, tensors, scale, out)
    return result, grad if out is None or grad is out else out.copy_(grad)


def _by_kernel(
    fused: Fused, call: Call, tensors: dict[str, Tensor], scale: float | Tensor, out: Tensor | None
) -> tuple[Result, Tensor]:
    form, input = fused.form, tensors["input"]
    assert isinstance(form, OnLogits)
    call.options = read_tensors(call.options, input.device)
    problem, layout = form.check(call, tensors)
    backend = form.pick(call, input.device)
    if out is None or not storage.is_readable("out", out):  # a subclass without memory gets a copy
        grad, out = backend.empty_like(problem.logits), None
    else:
        grad = problem.logits if out is input else layout.by_class(out)
    problem.weighting.grad_output = scale
    result = problem.new_result(call.extras, layout.positions, backend.needs_state)
    backend.run(Launch(problem, result, grad))
    if out is None or grad.data_ptr() != out.data_ptr():
        return result, layout.as_given(grad)
    torch.autograd.graph.increment_version(out)  # a kernel wrote behind autograd's back
    return result, out


def _by_operator(
    fused: Fused, call: Call, tensors: dict[str, Tensor], scale: float | Tensor
) -> tuple[Result, Tensor]:
    assert isinstance(scale, Tensor)
    call.options["may_guess"] = False
    result = fused.operators.call_forward(call, tensors)
    backward = Backward(["input"], scale, None, result.state, result.prediction, {})
    return result, fused.operators.call_backward(call, tensors, backward)["input"]


def _by_formula(
    fused: Fused, call: Call, tensors: dict[str, Tensor], scale: float | Tensor
) -> tuple[Result, Tensor]:
    def scaled_loss(input: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        found = checks.given(**fused.by_formula(call, tensors | {"input": input})._asdict())
        return found["loss"].sum() * scale, found

    with torch.inference_mode(False):  # in which some versions of torch give zeros
        grad, found = torch.func.grad(scaled_loss, has_aux=True)(tensors["input"])
    return Result(**found), grad
