"""A large tensor's memory is reused on a CPU, and its user sees no other tensor's data."""

import concurrent.futures
import copy
import gc
import io
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from rjm_fast import _cpu_kernels, rjm_loss, rjm_loss_and_grad
from rjm_fast._backends import cpu_memory
from rjm_fast._backends.cpu import CpuBackend

from .reference import assert_close, expect
from .samples import make_case
from .subjects.subject import assert_same

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

CPU = torch.device("cpu")
ROWS, CLASSES = 256, 4096  # 4 MiB, the smallest that is reused


@pytest.fixture(autouse=True)
def _no_spares():
    gc.collect()
    cpu_memory.release()


@pytest.fixture(scope="module")
def case():
    logits, target, _ = make_case((ROWS, CLASSES))
    grad = rjm_loss_and_grad(logits, target, backend="cpu")[1].clone()
    assert_close(grad, expect(logits, target).grad)
    return logits, target, grad


def gradient(logits, target):
    leaf = logits.detach().requires_grad_()
    return torch.autograd.grad(rjm_loss(leaf, target, backend="cpu"), leaf)[0]


def other_gradient(rows=ROWS):
    return gradient(torch.zeros(1, CLASSES).expand(rows, -1), torch.zeros(rows, dtype=torch.long))


def spares():
    return _cpu_kernels.spare_addresses()


def test_the_next_gradient_takes_the_memory_of_the_last(case):
    address = other_gradient().data_ptr()
    assert spares() == [address]
    grad = gradient(*case[:2])
    assert (grad.data_ptr(), spares()) == (address, [])
    assert_same(grad, case[2])


def _saved_by_autograd(grad):
    return torch.ones_like(grad, requires_grad=True) * grad


def _reused_by_inductor(grad):
    return torch.ops.inductor._reinterpret_tensor(grad, [grad.numel()], [1], 0)


HOLDERS = {  # how it is held, and how it is read again
    "view": (lambda grad: grad.t(), torch.t),
    "data": (lambda grad: grad.data, lambda held: held),
    "storage": (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)),
    "set_": (lambda grad: torch.empty(0).set_(grad), lambda held: held),
    "numpy": (torch.Tensor.numpy, torch.from_numpy),
    "dlpack": (torch.Tensor.__dlpack__, torch.from_dlpack),
    "inductor": (_reused_by_inductor, lambda held: held),
    "graph": (_saved_by_autograd, lambda held: held.grad_fn._saved_other),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_held_gradient_is_never_touched(case, name):
    hold, read = HOLDERS[name]
    other_gradient()
    held = hold(gradient(*case[:2]))
    gc.collect()
    assert not spares()
    other_gradient()
    assert_same(read(held).view_as(case[2]), case[2])


def test_garbage_may_still_read_a_storage_that_it_holds(case):
    class Reader:
        def __del__(self):
            seen.append(torch.empty(0).set_(self.storage).clone())

    seen, reader = [], Reader()
    reader.storage, reader.cycle = gradient(*case[:2]).untyped_storage(), reader
    del reader
    gc.collect()
    assert_same(seen[0].view_as(case[2]), case[2])


def test_a_leaf_takes_its_gradient_without_a_copy_and_gives_it_back(case):
    logits, target, expected = case
    address, leaf = other_gradient().data_ptr(), logits.clone().requires_grad_()
    for _ in range(2):
        rjm_loss(leaf, target, backend="cpu").backward()
    other_gradient()
    assert leaf.grad.data_ptr() == address
    assert_same(leaf.grad, 2 * expected)
    leaf.grad = None
    assert address in spares()


def test_autograd_still_adds_other_gradients_in_place(case):
    logits, target, expected = case
    reused = {grad.data_ptr() for grad in (other_gradient(), other_gradient())}
    leaf = logits.clone().requires_grad_()
    (rjm_loss(leaf, target) + rjm_loss(leaf, target)).backward()
    assert leaf.grad.data_ptr() in reused
    assert_same(leaf.grad, 2 * expected)


def test_no_python_runs_when_a_tensor_is_freed():
    """A signal's handler could run there, and its exception would be swallowed."""
    calls, grad = [], other_gradient()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del grad
    sys.setprofile(None)
    assert spares() and not calls


def _reloaded(grad):
    file = io.BytesIO()
    torch.save(grad, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "use",
    [
        torch.Tensor.share_memory_,
        lambda grad: torch.from_numpy(grad.numpy()),
        _reloaded,
        copy.deepcopy,
    ],
    ids=["share_memory_", "numpy", "save", "deepcopy"],
)
def test_a_gradient_in_a_larger_buffer_shows_only_itself(case, use):
    address = other_gradient(ROWS + 200).data_ptr()
    grad = gradient(*case[:2])
    assert grad.data_ptr() == address
    result = use(grad)
    del grad
    other_gradient()
    assert_same(result, case[2])
    assert result.untyped_storage().nbytes() == result.nbytes


