"""The CPU kernel at sizes where threads, streaming stores and memory matter."""

import concurrent.futures
import functools
import os
import subprocess
import sys

import pytest
import torch

from rjm_fast import distillation_loss, rjm_loss, rjm_loss_and_grad
from rjm_fast._cli import measurement

from .huge import HUGE_SHAPES, check_the_last_rows
from .losses.reference import distillation_and_gradient
from .reference import assert_close, expect
from .samples import LAYOUTS, OPTIONS, make_case
from .subjects.subject import assert_same


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((90, 50257), torch.float32),
        ((8500, 1001), torch.bfloat16),
        ((42001, 101), torch.float32),
        ((420001, 10), torch.float32),
        ((4, 21, 230, 232), torch.float32),
    ],
    ids=str,
)
def test_gradients_large_enough_to_be_streamed(threads, shape, dtype):
    logits, target, _ = make_case(shape, dtype)
    expected = expect(logits, target)
    threads(3)
    loss, grad = rjm_loss_and_grad(logits, target, backend="cpu")
    assert_close(loss, expected.loss)
    assert_close(grad, expected.grad)
    threads(1)
    unaligned = LAYOUTS["unaligned"](torch.empty_like(logits))
    assert_same(rjm_loss_and_grad(logits, target, out=unaligned, backend="cpu")[1], grad)


@pytest.mark.parametrize("shape", [(1, 4_300_001), (2, 70_001)], ids=str)
@pytest.mark.parametrize("name", ["default", "everything_probabilities"])
def test_threads_share_the_classes_of_few_rows(threads, shape, name):
    logits, target, options = make_case(shape, options=OPTIONS[name])
    expected, grads = expect(logits, target, **options), []
    for count in (3, 4):
        threads(count)
        (loss, stats), grad = rjm_loss_and_grad(
            logits, target, return_stats="all", backend="cpu", **options
        )
        grads.append(grad)
    assert_same(*grads)
    assert_close(loss, expected.loss)
    assert_close(grad, expected.grad)
    assert_close(stats.entropy, expected.entropy)
    assert torch.equal(stats.prediction, expected.prediction)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_mean_over_millions_of_rows_does_not_drift(backend):
    row, rows = torch.tensor([[0.3, -0.2]], dtype=torch.float16), 5_000_000
    target = torch.zeros(rows, dtype=torch.long)
    loss = rjm_loss(row.expand(rows, 2), target, torch.tensor([0.1, 1.0]), backend=backend)
    assert_close(loss, expect(row, target[:1]).loss)


def test_the_first_bad_target_of_a_large_batch_is_named(threads):
    threads(3)
    target = torch.zeros(200_000, dtype=torch.long)
    target[150_000], target[-1] = 7, 9
    with pytest.raises(IndexError, match="target 7 "):
        rjm_loss(torch.zeros(200_000, 2), target, backend="cpu")


def test_python_threads_may_call_at_once():
    cases = [make_case((200, 1000), seed=seed)[:2] for seed in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        grads = list(pool.map(lambda case: rjm_loss_and_grad(*case, backend="cpu")[1], cases))
    for grad, case in zip(grads, cases, strict=True):
        assert_close(grad, expect(*case).grad)


_COUNT_THREADS = """
import os, torch, rjm_fast
torch.set_num_threads(1)
logits, target = torch.zeros(512, 4000), torch.zeros(512, dtype=torch.long)
for threads in (1, 3):
    torch.set_num_threads(threads)
    ready = len(os.listdir("/proc/self/task"))
    rjm_fast.rjm_loss(logits, target, backend="cpu")
    print(len(os.listdir("/proc/self/task")) - ready)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_starts_as_many_threads_as_torch_is_given():
    environment = {**os.environ, "MKL_DYNAMIC": "false"}
    output = subprocess.check_output([sys.executable, "-c", _COUNT_THREADS], env=environment)
    assert output.split() == [b"0", b"2"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("shape", [(640, 32000), (4, 80, 256, 256)], ids=str)
@pytest.mark.parametrize(("inplace", "gradients"), [(False, 1), (True, 0)])
def test_memory_beyond_the_logits(shape, inplace, gradients):
    leaf = torch.zeros(shape, requires_grad=True)
    target = torch.zeros(shape[:1] + shape[2:], dtype=torch.long)

    def trial():
        logits = leaf.clone()
        options = {"inplace_backward": inplace, "backend": "cpu"}
        return lambda: torch.autograd.grad(rjm_loss(logits, target, **options) / 4, logits)

    trial()()
    used = measurement.weigh(trial, leaf.device)["peak_bytes"] / leaf.nbytes
    assert used == pytest.approx(gradients, abs=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("loss", [rjm_loss, distillation_loss])
@pytest.mark.parametrize("shape", [(32, 151936), (256, 32000)], ids=str)
def test_the_memory_of_transposed_logits_does_not_grow_with_the_threads(threads, loss, shape):
    logits, other = (torch.zeros(shape[::-1]).t() for _ in range(2))
    logits.requires_grad_()

    def trial():
        return lambda: torch.autograd.grad(loss(logits, other, backend="cpu"), logits)

    threads(16)
    trial()()
    assert measurement.weigh(trial, logits.device)["peak_bytes"] < logits.nbytes + (8 << 20)


@pytest.mark.parametrize(
    "options",
    [{"q": 0.0}, {"q": 1.0}, {"jsd_beta": 0.3}],
    ids=str,
)
def test_distillation_reads_transposed_logits_again_if_it_cannot_hold_them(threads, options):
    """One thread holds its tile, and three do not. The last has a single row."""
    logits, teacher = (3 * torch.randn(65001, 65).t() for _ in range(2))
    logits[::4, -1] += 30
    logits.requires_grad_()
    options, found = {"reduction": "none", **options}, []
    for count in (1, 3):
        threads(count)
        loss = distillation_loss(logits, teacher, backend="cpu", **options)
        found.append((loss, *torch.autograd.grad(loss.sum(), logits)))
    assert_same(*found)
    some, (loss, grad) = [0, 31, 33, 64], found[1]
    exact_loss, exact_grad = distillation_and_gradient(logits[some], teacher[some], **options)
    assert_close(loss[some], exact_loss)
    assert_close(grad[some], exact_grad)


@pytest.mark.huge
@pytest.mark.parametrize("shape", HUGE_SHAPES, ids=str)
def test_more_than_2_to_the_31_elements(shape):
    check_the_last_rows(functools.partial(rjm_loss_and_grad, backend="cpu"), shape, "cpu")
