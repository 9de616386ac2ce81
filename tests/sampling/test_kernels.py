"""The sampler and the sparse products on every backend, with the draws fixed."""

import types

import pytest
import torch

from rjm_fast._backends.sampling import Sampling
from rjm_fast._linear import sparse
from rjm_fast._linear.sparse import Samples

from ..reference import assert_close
from ..subjects.subject import EMULATED, assert_same
from ..subjects.triton import needs_triton
from ..triton_backend.emulated import EmulatedTriton
from . import reference

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def real(dtype):
    return dtype if dtype is torch.float64 else torch.float32


def gradient(rows, classes, spread=3.0):
    """Of cross entropy."""
    grad = (torch.randn(rows, classes, dtype=torch.float64) * spread).softmax(1)
    grad[torch.arange(rows), torch.randint(classes, (rows,))] -= 1
    return grad


def padded(matrix, device, before=0, after=0):
    """Return a copy whose rows lie among NaNs."""
    rows, columns = matrix.shape
    memory = matrix.new_full((rows, before + columns + after), torch.nan, device=device)
    return memory[:, before : before + columns].copy_(matrix)


def sample(kernel, grad, points, draws=None):
    """Return the dense estimate, and the draws."""
    draws = torch.rand(len(grad), dtype=torch.float64) if draws is None else draws
    grad, shape = grad.to(kernel.device), (len(grad), points)
    ids = torch.full(shape, -1, dtype=torch.int32, device=kernel.device)
    values = torch.full(shape, torch.nan, dtype=real(grad.dtype), device=kernel.device)
    before = grad.clone()
    kernel.backend.run(Sampling(grad, draws.to(kernel.device), ids, values))
    assert_same(grad, before)
    return reference.dense(ids, values, grad.shape[1]).to(values.dtype), draws


def check_samples(kernel, grad, points, draws=None):
    found, draws = sample(kernel, grad, points, draws)
    expected = reference.sampled(grad, draws, points)
    assert torch.equal(found != 0, expected != 0), "other classes were hit"
    for row, exact in zip(found, expected, strict=True):
        assert_close(row, exact)
    is_exact = expected == grad.cpu().double()
    assert torch.equal(found.double()[is_exact], expected[is_exact])
    return found


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("before", "after"), [(0, 5), (1, 0)], ids=["aligned", "unaligned"])
def test_samples_in_each_dtype(kernel, dtype, before, after):
    grad = torch.cat([gradient(2, 4099, spread) for spread in (0.1, 2, 8)]).to(dtype)
    check_samples(kernel, padded(grad, kernel.device, before, after), 300)


@pytest.mark.parametrize("classes", [1, 2, 63, 64, 65, 1024, 1025])
@pytest.mark.parametrize("points", [1, 7, 1500])
def test_samples_at_each_size(kernel, classes, points):
    check_samples(kernel, torch.randn(3, classes), points)


def test_many_rows_are_shared_among_threads(kernel):
    check_samples(kernel, gradient(150, 700).float(), 16)


@pytest.mark.parametrize("draw", [0.0, 0.5, 1 - 2**-30])
def test_points_on_the_edges_of_classes(kernel, draw):
    """A class owns the start of its interval, and a class without a gradient owns nothing."""
    grad = torch.zeros(2, 2100)
    grad[0, 70:2100:32] = torch.tensor([1.0, -1.0]).repeat(32)
    grad[1, [0, 63, 64, 2099]] = torch.tensor([16.0, -16.0, 16.0, 16.0])
    draws = torch.full((2,), draw, dtype=torch.float64)
    assert torch.equal(check_samples(kernel, grad, 64, draws), grad)
    check_samples(kernel, grad, 16, draws)


@pytest.mark.parametrize("peak", [0, 1500, 2999])
def test_a_peak_hides_no_small_entry(kernel, peak):
    """Each small entry is below the last bit of a float32 sum. One point visits them in turn."""
    grad, small = torch.full((3000,), 2.0**-32), torch.arange(1, 2999, 97)
    grad[peak] = -1
    ends = grad.double().abs().cumsum(0)
    draws = (ends[small] - 2.0**-33) / ends[-1]
    found = check_samples(kernel, grad.repeat(len(small), 1), 1, draws)
    assert torch.equal(found.nonzero()[:, 1], small)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, 1e-30), (torch.float32, 3e37), (torch.float64, 1e-290), (torch.float16, 6e4)],
)
def test_rows_at_the_ends_of_the_range(kernel, dtype, scale):
    check_samples(kernel, (torch.rand(2, 200, dtype=torch.float64) * scale).to(dtype), 50)


def test_a_subnormal_row_stays_finite_and_small(kernel):
    found, _ = sample(kernel, torch.full((2, 200), 1e-320, dtype=torch.float64), 50)
    assert found.abs().max() < 1e-300


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_give_zeros_and_what_is_not_finite_shows(kernel, dtype):
    grad = gradient(6, 1100).to(dtype)
    grad[0] = 0
    grad[1, 1099], grad[2, 5], grad[3, 600], grad[4] = torch.nan, torch.inf, -torch.inf, torch.nan
    found, draws = sample(kernel, grad, 8)
    assert found.isfinite().all(1).tolist() == [True, False, False, False, False, True]
    assert not found[0].any()
    assert_close(found[5:], reference.sampled(grad[5:], draws[5:], 8))


