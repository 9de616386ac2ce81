"""Contexts in which a fused loss can read the wrong memory, or the right memory too late."""

import contextlib
import functools
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rjm_fast import (
    binary_rjm_loss_with_logits,
    distillation_loss,
    linear_rjm_loss,
    rjm_loss,
    rjm_loss_and_grad,
)
from rjm_fast._backends import pick, records

from ..linear.cases import make_head, unfused
from ..reference import assert_close, expect, loss_and_nll
from ..samples import OPTIONS, make_case

both_forms = pytest.mark.parametrize("head", [False, True], ids=["logits", "head"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Call:
    """One loss of either form, with every tensor that it can take."""

    def __init__(self, head, backend="auto", device="cpu", **options):
        given = {"weight": True, "sample_weight": True, **options}
        self.case = make_head((8,), 4, 20, options=given, device=device)
        hidden, matrix, bias, target, options = self.case
        self.tensors = {"input": hidden * 1, "target": target.clone()}
        self.tensors |= {name: options[name].clone() for name in ("weight", "sample_weight")}
        if head:
            self.tensors |= {"linear_weight": matrix * 1, "linear_bias": bias * 1}
        else:
            self.tensors["input"] = F.linear(hidden, matrix, bias)
        self.options = {**options, "backend": backend}
        self.function = linear_rjm_loss if head else rjm_loss

    def __call__(self):
        return self.function(**{**self.options, **self.tensors})

    def assert_right(self, loss, grad_output=0.3):
        grads = torch.autograd.grad(loss * grad_output, self.case.inputs, retain_graph=True)
        for grad, exact in zip(grads, unfused(self.case, grad_output)[1], strict=True):
            assert_close(grad, exact)


NAMES = ["input", "target", "weight", "sample_weight"]
every_tensor = pytest.mark.parametrize(
    ("head", "name"),
    [(False, name) for name in NAMES]
    + [(True, name) for name in (*NAMES, "linear_weight", "linear_bias")],
)


@every_tensor
@pytest.mark.parametrize("context", ["checkpoint", "save_on_cpu", "dispatch mode"])
def test_a_change_under_hooks_raises(head, name, context):
    call = Call(head)
    if context == "checkpoint":
        loss = checkpoint(call, use_reentrant=False)
    else:
        mode = FlopCounterMode(display=False) if "mode" in context else contextlib.nullcontext()
        with save_on_cpu(), mode:
            loss = call()
    with torch.no_grad():
        call.tensors[name].zero_()
    with pytest.raises(RuntimeError, match=f"{name} was modified by an inplace operation"):
        loss.backward()


CONVERTED = {
    "a strided target": ("target", lambda x: torch.stack([x, x], 1)[:, 1]),
    "an int32 target": ("target", torch.Tensor.int),
    "a bfloat16 sample_weight": ("sample_weight", torch.Tensor.bfloat16),
    "a float64 weight": ("weight", torch.Tensor.double),
    "q": ("q", lambda _: torch.tensor(0.5)),
    "logit_scale": ("logit_scale", lambda _: torch.tensor(2.0, dtype=torch.float64)),
    "normalizer": ("normalizer", lambda _: torch.tensor([[7]])),
}


@both_forms
@pytest.mark.parametrize("kind", CONVERTED)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, FlopCounterMode], ids=["eager", "mode"])
def test_a_change_to_what_a_checkpoint_converts_raises(head, kind, mode):
    call, (name, convert) = Call(head), CONVERTED[kind]
    call.tensors[name] = convert(call.tensors.get(name))
    with mode():
        loss = checkpoint(call, use_reentrant=False)
    call.tensors[name].fill_(1)
    with pytest.raises(RuntimeError, match=f"{name} was modified by an inplace operation"):
        loss.backward()


@both_forms
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("kind", [torch.tensor, np.float32], ids=["tensor", "numpy"])
def test_every_number_that_works_eagerly_works_compiled(head, backend, kind):
    numbers = {"label_smoothing": 0.25, "q": 0.25, "ce_weight": 0.5, "logit_scale": 2.0}
    numbers |= {"softcap": 4.0, "z_loss": 0.125, "normalizer": 3.0}
    call = Call(head, backend, **numbers)
    call.options |= {name: kind(value) for name, value in numbers.items()}
    call.options["ignore_index"] = (np.int64 if kind is np.float32 else kind)(-100)
    call.assert_right(call())
    compiled = torch.compile(call.function, backend="aot_eager", fullgraph=True)
    with torch._functorch.config.patch(donated_buffer=False):
        call.assert_right(compiled(**call.options | call.tensors))


