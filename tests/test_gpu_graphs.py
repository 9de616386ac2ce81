"""Options that are tensors, in a compiled step that a CUDA graph may replay."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from .every_loss import HEADS, LOSSES, gradients, make_batch
from .syncs import sync_debug_mode

pytestmark = pytest.mark.gpu

READ_BY_KERNELS = [
    *(
        (name, option)
        for name in ("rjm", "rjm_head")
        for option in ("q", "normalizer", "ce_weight")
    ),
    *(
        (name, option)
        for name in ("distillation", "distillation_head")
        for option in ("q", "normalizer")
    ),
    ("binary", "weight"),
    ("binary", "pos_weight"),
]
READ_ON_THE_HOST = [
    *((name, "logit_scale") for name in LOSSES if name not in ("binary", "distillation")),
    *((name, "temperature") for name in ("distillation", "distillation_head")),
    ("rjm", "label_smoothing"),
    ("rjm_head", "z_loss"),
]
held_anywhere = pytest.mark.parametrize("holder", ["cuda", "cpu"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class GraphRules(TorchDispatchMode):
    """Sees our operators as a tracer does, and holds those that a graph may take to its rules."""

    def __init__(self):
        super().__init__()
        self.taken, self.left_out = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace != "rjm_fast":
            return func(*args, **kwargs)
        if torch.Tag.cudagraph_unsafe in func.tags:
            self.left_out.append(func)
            return func(*args, **kwargs)
        self.taken.append(func)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        assert all(x.is_cuda for x in tensors), f"a graph would replay {func}'s first CPU value"
        with sync_debug_mode("error"):
            return func(*args, **kwargs)


def traced_step(loss, batch, **options):
    gradients(loss.ours(batch), batch)  # the backend's trial
    with GraphRules() as rules:
        value = loss.ours(batch, **options)
        return value, gradients(value, batch), rules


@pytest.mark.parametrize(("name", "option"), READ_BY_KERNELS + READ_ON_THE_HOST)
@held_anywhere
def test_an_operator_fits_in_a_cuda_graph_or_says_that_it_does_not(name, option, holder):
    loss, batch = LOSSES[name], make_batch("cuda")
    value, grads, rules = traced_step(loss, batch, **{option: torch.tensor(0.25, device=holder)})
    loss.check(value, grads, batch, **{option: 0.25})
    if (name, option) in READ_BY_KERNELS:
        assert rules.taken and not rules.left_out
    else:
        assert rules.left_out


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("skip_ignored", [None, False, True])
def test_a_traced_head_leaves_the_graph_only_if_asked_to_skip_rows(name, skip_ignored):
    loss, batch = LOSSES[name], make_batch("cuda")
    value, grads, rules = traced_step(loss, batch, skip_ignored=skip_ignored)
    loss.check(value, grads, batch)
    assert rules.left_out if skip_ignored else rules.taken and not rules.left_out


@pytest.mark.usefixtures("always_sampled")
@pytest.mark.parametrize("name", HEADS)
def test_a_sampled_head_fits_in_a_cuda_graph_and_draws_anew_in_each_step(name):
    loss, batch = LOSSES[name], make_batch("cuda")
    rules = traced_step(loss, batch, grad_samples=8)[2]
    assert rules.taken and not rules.left_out

    compiled, seen = torch.compile(loss.ours, mode="reduce-overhead", fullgraph=True), []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        grad = gradients(compiled(batch, grad_samples=8), batch)[0].cpu()
        assert not any(torch.equal(grad, earlier) for earlier in seen)
        seen.append(grad)


def check_a_schedule(name, option, holder):
    """A graph is warmed up in the first step, recorded in the second, and replayed from then on."""
    loss = LOSSES[name]
    compiled = torch.compile(loss.ours, mode="reduce-overhead", fullgraph=True)
    for number in (0.25, 0.5, 0.75, 0.125):
        torch.compiler.cudagraph_mark_step_begin()
        batch = make_batch("cuda")
        value = compiled(batch, **{option: torch.tensor(number, device=holder)})
        loss.check(value, gradients(value, batch), batch, **{option: number})


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("rjm", "q"),
        ("rjm", "logit_scale"),
        ("rjm_head", "normalizer"),
        ("distillation", "temperature"),
        ("distillation_head", "q"),
    ],
)
@held_anywhere
def test_each_step_has_its_own_value_under_reduce_overhead(name, option, holder):
    check_a_schedule(name, option, holder)


@pytest.mark.hardware
@pytest.mark.parametrize("name", ["rjm", "rjm_head"])
def test_reduce_overhead_makes_a_cuda_graph_of_a_schedule_on_the_device(name):
    counters.clear()
    check_a_schedule(name, "q", "cuda")
    assert not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False) is not None
