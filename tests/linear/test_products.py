"""The head's products, by each route that some device or version of torch takes."""

import collections
import functools

import pytest
import torch

from rjm_fast._base import compat
from rjm_fast._linear import products
from rjm_fast._linear.products import Call

from ..reference import relative_error
from .cases import assert_as_good_as_unfused, assert_right, fused, gradients, make_head

CPU, CUDA, MPS = map(torch.device, ("cpu", "cuda", "mps"))
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
GPU_CALLS = {"gpu": Call.WIDE_ADDMM, "older gpu": Call.WIDE_MM, "plain gpu": Call.PLAIN}
CPUS = ["bfloat16 cpu", "onednn cpu", "plain cpu"]

Product = collections.namedtuple("Product", "name dtype shape")


class OnCuda(torch.Tensor):
    is_cpu, is_cuda = False, True


class Machine:
    """Gives the CPU the products of another device, and lists those that are done."""

    def __init__(self, name, monkeypatch):
        self.name, self.done = name, []
        wide = {"gpu": ("mm", "addmm"), "older gpu": ("mm",)}.get(name, ())
        for owner, function in (torch, "mm"), (torch, "addmm"), (torch.Tensor, "addmm_"):
            self._watch(monkeypatch, owner, function, function in wide)
        self._watch(monkeypatch, compat, "onednn_product", False)
        monkeypatch.setattr(compat, "has_bfloat16_products", lambda: name == "bfloat16 cpu")
        monkeypatch.setattr(compat, "prefers_onednn", lambda: name == "onednn cpu")
        monkeypatch.setattr(products, "widest_call", products.widest_call.__wrapped__)
        if name in GPU_CALLS:
            found = {dtype: products.widest_call(CPU, dtype) for dtype in (BF16, F16)}
            assert set(found.values()) == {GPU_CALLS[name]}
            monkeypatch.setattr(products, "widest_call", lambda _, dtype: found[dtype])
            self.done.clear()

    def _watch(self, monkeypatch, owner, name, has_out_dtype):
        original = getattr(owner, name)

        def product(*factors, **keywords):
            left, right = factors[-2:]
            if has_out_dtype and keywords.pop("out_dtype", None):
                assert left.dtype is right.dtype and left.itemsize == 2
                assert all(total.dtype is F32 for total in (keywords["out"], *factors[:-2]))
                factors = [factor.float() for factor in factors]
            with torch._C.DisableTorchFunctionSubclass():  # which would come back here
                result = original(*factors, **keywords)
            self.done.append(Product(name, left.dtype, (*left.shape, right.shape[1])))
            return result

        monkeypatch.setattr(owner, name, product)

    def put(self, tensor):
        return tensor.as_subclass(OnCuda) if self.name in GPU_CALLS else tensor


@pytest.fixture
def machine(request, monkeypatch):
    if request.param == "onednn cpu" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    for name in "_CPU_TILE_BYTES", "_DEVICE_TILE_BYTES", "_WORTH_ONEDNN", "_WORTH_TILES":
        monkeypatch.setattr(products, name, 0)
    for name in "_FEWEST_TILE_ROWS", "_FEWEST_TILE_CLASSES", "_CUDA_ALIGNS_FROM_CLASSES":
        monkeypatch.setattr(products, name, 64)
    return Machine(request.param, monkeypatch)


def on(*names):
    return pytest.mark.parametrize("machine", names, indirect=True)


def errors_of_all_products(machine, shape, dtype, logits_dtype, total_dtype=F32, grad_scale=1.0):
    """Each result starts as NaN, and so does the padding of the logits' rows."""
    rows, features, classes = shape
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    hidden, weight, bias = (
        random(size).to(dtype) for size in ((rows, features), (classes, features), classes)
    )
    blank = functools.partial(torch.full, fill_value=torch.nan)
    logits, grad = (blank((rows, classes + 5), dtype=logits_dtype)[:, :classes] for _ in range(2))
    grad.copy_(random(rows, classes) * grad_scale)
    of_hidden, of_weight = (blank(x.shape, dtype=total_dtype) for x in (hidden, weight))
    of_bias, calls = blank(bias.shape), 2 if total_dtype is F32 else 1

    products.write_logits(machine.put(logits), hidden, weight, bias)
    products.write_hidden_gradient(of_hidden, machine.put(grad), weight)
    for call in range(calls):
        products.add_weight_gradient(of_weight, machine.put(grad), hidden, call == 0)
        products.add_bias_gradient(of_bias, machine.put(grad), call == 0)

    hidden, weight, grad = hidden.double(), weight.double(), grad.double()
    assert relative_error(of_bias, calls * grad.sum(0)) < 1e-6
    return (
        relative_error(logits, hidden @ weight.T + bias),
        relative_error(of_hidden, grad @ weight),
        relative_error(of_weight, calls * grad.T @ hidden),
    )


