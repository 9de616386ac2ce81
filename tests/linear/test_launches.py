"""Counts what would be a kernel launch on a GPU: torch's operations on data, and the backend's."""

import pytest
import torch

import rjm_fast
from rjm_fast._backends.cpu import CpuBackend
from rjm_fast._linear import visit

_NO_KERNEL = (
    "empty",
    "view",
    "slice",
    "expand",
    "strided",
    "detach",
    "transpose",
    "resolve",
    "alias",
    "squeeze",
    "flatten",
)


def operations_of(step):
    with torch.profiler.profile() as profile:
        step()

    def is_launch(event):
        name, parent = event.name, event.cpu_parent
        if not name.startswith("aten::") or (parent and parent.name.startswith("aten::")):
            return False
        if name == "aten::to":
            return bool(event.cpu_children)
        return name != "aten::t" and not any(word in name for word in _NO_KERNEL)

    return [event.name.removeprefix("aten::") for event in profile.events() if is_launch(event)]


def step_of(rows, features, classes, grad_output=0.25, ignored=0, **options):
    hidden, matrix = (torch.randn(n, features, requires_grad=True) for n in (rows, classes))
    target, grad_output = torch.randint(classes, (rows,)), torch.tensor(grad_output)
    target[:ignored] = -100

    def step():
        loss = rjm_fast.linear_rjm_loss(hidden, matrix, target, backend="cpu", **options)
        torch.autograd.grad(loss, (hidden, matrix), grad_output)

    return step


@pytest.fixture
def rows_launched(monkeypatch):
    """Makes CPU tensors take a GPU's routes, and lists the rows of the backend's launches."""
    rows = []

    def record(backend, launch):
        rows.append(len(launch.problem.logits))

    monkeypatch.setattr(CpuBackend, "run", record)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    return rows


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize(("skip_ignored", "more"), [(None, 5), (False, 13)])
def test_five_launches_a_chunk_and_a_few_more(
    monkeypatch, rows_launched, count, skip_ignored, more
):
    monkeypatch.setattr(visit, "chunk_rows", lambda *_: 16)
    operations = operations_of(step_of(16 * count, 8, 50, skip_ignored=skip_ignored))
    assert rows_launched == [16] * count
    assert 4 * count < len(operations) + count <= 5 * count + more, operations


@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize("skip_ignored", [None, False, True])
def test_a_gpu_skips_by_default_unless_it_cannot_sync(
    monkeypatch, rows_launched, capturing, skip_ignored
):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    operations = operations_of(step_of(8, 16, 50, ignored=3, skip_ignored=skip_ignored))
    skips = not capturing if skip_ignored is None else skip_ignored
    assert rows_launched == [5 if skips else 8]
    assert operations.count("nonzero") == skips and "item" not in operations


@pytest.mark.parametrize("ignored", [0, 3])
def test_a_small_head_is_three_products_and_a_look_for_nan(ignored):
    operations = operations_of(step_of(64, 32, 6, grad_output=1.0, ignored=ignored))
    expected = ["mm", "addmm_", "mm", "sum"]
    assert [name for name in operations if name != "item"] == expected
