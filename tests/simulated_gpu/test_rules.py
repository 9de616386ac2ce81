"""The simulation must refuse what a GPU refuses. On a real one, these check the rules."""

import pytest
import torch

from ..syncs import counted_syncs

pytestmark = pytest.mark.gpu


@pytest.fixture
def values():
    return torch.arange(4.0, device="cuda")


@pytest.mark.parametrize(
    "mix",
    [
        lambda values: values + torch.ones(4),
        lambda values: torch.ones(4) * values.sum(),
        lambda values: torch.ones(()).add_(values.sum()),
        lambda values: torch.add(values, 1, out=torch.ones(4)),
        lambda values: torch.cat([values[1:].exp(), torch.ones(4)]),
        lambda values: torch.ones(4)[values.long()],
    ],
)
def test_devices_do_not_mix(values, mix):
    with pytest.raises(RuntimeError, match=r"device|on cpu"):
        mix(values)


def test_two_gpus_do_not_mix_even_in_a_scalar(values, second_gpu):
    moved = values.to(second_gpu)
    assert moved.device == second_gpu != values.device
    with pytest.raises(RuntimeError, match="same device"):
        values * moved.sum()


@pytest.mark.parametrize(
    ("work", "count"),
    [
        (lambda values: values.sum().item(), 1),
        (lambda values: bool(values.any()), 1),
        (lambda values: values.tolist(), 1),
        (lambda values: values.cpu(), 1),
        (lambda values: values.nonzero(), 1),
        (lambda values: values[values > 1], 1),
        (lambda values: values[: values.argmax()], 1),
        (lambda values: values.copy_(torch.ones(4)), 1),
        (lambda values: torch.tensor(2.0, device=values.device), 1),
        (lambda values: torch.ones(()).to(values.device), 1),
        (lambda values: torch.ones(()).to(values.device, non_blocking=True), 0),
        (lambda values: values[values.long()] * torch.ones(()), 0),
    ],
)
def test_syncs_are_counted(values, work, count):
    with counted_syncs() as syncs:
        work(values)
    assert len(syncs) == count


def test_backward_is_on_the_devices_of_forward(second_gpu):
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input):
            return input.clone()

        @staticmethod
        def backward(ctx, grad_output):
            seen.append(grad_output.device)
            return grad_output

    leaf = torch.ones(3, requires_grad=True)
    on_first = Noting.apply(Noting.apply(leaf).cuda())
    (Noting.apply(on_first.to(second_gpu)) * 2).sum().backward()
    assert seen == [second_gpu, on_first.device, leaf.device]
    assert leaf.grad.is_cpu and leaf.grad.tolist() == [2, 2, 2]


def test_each_device_has_an_autocast_of_its_own(values):
    matrices = values.view(2, 2), torch.ones(2, 2)
    with torch.autocast("cuda", torch.float16):
        assert [(x @ x).dtype for x in matrices] == [torch.float16, torch.float32]
    with torch.autocast("cpu", torch.bfloat16):
        assert [(x @ x).dtype for x in matrices] == [torch.float32, torch.bfloat16]


def test_compiled_code_takes_the_branch_of_a_gpu(values):
    torch.compiler.reset()
    function = torch.compile(lambda x: x + x.is_cuda, backend="aot_eager", fullgraph=True)
    result = function(values)
    assert result.is_cuda and result.tolist() == [1, 2, 3, 4]
