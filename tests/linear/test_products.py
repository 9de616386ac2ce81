"""The 16-bit products, by each method that some device or version of torch needs."""

from unittest import mock

import pytest
import torch

from rjm_fast._core import compat
from rjm_fast._linear import products
from rjm_fast._linear.products import Accumulation

from ..reference import relative_error
from .cases import assert_as_good_as_unfused, assert_right, fused, gradients, make_head

CPU = torch.device("cpu")


@pytest.fixture(params=list(Accumulation), ids=lambda method: method.name)
def method(request, monkeypatch):
    """Gives the CPU the mixed-precision products that a version of torch has on GPUs."""
    used = []

    def mixed(original):
        def product(*factors, out_dtype=None, **keywords):
            if out_dtype is not None:
                used.append(original)
                factors = [factor.to(out_dtype) for factor in factors]
            return original(*factors, **keywords)

        return product

    name = {Accumulation.DIRECT: "addmm", Accumulation.WIDE_PRODUCTS: "mm"}.get(request.param)
    if name:
        monkeypatch.setattr(torch, name, mixed(getattr(torch, name)))
    native = request.param is not Accumulation.WIDE_FACTORS
    monkeypatch.setattr(compat, "has_bfloat16_products", lambda: native)
    monkeypatch.setattr(products, "_CPU_BLOCK_BYTES", 1)
    products.best_accumulation.cache_clear()
    assert products.best_accumulation(CPU, torch.bfloat16) is request.param
    yield request.param
    products.best_accumulation.cache_clear()
    assert (len(used) > 512) == bool(name)


def test_the_weight_gradient_accumulates_in_float32(method):
    case = make_head((512,), 8, 600, torch.bfloat16)
    case.target.clamp_(min=0)
    few, many = (gradients(fused(case, max_scratch_bytes=n), case) for n in (64 * 1300, 1))
    for index in (2,) if method is Accumulation.ROUNDED_PRODUCTS else (1, 2):
        assert relative_error(many[index], few[index]) < 2**-10  # a quarter of a rounding step
    for grads in (few, many):
        assert_as_good_as_unfused(grads, case, 1.0, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [16, 80])
def test_a_cpu_without_16_bit_products_does_them_in_float32(monkeypatch, dtype, rows):
    monkeypatch.setattr(compat, "has_bfloat16_products", lambda: False)
    monkeypatch.setattr(products, "_CPU_BLOCK_BYTES", 1)
    case = make_head((rows,), 16, 1100, dtype)
    with torch.profiler.profile(record_shapes=True) as profile:
        grads = gradients(fused(case, max_scratch_bytes=None), case, 3000.0)
    events = profile.profiler.kineto_results.events()
    done = [event for event in events if event.name().endswith(("mm", "mm_"))]
    assert len(done) >= 9 and all(event.dtypes()[0] == "float" for event in done)
    assert_as_good_as_unfused(grads, case, 3000.0, dtype)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("rows", "scratch"), [(40, None), (200, 500_000)])
def test_float32_products_on_onednn(monkeypatch, rows, scratch):
    monkeypatch.setattr(compat, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_WORTH_ONEDNN", 0)
    monkeypatch.setattr(products, "_CPU_BLOCK_BYTES", 1)
    case = make_head((rows,), 64, 1025)  # the last block has one class
    strided = case._replace(matrix=case.matrix.detach().t().contiguous().t().requires_grad_())
    for each in (case, strided):
        with mock.patch.object(compat, "onednn_product", wraps=compat.onednn_product) as product:
            assert_right(fused(each, max_scratch_bytes=scratch), each)
        assert product.call_count >= 9


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_lack_of_memory_is_raised_and_not_remembered(monkeypatch, error):
    def fail(*_, **__):
        raise error

    products.best_accumulation.cache_clear()
    monkeypatch.setattr(torch, "addmm", fail)
    with pytest.raises(type(error), match="CUDA"):
        products.best_accumulation(CPU, torch.bfloat16)
    assert products.best_accumulation.cache_info().currsize == 0


def test_the_default_dtype_does_not_mislead_the_choice():
    torch.set_default_dtype(torch.float16)
    try:
        chosen = products.best_accumulation.__wrapped__(CPU, torch.float16)
    finally:
        torch.set_default_dtype(torch.float32)
    assert chosen is Accumulation.WIDE_FACTORS