@both_forms
def test_a_scheduled_option_keeps_its_value_for_backward(head):
    call = Call(head, q=0.2)
    call.options["q"] = torch.tensor(0.2)
    loss = call()
    call.options["q"].fill_(0.9)
    for _ in range(2):
        call.assert_right(loss)


def test_watching_for_changes_does_not_keep_the_logits():
    leaf, target, _ = make_case((8, 20))
    with saved_tensors_hooks(torch.Tensor.clone, lambda value: value):
        logits = leaf.requires_grad_() * 1
        loss = rjm_loss(logits, target)
    storage = torch.multiprocessing.reductions.StorageWeakRef(logits.untyped_storage())
    del logits
    assert storage.expired()
    loss.backward()
    assert_close(leaf.grad, expect(leaf, target).grad)


def _stepped(value):
    return torch.stack([value, torch.zeros_like(value)], -1)[..., 0]


@both_forms
@pytest.mark.parametrize("probabilities", [False, True])
def test_hooks_may_change_the_strides(backend, head, probabilities):
    call = Call(head, backend.name, backend.device, probabilities=probabilities)
    with saved_tensors_hooks(torch.Tensor.detach, _stepped):
        loss = call()
    call.assert_right(loss)


@both_forms
def test_hooks_that_change_the_dtype_are_refused(head):
    with saved_tensors_hooks(lambda x: x.half() if x.dim() == 1 else x.detach(), lambda x: x):
        loss = Call(head)()
    with pytest.raises(RuntimeError, match="must still be"):
        loss.backward()


@both_forms
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_autograd_over_an_eager_loss(head, compiler):
    if head and compiler == "inductor":
        compiler = "eager"
    for _ in range(3):
        call = Call(head)
        loss = call() * 0.3
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=compiler)):
            loss.backward()
        for tensor, exact in zip(call.case.inputs, unfused(call.case, 0.3)[1], strict=True):
            assert_close(tensor.grad, exact)


@both_forms
@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_may_be_recomputed_under_another_mode(head, counted):
    call = Call(head)
    modes = {counted: FlopCounterMode(display=False)}
    with modes.get("forward", contextlib.nullcontext()):
        loss = checkpoint(call, use_reentrant=False)
    with modes.get("backward", contextlib.nullcontext()):
        call.assert_right(loss)


@both_forms
def test_a_checkpoint_is_recomputed_while_another_thread_compiles(head):
    compiling, done = threading.Event(), threading.Event()

    def slow_compiler(graph, _):
        compiling.set()
        done.wait(60)
        return graph

    call = Call(head)
    loss = checkpoint(call, use_reentrant=False)
    compiled = torch.compile(lambda x: x + 1, backend=slow_compiler)
    thread = threading.Thread(target=compiled, args=(torch.ones(1),))
    thread.start()
    try:
        assert compiling.wait(60)
        call.assert_right(loss)
    finally:
        done.set()
        thread.join()


@every_tensor
@pytest.mark.parametrize("size", [0, 12])
def test_freed_or_shrunk_storage_is_named(head, name, size):
    call = Call(head)
    call.tensors[name] = call.tensors[name][:]
    if head:  # which reads them again only where it has kept nothing
        call.options |= {"reduction": "none", "max_scratch_bytes": 300}
    first, second = call().sum(), call().sum()
    second.backward(retain_graph=True)
    call.tensors[name].untyped_storage().resize_(size)
    for use in (call, second.backward, first.backward):
        with pytest.raises(RuntimeError, match=f"^{name} needs .* bytes of storage"):
            use()


def test_the_single_step_names_a_freed_output():
    logits, target, _ = make_case((8, 20))
    out = torch.empty_like(logits)
    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out needs 640 bytes"):
        rjm_loss_and_grad(logits, target, out=out)


@both_forms
def test_changes_behind_autograds_back_reach_no_kernel(head):
    call = Call(head, reduction="none")
    loss = call().sum()
    call.tensors["target"].data[0] = 2**33
    with pytest.raises(IndexError, match="out of bounds"):
        loss.backward(retain_graph=True)
    call.tensors["target"].data = torch.zeros(3, dtype=torch.long)
    with pytest.raises(RuntimeError, match="must still be as forward saw it: target"):
        loss.backward()


