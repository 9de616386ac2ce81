"""A large gradient's memory is reused on a CPU, and nothing else about the tensor shows it."""

import concurrent.futures
import copy
import gc
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rjm_fast import rjm_loss, rjm_loss_and_grad
from rjm_fast._backends import cpu_memory
from rjm_fast._core import compat

from .reference import assert_close, expect
from .samples import make_case
from .subjects.subject import assert_same

pytestmark = pytest.mark.skipif(torch.__version__ < "2.12", reason="older ones reuse nothing")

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
    return [spare.data_ptr() for spare in cpu_memory._spares]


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


def test_no_mode_sees_a_tensor_die():
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, grad = [], other_gradient()
    with Recorder():
        del grad
    assert spares() and not seen


def _reloaded(grad):
    file = io.BytesIO()
    torch.save(grad, file)
    return torch.load(io.BytesIO(file.getvalue()))


def _freed_and_refilled(grad):
    values = grad.clone()
    grad.untyped_storage().resize_(0)
    grad.untyped_storage().resize_(values.nbytes)
    return grad.copy_(values)


@pytest.mark.parametrize(
    "use",
    [
        lambda grad: grad.resize_(3 * ROWS, CLASSES)[:ROWS],
        _freed_and_refilled,
        torch.Tensor.share_memory_,
        lambda grad: torch.from_numpy(grad.numpy()),
        _reloaded,
        copy.deepcopy,
    ],
    ids=["resize_", "storage.resize_", "share_memory_", "numpy", "save", "deepcopy"],
)
def test_it_is_an_ordinary_tensor_and_so_is_the_next(case, use):
    other_gradient(ROWS + 9)
    result = use(gradient(*case[:2]))
    other_gradient()
    assert_same(result, case[2])
    del result
    for storage in [other_gradient().untyped_storage() for _ in range(3)]:
        assert type(storage) is torch.UntypedStorage
        assert storage.resizable() and not storage.is_shared()


def test_changing_shapes_share_few_buffers():
    address = other_gradient(3 * ROWS).data_ptr()
    assert other_gradient(2 * ROWS).data_ptr() == address
    assert other_gradient(ROWS).data_ptr() != address, "that would waste two thirds"
    address = other_gradient(3 * ROWS + 1).data_ptr()
    assert spares() == [address], "outgrown buffers are freed"
    held = [other_gradient() for _ in range(6)]
    held.clear()
    assert len(spares()) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_system_may_reclaim_a_spare():
    def reclaimable():
        status = Path("/proc/self/smaps_rollup").read_text()
        return int(re.search(r"LazyFree:\s*(\d+)", status)[1]) * 1024

    grad = other_gradient(8 * ROWS)
    before, size = reclaimable(), grad.nbytes
    del grad
    assert reclaimable() - before > 0.8 * size
    grad = other_gradient(8 * ROWS)
    assert reclaimable() - before < 0.1 * grad.nbytes


def test_threads_never_share_a_buffer(case):
    logits, target, expected = case

    def work(scale):
        grads = (rjm_loss_and_grad(logits, target, grad_scale=scale)[1] for _ in range(8))
        return all(torch.equal(grad, expected * scale) for grad in grads)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1.0, 2.0, 4.0, 8.0]))


def test_a_torch_that_cannot_move_memory_reuses_nothing(case, monkeypatch):
    monkeypatch.setattr(compat, "CAN_MOVE_MEMORY", False)
    assert_same(gradient(*case[:2]), case[2])
    assert not spares()


_FORK = """
import os, torch, rjm_fast
torch.set_num_threads(1)
logits, target = torch.randn(512, 4096), torch.zeros(512, dtype=torch.long)
step = lambda scale: rjm_fast.rjm_loss_and_grad(logits, target, grad_scale=scale)[1]
held, spare = step(1.0), step(1.0)
expected = held.clone()
del spare
child = os.fork()
scale = 2.0 if child else 4.0
if not child:
    del held
grads = [step(scale), step(scale)]
right = all(torch.equal(grad, expected * scale) for grad in grads)
if not child:
    os._exit(not right)
print(right, os.waitpid(child, 0)[1], torch.equal(held, expected), torch.equal(*grads))
torch.kept_past_our_modules = held
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_and_exit():
    done = subprocess.run([sys.executable, "-c", _FORK], capture_output=True, check=True)
    assert done.stdout.split() == [b"True", b"0", b"True", b"True"]
    assert b"Exception" not in done.stderr