def samples_of(kernel, rows, classes, slots, dtype):
    """In no order, with repeated ids and unused slots anywhere. Row 1 and class 0 have none."""
    ids = (torch.rand(rows, slots) ** 3 * (classes - 1)).int() + 1
    values = torch.randn(rows, slots, dtype=real(dtype))
    unused = torch.rand(rows, slots) < 0.3
    unused |= torch.arange(slots) > torch.randint(slots + 2, (rows, 1))
    unused[1] = True
    ids, values = ids.masked_fill(unused, 0), values.masked_fill(unused, 0)
    return ids.to(kernel.device), values.to(kernel.device), reference.dense(ids, values, classes)


def check_products(kernel, rows, classes, features, slots, dtype, out_dtype, padding=(0, 0)):
    device = kernel.device
    ids, values, grad = samples_of(kernel, rows, classes, slots, dtype)
    hidden, weight = (torch.randn(count, features).to(dtype) for count in (rows, classes))
    of_hidden, of_weight = grad @ weight.double(), grad.T @ hidden.double()
    hidden[1] = weight[0] = torch.nan
    hidden, weight = (padded(x, device, *padding) for x in (hidden, weight))
    out, total = (padded(x.to(out_dtype) * torch.nan, device, *padding) for x in (hidden, weight))

    sparse.write_hidden_gradient(out, Samples(kernel.backend, ids, values), weight)
    assert_close(out, of_hidden, "the hidden states' gradient")
    sparse.add_weight_gradient(total, Samples(kernel.backend, ids, values), hidden, first=True)
    assert_close(total, of_weight, "the weight's gradient")
    if out_dtype is real(dtype):
        sparse.add_weight_gradient(
            total, Samples(kernel.backend, ids, 2 * values), hidden, first=False
        )
        assert_close(total, 3 * of_weight, "the weight's total")


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        *zip(DTYPES, DTYPES, strict=True),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.float32, torch.bfloat16),
    ],
)
def test_products_in_each_dtype(kernel, dtype, out_dtype):
    check_products(kernel, 9, 20, 251, 70, dtype, out_dtype, padding=(1, 2))


@pytest.mark.parametrize("features", [1, 64, 1056])
def test_products_at_each_width(kernel, features):
    check_products(kernel, 5, 11, features, 6, torch.float32, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_of_large_matrices(kernel, dtype):
    """The C++ kernel takes several parts of the weight and of the rows, and streams its writes."""
    if not kernel.name.startswith(("cpu", "torch")) and kernel.device == "cpu":
        check_products(kernel, 300, 5, 32, 4, dtype, dtype)  # an emulator gets only long bags
    else:
        check_products(kernel, 140, 2100, 4096, 500, dtype, dtype)


def test_sums_of_16_bit_factors_lose_no_small_term(kernel):
    ids = torch.zeros(600, 1, dtype=torch.int32, device=kernel.device)
    values = torch.full((600, 1), 1 + 2.0**-9, device=kernel.device)
    total = values.new_empty(1, 1)
    sparse.add_weight_gradient(
        total, Samples(kernel.backend, ids, values), values.bfloat16(), first=True
    )
    assert total.item() == 600 * (1 + 2.0**-9)


def test_a_factor_may_be_transposed(kernel):
    ids, values, grad = samples_of(kernel, 4, 30, 6, torch.float32)
    weight = torch.randn(24, 30, device=kernel.device).T
    out = weight.new_empty(4, 24)
    sparse.write_hidden_gradient(out, Samples(kernel.backend, ids, values), weight)
    assert_close(out, grad @ weight.cpu().double())


def test_the_gradient_of_the_bias(kernel):
    ids, values, grad = samples_of(kernel, 9, 30, 6, torch.float32)
    total = values.new_full((30,), torch.nan)
    sparse.add_bias_gradient(total, Samples(kernel.backend, ids[:0], values[:0]), first=True)
    assert not total.any()
    for first in (True, False):
        sparse.add_bias_gradient(total, Samples(kernel.backend, ids, values), first)
    assert_close(total, 2 * grad.sum(0))


def test_a_value_that_is_not_finite_reaches_both_products(kernel):
    ids, values, _ = samples_of(kernel, 4, 4, 6, torch.float32)
    ids[2, 5], values[2, 5] = 3, torch.nan
    factor, out = values.new_zeros(4, 8), values.new_empty(4, 8)
    sparse.write_hidden_gradient(out, Samples(kernel.backend, ids, values), factor)
    assert out.isnan().all(1).tolist() == [False, False, True, False]
    sparse.add_weight_gradient(out, Samples(kernel.backend, ids, values), factor, first=True)
    assert out.isnan().all(1).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "emulated", [pytest.param(EmulatedTriton, marks=(*EMULATED, needs_triton))]
)
def test_triton_reads_a_row_twice_and_in_vectors_whatever_the_order_of_its_warps(emulated):
    kernel = types.SimpleNamespace(backend=emulated(order=1), device="cpu")
    grad = gradient(3, 4096).bfloat16()
    check_samples(kernel, grad, 100)
    assert kernel.backend.traffic("grad") == (2 * grad.nbytes, 0, 2 * grad.nbytes, 0)
    check_products(kernel, 5, 11, 64, 6, torch.float32, torch.float32)