@pytest.mark.parametrize("sharing", ["compiled", "list", "closure"])
def test_inplace_backward_spares_logits_that_others_keep_unseen(sharing):
    hidden, matrix, bias, target, _ = make_head()

    def penalty(logits):
        return logits.logsumexp(-1).square().mean()

    def model(hidden):
        logits = F.linear(hidden, matrix.to(hidden), bias.to(hidden))
        return logits, penalty(logits)

    if sharing == "compiled":
        logits, other = torch.compile(model, backend="aot_eager")(hidden)
    else:
        logits = F.linear(hidden, matrix, bias)
        arguments = [[logits]] if sharing == "list" else []
        other = checkpoint(lambda *_: penalty(logits), *arguments, use_reentrant=False)
    loss = rjm_loss(logits.view(21, -1), target.view(-1), inplace_backward=True) + other
    exact_logits, exact = model(hidden.double())
    exact = exact + loss_and_nll(exact_logits.view(21, -1), target.view(-1))[0]
    assert_close(*(torch.autograd.grad(each, hidden)[0] for each in (loss, exact)))


def test_a_weightless_row_has_no_gradient_for_an_infinite_grad_output(backend):
    logits, target, _ = make_case((4, 9), device=backend.device)
    weights = torch.tensor([0.0, 1, 0, 1], device=backend.device)

    def loss(values):
        return backend.loss(values, target, sample_weight=weights) * torch.inf

    for grad in (
        torch.func.grad(loss)(logits),
        *torch.autograd.grad(loss(logits.requires_grad_()), logits),
    ):
        assert not grad[::2].any()


PRODUCERS = {
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0],
    "inverse": torch.linalg.inv,
    "unsafe chunk": lambda x: x.tanh().unsafe_chunk(2)[0],
    "unsafe view": lambda x: torch.ops.aten._unsafe_view(x.exp(), (4, 16)),
    "changed in place": lambda x: x.softmax(1).detach().add_(x),
    "product": lambda x: (x[None] @ x).squeeze(0),
    "linear, then in place": lambda x: F.linear(x, x, x[0]).mul_(2).view(4, 16),
    "cast": lambda x: (x @ x).double()[:, :5],
    "convolution": lambda x: F.conv1d(x[None], x[:, :, None]),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_inplace_backward_overwrites_only_what_a_known_producer_made(name):
    leaf = (torch.randn(8, 8) + 4 * torch.eye(8)).div(4).requires_grad_()
    exact = PRODUCERS[name](leaf.double())
    target = torch.zeros(exact.shape[:1] + exact.shape[2:], dtype=torch.long)
    logits = PRODUCERS[name](leaf)
    before = logits.detach().clone()
    rjm_loss(logits, target, inplace_backward=True).backward()
    assert_close(leaf.grad, torch.autograd.grad(loss_and_nll(exact, target)[0], leaf)[0].double())
    assert torch.equal(logits, before) == (list(PRODUCERS).index(name) < 5)


@pytest.mark.parametrize("name", ["inplace_backward", "return_stats"])
def test_a_flag_is_no_string(name):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be .*False.*, got 'False'"):
        rjm_loss(torch.ones(1, 2), torch.tensor([0]), **{name: "False"})


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
def test_the_head_under_jit_trace_and_with_a_tangent():
    case = make_head(options=OPTIONS["weight"])

    matrix = case.matrix.detach()

    def loss(hidden):
        return linear_rjm_loss(hidden, matrix, case.target, **case.options)

    case.bias.detach().zero_()
    exact_loss, (exact, *_), *_ = unfused(case)
    traced = torch.jit.trace(loss, torch.ones_like(case.hidden))(case.hidden)
    assert_close(traced, exact_loss)
    assert_close(torch.autograd.grad(traced, case.hidden)[0], exact)
    with forward_ad.dual_level():
        dual = loss(forward_ad.make_dual(case.hidden.detach(), exact.float()))
        assert_close(forward_ad.unpack_dual(dual).tangent, exact.square().sum())


@both_forms
def test_of_programs_exported_with_the_fallback_only_the_single_step_needs_the_package(head):
    case = make_head((6,))
    case.bias.detach().zero_()

    class Program(torch.nn.Module):
        def forward(self, hidden, matrix):
            if head:
                return linear_rjm_loss(hidden, matrix, case.target, backend="torch")
            return rjm_loss_and_grad(hidden @ matrix.t(), case.target, backend="torch")[1] @ matrix

    program = torch.export.export(Program(), (case.hidden.detach(), case.matrix.detach()))
    modules = program.graph_module.modules()
    targets = [str(node.target) for each in modules for node in each.graph.nodes]
    assert any("rjm_fast" in target for target in targets) is not head
    loss, (grad, *_), *_ = unfused(case)
    assert_close(program.module()(case.hidden, case.matrix), loss if head else grad)


