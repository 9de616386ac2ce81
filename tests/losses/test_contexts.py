"""Both losses under autocast, checkpointing, torch.compile and torch.export."""

import io
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rjm_fast import binary_rjm_loss_with_logits, distillation_loss
from rjm_fast._backends.interface import Stage

from ..reference import assert_close
from . import reference


class Case(NamedTuple):
    """Functions of the logits, a tensor like them, and a 0-d tensor that a schedule changes."""

    ours: Callable
    exact: Callable

    def check(self, function, device, batch=3, dtype=torch.float32, scheduled=0.25):
        z, other = torch.randn(batch, 4, 7, device=device), torch.rand(batch, 4, 7, device=device)
        z, scheduled = z.to(dtype).requires_grad_(), torch.tensor(scheduled, device=device)
        wide = z.detach().cpu().double().requires_grad_()
        loss, exact = function(z, other, scheduled), self.exact(wide, other.cpu(), scheduled.cpu())
        assert_close(loss, exact, "loss")
        grad, slope = (
            torch.autograd.grad(3 * y.sum(), x)[0] for x, y in ((z, loss), (wide, exact))
        )
        assert_close(grad, slope, "gradient")


def _distillation(function):
    return lambda z, t, q, **more: function(z, t, q=q, dim=-1, mask=t[..., 0] > 0.2, **more)


def _jensen_shannon(function):
    options = {"jsd_beta": 0.3, "temperature": 2.0, "dim": 1, "reduction": "none"}
    return lambda z, t, w, **more: function(z, t, sample_weight=w * t[:, 0], **options, **more)


def _exact_binary(z, y, pos_weight):
    y = y.double()
    return pos_weight * y * (1 - z.sigmoid().sqrt()) + (1 - y) * (1 - (-z).sigmoid().sqrt())


CASES = {
    "distillation": Case(_distillation(distillation_loss), _distillation(reference.distillation)),
    "jensen-shannon": Case(*map(_jensen_shannon, (distillation_loss, reference.distillation))),
    "binary": Case(
        lambda z, y, w, **more: binary_rjm_loss_with_logits(z, y, pos_weight=w, **more),
        lambda *given: _exact_binary(*given).mean(),
    ),
    "binary-unreduced": Case(
        lambda z, y, w, **more: binary_rjm_loss_with_logits(
            z.mT, y.mT, reduction="none", pos_weight=w, **more
        ),
        lambda *given: _exact_binary(*given).mT,
    ),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    torch.compiler.reset()
    return request.param


@pytest.fixture
def function(case, backend):
    name = backend.name
    if name == "torch":  # traced, the fallback is plain operations, which launch nothing
        case.check(lambda *given: case.ours(*given, backend=name), backend.device)
    return lambda z, other, scheduled: case.ours(z, other, scheduled, backend=name)


def test_autocast(case, backend, function):
    with torch.autocast(backend.device, torch.bfloat16):
        for dtype in (torch.bfloat16, torch.float32):
            case.check(function, backend.device, dtype=dtype)


def test_checkpointing_and_a_change_before_backward(case, backend, function):
    def checkpointed(*given):
        return checkpoint(function, *given, use_reentrant=False)

    case.check(checkpointed, backend.device)
    z, other = torch.rand(2, 3, 4, 7, device=backend.device)
    for each in (function, checkpointed):
        loss = each(z.detach().requires_grad_(), other, z.new_tensor(0.5))
        other.mul_(0.5)
        with pytest.raises(RuntimeError, match=r"in-?\s?place"):
            loss.sum().backward()


def test_one_compiled_graph_serves_every_batch_size_and_schedule(case, backend, function):
    # Tracing the backward of the fallback's many operations, with symbolic sizes, takes 10 s.
    compiler = "eager" if backend.name == "torch" else "aot_eager"
    compiled = torch.compile(function, backend=compiler, fullgraph=True, dynamic=True)
    case.check(compiled, backend.device)
    with torch.compiler.set_stance("fail_on_recompile"):
        case.check(compiled, backend.device, batch=9, scheduled=1.0)


@pytest.mark.hardware
def test_an_exported_program_is_stored_and_trains(case, backend, function):
    class Loss(torch.nn.Module):
        def forward(self, z, other, scheduled):
            return function(z, other, scheduled)

    with torch.device(backend.device):
        example = torch.randn(3, 4, 7), torch.rand(3, 4, 7), torch.tensor(0.5)
    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Loss(), example, dynamic_shapes=(batch, batch, None))
    torch.export.save(program, file := io.BytesIO())
    case.check(torch.export.load(file).module(), backend.device, batch=5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distillation", "binary-unreduced"])
def test_inductor(name):
    CASES[name].check(torch.compile(CASES[name].ours, fullgraph=True), "cpu")


@pytest.mark.parametrize("name", ["distillation", "binary"])
def test_a_repeated_step_is_one_launch(backend, name):
    for _ in range(3):
        backend.launches.clear()
        CASES[name].check(lambda *x: CASES[name].ours(*x, backend=backend.name), backend.device)
    assert backend.launches == [Stage.STEP] or backend.device != "cpu"
