"""What only the compiled Triton kernels of the two losses can show, in the PTX emulator."""

import types

import pytest
import torch

from rjm_fast._backends.gpu import KernelError
from rjm_fast._backends.triton import binary, tuning

from ..problems import run_backward
from ..subjects.subject import EMULATED, assert_same
from ..subjects.triton import needs_triton
from ..triton_backend.emulated import EmulatedTriton
from . import test_binary_kernels as of_binary
from . import test_distillation_kernels as of_distillation

pytestmark = [needs_triton, *EMULATED, pytest.mark.xdist_group("triton-ptx")]


@pytest.fixture
def small_gpu():
    """One processor, whose blocks and warps run out of order."""
    return types.SimpleNamespace(backend=EmulatedTriton(processors=1, order=1), device="cpu")


def test_the_binary_loss_touches_each_element_once_in_vectors(small_gpu):
    z, y = torch.randn(40, 1024), torch.rand(40, 1024)
    of_binary.check(small_gpu, z, y)
    assert small_gpu.backend.traffic("logits") == (z.nbytes, 0, z.nbytes, 0)
    assert small_gpu.backend.traffic("grad") == (0, z.nbytes, 0, z.nbytes)


def test_offsets_of_64_bits(small_gpu, monkeypatch):
    monkeypatch.setattr(binary, "_INT32_END", 0)
    of_binary.check(small_gpu, torch.randn(170, 7), torch.rand(170, 7), pos_weight=torch.rand(7))


def test_distillation_reads_only_the_rows_that_count(small_gpu):
    z, t = of_distillation.models((4, 2500))
    for q, passes in ((0.0, 2), (0.5, 3)):
        of_distillation.check(small_gpu, z, t, q=q, mask=torch.arange(4) != 1)
        for name in ("logits", "teacher_logits"):
            read = passes * z[1:].nbytes
            assert small_gpu.backend.traffic(name) == (read, 0, read, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_distillation_moves_all_but_the_ends_of_odd_rows_in_vectors(small_gpu, dtype):
    z, t = of_distillation.models((8, 4099), dtype)
    for row, column in enumerate([0, 0, 1, -1, -1, -2, 2000]):
        z[row, column] += 25  # the pivot, in each part of a row
    of_distillation.check(small_gpu, z, t, q=0.5)
    ends = 8 * 32
    for name in ("logits", "teacher_logits"):
        assert 0 <= 3 * z.nbytes - small_gpu.backend.traffic(name).read_in_vectors <= 3 * ends
    written = small_gpu.backend.traffic("grad")
    assert written.written == z.nbytes <= written.written_in_vectors + ends


@pytest.mark.parametrize("classes", [131, 2501])
def test_distillation_keeps_the_students_vectors_if_the_others_start_elsewhere(small_gpu, classes):
    z, t = of_distillation.models((6, classes))
    of_distillation.check(small_gpu, z[1:], t[:-1], q=0.5)
    assert small_gpu.backend.traffic("logits").read_in_vectors > 0.9 * 3 * z[1:].nbytes


@pytest.mark.parametrize("name", tuning.DISTILLATION_CANDIDATES)
def test_each_candidate_of_distillations_tuning(name):
    table = tuning.DISTILLATION_CANDIDATES[name]
    kernel = types.SimpleNamespace(backend=EmulatedTriton(table, order=1), device="cpu")
    of_distillation.check(kernel, *of_distillation.models((3, 9001)))
    assert kernel.backend.runs[-1].threads == 32 * table.distillation_warps


@pytest.mark.parametrize("q", [0.0, 1.0])
@pytest.mark.parametrize("options", [{}, {"logit_scale": 0.5}, {"temperature": 0.8}], ids=str)
def test_a_tensor_q_at_its_ends_is_finite_for_the_lowest_finite_logit(small_gpu, q, options):
    """It takes the kernel for any q, which has the two KLs only as limits."""
    q = torch.tensor(q, dtype=torch.float64)
    z, t = of_distillation.models(of_distillation.SHORT)
    z[:, 2] = t[:, 3] = 8.0
    z[::2, 0] = t[1::2, 1] = z[1::4, 5] = t[1::4, 5] = torch.finfo().min
    z[:, 1], t[:, 0] = 2.0, 2.0
    of_distillation.check(small_gpu, z, t, q=q, reduction="none", **options)


@pytest.mark.parametrize("q", [0.9999, 0.999999, 1 - 1e-8])
def test_a_tensor_q_near_1_keeps_its_distance_from_1(small_gpu, q):
    """A class that the teacher masks costs its probability over 1 - q."""
    z, t = of_distillation.models(of_distillation.SHORT)
    t[:, 2] = -torch.inf
    of_distillation.check(small_gpu, z, t, q=torch.tensor(q, dtype=torch.float64))


@pytest.mark.parametrize("loss", [of_binary, of_distillation], ids=["binary", "distillation"])
def test_a_few_programs_mend_a_wrong_guess(small_gpu, loss):
    problem = loss.problem_of(small_gpu, torch.randn(2000, 10), torch.rand(2000, 10))
    expected, grad = loss.step(small_gpu, problem, 3.0)[1], torch.zeros(2000, 10)
    run_backward(small_gpu.backend, problem, None, None, grad, 3.0, guess=1.0)
    assert [run.blocks for run in small_gpu.backend.runs] == [16]
    assert_same(grad, expected)


def test_only_the_last_launch_overwrites_the_logits(small_gpu, monkeypatch):
    """So after a launch that fails, another backend can still start again."""
    execute = small_gpu.backend.execute

    def fail_at_last(name, *launch):
        if name == "distillation":
            raise KernelError("invalid argument")
        execute(name, *launch)

    problem = of_distillation.problem_of(small_gpu, *of_distillation.models((100, 10)))
    of_distillation.step(small_gpu, problem)
    assert [run.name for run in small_gpu.backend.runs] == ["reset", "distillation"]
    monkeypatch.setattr(small_gpu.backend, "execute", fail_at_last)
    before = problem.logits.clone()
    with pytest.raises(KernelError):
        of_distillation.step(small_gpu, problem, grad=problem.logits)
    assert_same(problem.logits, before)


def test_a_program_adds_up_the_losses_of_several_tiles(small_gpu):
    of_binary.check(small_gpu, torch.randn(150, 1000), torch.rand(150, 1000))
    assert small_gpu.backend.runs[-1].blocks == 64