def step_of(dtype):
    """The relative error that one or two roundings to this dtype stay below."""
    return max(torch.finfo(dtype).eps, 1e-6)


@on(*CPUS, *GPU_CALLS)
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("shape", [(1, 64, 7), (37, 64, 100), (150, 64, 333)], ids=str)
def test_values(machine, dtype, shape):
    for total_dtype in {F32, dtype}:
        errors = errors_of_all_products(machine, shape, dtype, dtype, total_dtype)
        assert all(error < step_of(dtype) for error in errors), errors


@on(*CPUS, *GPU_CALLS)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_float32_logits_beside_a_16_bit_layer(machine, dtype):
    """The gradient is far below float16's range."""
    of_logits, *others = errors_of_all_products(machine, (150, 64, 333), dtype, F32, F32, 1e-12)
    assert of_logits < step_of(F32) and all(error < step_of(dtype) for error in others)
    assert max(max(product.shape) for product in machine.done) < 333, "the whole weight"
    if machine.name in ("gpu", "older gpu"):
        assert {product.dtype for product in machine.done} == {dtype}


@on("gpu")
def test_a_nan_in_a_scaled_gradient_stays_in_its_row_and_class(machine):
    grad, factor = torch.zeros(8, 8), torch.ones(8, 8, dtype=F16)
    grad[2, 5] = torch.nan
    of_hidden, of_weight = torch.empty(2, 8, 8)
    products.write_hidden_gradient(of_hidden, machine.put(grad), factor)
    products.add_weight_gradient(of_weight, machine.put(grad), factor, True)
    assert of_hidden.any(1).nonzero().tolist() == [[2]]
    assert of_weight.any(1).nonzero().tolist() == [[5]]


@on(*CPUS, *GPU_CALLS)
@pytest.mark.parametrize("logits_dtype", [BF16, F32], ids=str)
def test_no_rows(machine, logits_dtype):
    logits = machine.put(torch.empty(0, 333, dtype=logits_dtype))
    hidden, weight = torch.empty(0, 64, dtype=BF16), torch.ones(333, 64, dtype=BF16)
    of_weight, of_bias = torch.ones(333, 64), torch.ones(333)
    products.write_logits(logits, hidden, weight, None)
    products.write_hidden_gradient(hidden, logits, weight)
    products.add_weight_gradient(of_weight, logits, hidden, True)
    products.add_bias_gradient(of_bias, logits, True)
    assert not of_weight.any() and not of_bias.any()


@on(*CPUS, *GPU_CALLS)
def test_the_weight_gradient_accumulates_in_float32(machine):
    """Each term is below a rounding step of the total in bfloat16."""
    total, factor = torch.full((64, 64), 2.0**20), torch.ones(32, 64, dtype=BF16)
    products.add_weight_gradient(total, machine.put(factor), factor, False)
    assert (total == 2**20 + 32).all()


@on("gpu")
@pytest.mark.parametrize(("classes", "parts"), [(333, [328, 5]), (336, [336]), (61, [61])])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_cuda_multiplies_the_aligned_classes_and_then_the_rest(machine, classes, parts, dtype):
    errors_of_all_products(machine, (150, 16, classes), dtype, dtype)
    forward, of_hidden = [(150, 16, n) for n in parts], [(150, n, 16) for n in parts]
    of_weight = [(n, 150, 16) for n in parts]
    assert [product.shape for product in machine.done] == forward + of_hidden + 2 * of_weight