LAYOUTS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x.permute(1, 2, 0)[:, 1:],
    "expanded": lambda x: x[:1].expand(5, -1, -1),
    "overlapping": lambda x: x.view(-1)[:2100].unfold(0, 1100, 1),
    "small": lambda x: x[0, :3].t(),
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_tensors_are_laid_out_as_torchs(layout, dtype):
    tensor, backend = LAYOUTS[layout](torch.empty(4, 600, 1001)), CpuBackend()
    like = torch.empty_like(tensor, dtype=dtype)
    with torch.device("meta"):  # a default device must not matter
        made = backend.empty_like(tensor, dtype), backend.empty(like.shape, like.dtype, CPU)
    for ours, torchs in zip(made, (like, like.new_empty(like.shape)), strict=True):
        assert (ours.shape, ours.stride()) == (torchs.shape, torchs.stride())
        assert (ours.dtype, ours.device) == (torchs.dtype, CPU)
        assert ours.untyped_storage().nbytes() == ours.nbytes
    del made, ours
    assert len(spares()) == 2 * (like.nbytes >= cpu_memory.REUSED_FROM_BYTES)


def test_a_lack_of_memory_raises_as_torch_does():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        CpuBackend().empty((1 << 60,), torch.uint8, CPU)


def test_changing_shapes_share_few_buffers():
    address = other_gradient(3 * ROWS).data_ptr()
    assert other_gradient(2 * ROWS).data_ptr() == address
    assert other_gradient(ROWS).data_ptr() != address, "that would waste two thirds"
    address = other_gradient(3 * ROWS + 1).data_ptr()
    assert spares() == [address], "outgrown buffers are freed"
    held = [other_gradient() for _ in range(6)]
    held.clear()
    assert len(spares()) == 3


@on_linux
def test_the_system_may_reclaim_a_spare_once_it_has_been_idle():
    def reclaimable():
        status = Path("/proc/self/smaps_rollup").read_text()
        return int(re.search(r"LazyFree:\s*(\d+)", status)[1]) * 1024

    before = reclaimable()
    for _ in range(2):
        grad = other_gradient(8 * ROWS)
        size, deadline = grad.nbytes, time.monotonic() + 60
        assert reclaimable() - before < 0.1 * size
        del grad
        while reclaimable() - before < 0.8 * size:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_threads_never_share_a_buffer(case):
    logits, target, expected = case

    def work(scale):
        grads = (rjm_loss_and_grad(logits, target, grad_scale=scale)[1] for _ in range(8))
        return all(torch.equal(grad, expected * scale) for grad in grads)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1.0, 2.0, 4.0, 8.0]))


_PROCESS = """
import os, random, resource, signal, sys, threading, torch, rjm_fast
from rjm_fast import _cpu_kernels
torch.set_num_threads(1)
logits, target = torch.randn(4096, 4096), torch.zeros(4096, dtype=torch.long)

def step(scale=1.0, rows=512):
    return rjm_fast.rjm_loss_and_grad(logits[:rows], target[:rows], grad_scale=scale)[1]

def fork():
    held, spare = step(), step()
    expected = held.clone()
    del spare
    child = os.fork()
    inherited = _cpu_kernels.spare_addresses()
    scale = 2.0 if child else 4.0
    if not child:
        del held
    right = all(torch.equal(grad, expected * scale) for grad in [step(scale), step(scale)])
    if not child:
        os._exit(not right or len(inherited))
    torch.kept_past_our_modules = held
    return right and os.waitpid(child, 0)[1] == 0 and torch.equal(held, expected)

def signals():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    random.seed(0)
    for number in [signal.SIGINT, signal.SIGTERM] * 10:
        timer = threading.Timer(random.uniform(0.005, 0.02), os.kill, (os.getpid(), number))
        try:
            timer.start()
            while timer.is_alive():
                step()
            step()
            return False
        except (KeyboardInterrupt, SystemExit):
            timer.join()
    return True

def limit():
    _cpu_kernels.release_spares()
    step(rows=4096)  # a spare of 64 MiB, which is too large to serve the next gradient of 24
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), resource.RLIM_INFINITY))
    is_pooled = not step(rows=1536).untyped_storage().resizable()
    for _ in range(3):
        step(rows=4096)
        torch.empty_like(logits)
    return is_pooled

for check in fork, signals, limit:
    print(check.__name__, check(), flush=True)
"""


@pytest.fixture(scope="module")
def process():
    return subprocess.run([sys.executable, "-c", _PROCESS], capture_output=True, text=True)


@on_linux
@pytest.mark.parametrize("check", ["fork", "signals", "limit"])
def test_a_process_may_fork_be_interrupted_or_have_a_limit_on_its_memory(process, check):
    assert f"{check} True" in process.stdout, process.stderr


@on_linux
def test_a_process_exits_cleanly_with_a_gradient_alive(process):
    assert process.returncode == 0 and "Exception" not in process.stderr, process.stderr
