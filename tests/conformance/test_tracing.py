"""Every public backend under torch.compile, torch.export and other tracers."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rjm_fast
from rjm_fast._functional.calls import RJM
from rjm_fast._ops.options import TABLE, checked

from ..reference import assert_close, expect
from ..samples import LAYOUTS, OPTIONS, make_case
from ..subjects.subject import assert_same


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def traced(backend):
    """The backend's name. A traced fallback is plain torch operations, which launch nothing."""
    if backend.name == "torch":
        backend.loss(*make_case((2, 3))[:2])
    return backend.name


def compile_whole(function, **settings):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **settings)


@pytest.mark.parametrize("name", ["default", "none", "everything", "everything_probabilities"])
@pytest.mark.hardware
def test_opcheck(backend, name):
    logits, target, options = make_case((3, 5, 2), torch.float32, OPTIONS[name], backend.device)
    tensors = {"input": LAYOUTS["classes_last"](logits), "target": target}
    tensors["weight"] = options.pop("weight", None)
    tensors["sample_weight"] = torch.rand(3, 2, device=backend.device)
    values = {name: TABLE[name].default for name in RJM.form.loss.options}
    options = checked(**{"reduction": "mean", **values, **options})
    forward, backward = RJM.operators.forward, RJM.operators.backward
    flags = dict.fromkeys(("stats", "entropy", "row_loss", "may_guess"), True)
    named = forward.schema.arguments(tensors, options, {"backend": backend.name, **flags})
    loss, state, _, pivots, *_ = forward.plain(**named)
    saved = {"state": state, "pivots": pivots, "grad_output": torch.rand_like(loss)}
    given = backward.schema.arguments(tensors, options, {"backend": backend.name, **saved})
    torch.library.opcheck(backward.plain, (), given)
    named["input"].requires_grad_()
    torch.library.opcheck(forward.plain, (), named)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_batch_size_and_schedule(backend, traced):
    criterion = rjm_fast.RJMLoss(label_smoothing=0.1, backend=traced, inplace_backward=True)

    def loss(values, target, q, count):
        criterion_value = criterion(values * 1, target, normalizer=count)
        return criterion_value + rjm_fast.rjm_loss(values, target, q=q, ce_weight=q, backend=traced)

    compiled = compile_whole(loss, dynamic=True)
    for rows, q in ((7, 0.5), (12, 0.25), (33, 0.75)):
        logits, target, _ = make_case((rows, 9), device=backend.device)
        value = compiled(logits.requires_grad_(), target, torch.tensor(q).to(logits), rows + 40)
        (value * 3).backward()
        first = expect(logits, target, 3, label_smoothing=0.1, normalizer=rows + 40)
        second = expect(logits, target, 3, q=q, ce_weight=q)
        assert_close(value, first.loss + second.loss)
        assert_close(logits.grad, first.grad + second.grad)


@pytest.mark.parametrize("name", ["none", "weighted_tokens", "everything_probabilities"])
def test_compiled_options_and_statistics(backend, traced, name):
    logits, target, options = make_case((2, 5, 3, 4), torch.bfloat16, OPTIONS[name], backend.device)
    compiled = compile_whole(rjm_fast.rjm_loss)
    logits.requires_grad_()
    loss, stats = compiled(logits, target, return_stats="all", backend=traced, **options)
    (loss * 3).sum().backward()
    expected = expect(logits, target, 3, **options)
    assert_close(loss, expected.loss)
    assert_close(logits.grad, expected.grad)
    assert_close(stats.nll, expected.nll)
    assert_close(stats.entropy, expected.entropy)
    assert torch.equal(stats.prediction.cpu(), expected.prediction)


@pytest.mark.hardware
def test_inductor_matches_eager(backend, traced):
    if backend.name == "torch":
        pytest.skip("the other backends cover the operators, and compiling the formula is slow")
    logits, target, _ = make_case((2, 9, 6), device=backend.device)

    def loss(values):
        return rjm_fast.rjm_loss(values.transpose(1, 2)[:, :, :-1], target[:, 1:], backend=traced)

    values = logits.transpose(1, 2).contiguous().requires_grad_()
    eager, compiled = loss(values), torch.compile(loss, fullgraph=True)(values)
    assert_same(compiled, eager)
    assert_same(*(torch.autograd.grad(each * 0.3, values)[0] for each in (compiled, eager)))


def test_the_single_step_compiles(backend):
    logits, target, _ = make_case((7, 9), device=backend.device)
    expected = expect(logits, target, 3)
    compiled = compile_whole(rjm_fast.rjm_loss_and_grad)
    loss, _ = compiled(logits, target, grad_scale=3, out=logits, backend=backend.name)
    assert_close(loss, expected.loss)
    assert_close(logits, expected.grad)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.hardware
def test_export_saves_and_loads(backend, traced, strict):
    weight = torch.rand(9, device=backend.device)
    rows = torch.export.Dim("rows")
    program = torch.export.export(
        rjm_fast.RJMLoss(weight, backend=traced),
        make_case((7, 9), device=backend.device)[:2],
        dynamic_shapes=({0: rows}, {0: rows}),
        strict=strict,
    )
    assert ("rjm_fast" in program.graph_module.code) == (traced != "torch")
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    logits, target, _ = make_case((20, 9), device=backend.device, seed=1)
    loss = torch.export.load(file).module()(logits.requires_grad_(), target)
    loss.backward()
    assert_close(loss, expect(logits, target, weight=weight).loss)
    assert_close(logits.grad, expect(logits, target, weight=weight).grad)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "jit"])
def test_tracers_of_real_tensors_record_the_loss(backend, traced, tracer):
    def loss(values, target):
        return rjm_fast.rjm_loss(values, target, backend=traced)

    example = make_case((7, 9), device=backend.device)[:2]
    if tracer == "jit":
        recorded = torch.jit.trace(loss, example)
    else:
        recorded = make_fx(loss, pre_dispatch=tracer == "pre_dispatch")(*example)
    logits, target, _ = make_case((7, 9), device=backend.device, seed=1)
    assert_close(recorded(logits, target), expect(logits, target).loss)


def test_an_exported_program_does_not_drop_a_targets_gradient():
    logits, target, _ = make_case((7, 9), options=OPTIONS["probabilities"])
    program = torch.export.export(rjm_fast.RJMLoss(), (logits, target)).module()
    with pytest.raises(RuntimeError, match="trace it again"):
        program(logits, target.requires_grad_()).backward()