@pytest.mark.parametrize(
    ("device", "classes", "dtype", "pitch"),
    [
        (CPU, 1001, F32, 1001),
        (CPU, 49152, F32, 49216),
        (CPU, 50257, BF16, 50368),
        (CUDA, 128256, BF16, 128256),
        (CUDA, 50257, BF16, 50304),
        (CUDA, 50260, BF16, 50304),
        (CUDA, 50260, F32, 50260),
        (CUDA, 1001, BF16, 1001),
        (MPS, 50257, F16, 50257),
    ],
)
def test_rows_are_padded_only_where_that_gains(device, classes, dtype, pitch):
    assert products.pitch_of(classes, dtype, device) == pitch


@pytest.mark.parametrize(
    ("machine", "dtype"), [("bfloat16 cpu", BF16), ("onednn cpu", F32)], indirect=["machine"]
)
def test_onednn_sees_few_shapes_however_the_rows_vary(machine, dtype):
    """It keeps memory for each."""
    for rows in range(33, 250, 7):
        errors_of_all_products(machine, (rows, 64, 150), dtype, dtype)
    assert {product.dtype for product in machine.done} == {dtype}
    assert {product.name == "onednn_product" for product in machine.done} == {dtype is F32}
    assert len({product.shape for product in machine.done}) <= 4 * 5  # 4 heights


@on("bfloat16 cpu")
@pytest.mark.parametrize("total_dtype", [F32, BF16], ids=str)
def test_of_many_rows_only_the_last_few_are_padded(machine, total_dtype):
    errors = errors_of_all_products(machine, (600, 16, 100), BF16, BF16, total_dtype)
    assert all(error < step_of(BF16) for error in errors), errors
    shapes = [(576, 16, 100), (32, 16, 100), (576, 100, 16), (32, 100, 16)]
    assert [product.shape for product in machine.done[:4]] == shapes


@on("plain cpu")
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_cpu_without_16_bit_products_does_them_in_float32(machine, dtype):
    case = make_head((80,), 16, 300, dtype)
    grads = gradients(fused(case, max_scratch_bytes=None), case, 3000.0)
    assert {product.dtype for product in machine.done} == {F32}
    assert_as_good_as_unfused(grads, case, 3000.0, dtype)


@on("bfloat16 cpu")
@pytest.mark.parametrize("scratch", [None, 64 * 1300, 20_000])
def test_a_bfloat16_head_in_padded_tiles(machine, scratch):
    case = make_head((150,), 8, 600, BF16)
    grads = gradients(fused(case, max_scratch_bytes=scratch), case)
    assert {product.dtype for product in machine.done} == {BF16}
    assert_as_good_as_unfused(grads, case, 1.0, BF16)


@on("onednn cpu")
@pytest.mark.parametrize(("rows", "scratch"), [(40, None), (200, 300_000)])
def test_a_float32_head_on_onednn(machine, rows, scratch):
    case = make_head((rows,), 64, 321)
    strided = case._replace(matrix=case.matrix.detach().t().contiguous().t().requires_grad_())
    for each in (case, strided):
        machine.done.clear()
        assert_right(fused(each, max_scratch_bytes=scratch), each)
        assert sum(product.name == "onednn_product" for product in machine.done) >= 6


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_temporaries_are_small_whatever_the_rows(dtype):
    rows, features, classes = 20_001, 8, 512
    logits, hidden = (torch.zeros(rows, n, dtype=dtype) for n in (classes, features))
    weight = torch.zeros(classes, features, dtype=dtype)
    with torch.profiler.profile(profile_memory=True) as profile:
        products.write_logits(logits, hidden, weight, weight[:, 0])
        products.write_hidden_gradient(hidden, logits, weight)
        products.add_weight_gradient(weight, logits, hidden, True)
        products.add_bias_gradient(torch.empty(classes), logits, True)
    events = profile.profiler.kineto_results.events()
    assert 0 < max(event.nbytes() for event in events) <= 2 << 20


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

    products.widest_call.cache_clear()
    monkeypatch.setattr(torch, "addmm", fail)
    with pytest.raises(type(error), match="CUDA"):
        products.widest_call(CPU, BF16)
    assert products.widest_call.cache_info().currsize == 0


def test_the_default_dtype_does_not_mislead_the_choice():
    torch.set_default_dtype(F16)
    try:
        chosen = products.widest_call.__wrapped__(CPU, F16)
    finally:
        torch.set_default_dtype(F32)
    assert chosen is Call.PLAIN