@pytest.mark.parametrize("name", ["rjm", "distillation", "head"])
def test_an_ignored_rows_weight_gets_zero_for_an_infinite_grad_output(name):
    logits, target = torch.randn(3, 5), torch.full((3,), -100)
    weights = torch.ones(3, requires_grad=True)
    loss = {
        "rjm": functools.partial(rjm_loss, logits, target),
        "distillation": functools.partial(distillation_loss, logits, -logits, mask=target >= 0),
        "head": functools.partial(linear_rjm_loss, logits, torch.eye(5), target),
    }[name]
    (loss(sample_weight=weights, reduction="sum") / 0).backward()
    assert weights.grad.tolist() == [0, 0, 0]


def _saved_bytes(loss):
    saved = (x for x in loss.grad_fn.saved_tensors if x is not None and x.is_floating_point())
    return sum(x.untyped_storage().nbytes() for x in saved)


@pytest.mark.parametrize("part", [np.s_[:, -1], np.s_[0]], ids=["strided", "contiguous"])
def test_a_loss_on_a_few_positions_keeps_no_more_than_their_logits(part):
    leaf, target = torch.randn(8, 8, 5, requires_grad=True), torch.randint(5, (8,))
    loss = rjm_loss((leaf * 1)[part], target, reduction="none")
    assert _saved_bytes(loss) == leaf[part].nbytes
    loss.sum().backward()
    assert_close(leaf.grad[part], expect(leaf[part], target, reduction="sum").grad)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_second_backward_through_a_head_gives_the_same_bits(rows):
    case = make_head((rows,), 4, 9)
    loss = 0.3 * linear_rjm_loss(case.hidden, case.matrix, case.target, linear_bias=case.bias)
    first = [x.clone() for x in torch.autograd.grad(loss, case.inputs, retain_graph=True)]
    for grad in torch.autograd.grad(loss, case.inputs, retain_graph=True):
        grad.zero_()
    assert all(map(torch.equal, first, torch.autograd.grad(loss, case.inputs)))


def test_the_binary_losss_two_routes_save_the_same():
    logits, target = torch.randn(4, 5, requires_grad=True), torch.rand(4, 5)
    with FlopCounterMode(display=False):
        loss = checkpoint(binary_rjm_loss_with_logits, logits, target, use_reentrant=False)
    exact = target * (1 - logits.double().sigmoid().sqrt())
    exact = (exact + (1 - target) * (1 - (-logits.double()).sigmoid().sqrt())).mean()
    assert_close(*(torch.autograd.grad(each, logits)[0] for each in (loss, exact)))


def test_a_launch_owns_its_table_of_strides(monkeypatch):
    """Another thread can empty the cache while the kernel reads the table."""
    tables, table_of = [], records._layout_table.__wrapped__

    def uncached(layout):
        tables.append(weakref.ref(table := table_of(layout)))
        return table

    monkeypatch.setattr(records, "_layout_table", uncached)
    alive = []
    module = pick("cpu", torch.device("cpu"))._module
    monkeypatch.setattr(module, "launch_binary", lambda *_: alive.append(tables[0]()))
    binary_rjm_loss_with_logits(torch.ones(2), torch.ones(2), backend="cpu")
    assert alive[0] is not None


@pytest.mark.parametrize("traced", [False, True])
def test_a_teacher_from_inference_mode_with_learned_weights(traced):
    student, weights = torch.randn(3, 5), torch.ones(3, requires_grad=True)
    with torch.inference_mode():
        teacher = torch.randn(3, 5)
    with FlopCounterMode(display=False) if traced else contextlib.nullcontext():
        distillation_loss(student, teacher, sample_weight=weights, reduction="sum").backward()
    log_p, log_y = (x.double().log_softmax(1) for x in (student, teacher))
    assert_close(weights.grad, F.kl_div(log_p, log_y, reduction="none", log_target=True).sum(1))


@both_forms
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("context", [contextlib.nullcontext, save_on_cpu, FlopCounterMode])
def test_the_statistics_are_the_users_to_change(head, probabilities, context):
    call = Call(head, probabilities=probabilities)
    call.options["return_stats"] = "all"
    with context():
        loss, stats = call()
    for values in stats:
        values.zero_()
    call.assert_right(loss)


@both_forms
def test_a_loss_that_gets_no_gradient_gives_none(head):
    class Discard(torch.autograd.Function):
        forward = staticmethod(lambda ctx, loss: loss.clone())
        backward = staticmethod(lambda ctx, grad_output: None)

    call = Call(head)
    loss = Discard.apply(call())
    assert torch.autograd.grad(loss, call.tensors["input"], allow_unused=True) == (None,)
