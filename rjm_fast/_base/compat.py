"""Every private API of torch that the package uses.

Each has a stand-in for a torch that lacks it. The stand-in gives the answer that selects the safe
route, which may be slower or take more memory.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing as _is_jit_tracing  # type: ignore[attr-defined]

Returned = TypeVar("Returned")

PRESENT: dict[str, bool] = {}  # by path under torch


def _private(path: str, otherwise: Any) -> Any:
    try:
        found = operator.attrgetter(path)(torch)
    except AttributeError:
        PRESENT[path] = False
        return otherwise
    PRESENT[path] = True
    return found


# The base class of torch's losses, by which some libraries recognise one.
if TYPE_CHECKING:
    from torch.nn.modules.loss import _WeightedLoss

    WeightedLoss: TypeAlias = _WeightedLoss
else:
    WeightedLoss = torch.nn.CrossEntropyLoss.__base__


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """Translate the two deprecated arguments, with torch's own warning."""
    return torch.nn.CrossEntropyLoss(size_average=size_average, reduce=reduce).reduction


# Tracers. All of these are local to a thread, unlike torch.compiler.is_compiling.

_count_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
_jit_tracing_state = _private("_C._get_tracing_state", lambda: _is_jit_tracing() or None)
_PRE_DISPATCH = _private("_C.DispatchKey.PreDispatch", None)
_has_dispatch_key = _private("_C._dispatch_tls_is_dispatch_key_included", None)
_PROXY_MODE = _private("_C._TorchDispatchModeKey.PROXY", None)
_get_dispatch_mode = _private("_C._get_dispatch_mode", None)
_SEES_EXPORT_FLAG = _private("compiler._is_exporting_flag", None) is not None
_SEES_PRE_DISPATCH = _PRE_DISPATCH is not None and _has_dispatch_key is not None


def is_tracing() -> bool:
    """Whether something watches operations, and would miss a direct call to a kernel."""
    return (
        is_dynamo_compiling()
        or _count_dispatch_modes() > 0
        or _jit_tracing_state() is not None
        or not _SEES_PRE_DISPATCH
        or _has_dispatch_key(_PRE_DISPATCH)
    )


def is_jit_tracing() -> bool:
    return not is_dynamo_compiling() and _jit_tracing_state() is not None


def is_in_torch_export() -> bool:
    # Under torch.compile, torch 2.10 and 2.11 take `torch.compiler.is_exporting()` for true.
    return torch.compiler._is_exporting_flag if _SEES_EXPORT_FLAG else torch.compiler.is_exporting()


def is_exporting() -> bool:
    """Whether operations are recorded into a program that may outlive this process."""
    if is_dynamo_compiling():
        return is_in_torch_export()
    if not _SEES_PRE_DISPATCH or _PROXY_MODE is None or _get_dispatch_mode is None:
        return True
    return _has_dispatch_key(_PRE_DISPATCH) or _get_dispatch_mode(_PROXY_MODE) is not None


# Unlike the public one, it does not import the compiler.
@_private("_disable_dynamo", torch.compiler.disable)  # type: ignore[untyped-decorator]
def untraced(function: Callable[..., Returned], *arguments: Any) -> Returned:
    """Call the function outside torch.compile's graph."""
    return function(*arguments)


# Derivatives that no kernel computes.

_in_function_transform = _private("_C._are_functorch_transforms_active", lambda: True)
_SEES_DUAL_LEVEL = _private("autograd.forward_ad._current_level", None) is not None


def is_transformed(tensors: Iterable[Any]) -> bool:
    """Whether ``torch.func`` is active, or one of the values is a dual tensor."""
    if _in_function_transform():
        return True
    if not is_in_forward_mode():
        return False
    # The level is shared by all threads, so it does not say that these tensors have tangents.
    return is_dynamo_compiling() or any(has_tangent(tensor) for tensor in tensors)


def is_in_forward_mode() -> bool:
    return not _SEES_DUAL_LEVEL or forward_ad._current_level >= 0


def has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def may_be_differentiated(tensor: Tensor) -> bool:
    if tensor.requires_grad:
        return True
    if is_tracing():
        return is_transformed((tensor,))
    return has_tangent(tensor) or torch.func.debug_unwrap(tensor) is not tensor


@contextlib.contextmanager
def own_graph() -> Iterator[None]:
    """Let a kernel use autograd, which is off inside an operator, unseen by checkpoints."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


# Kinds of tensor.

_TRACING_TENSORS = (
    _private("_subclasses.fake_tensor.FakeTensor", None),
    _private("_subclasses.functional_tensor.FunctionalTensor", None),
)
is_zero_tensor = _private("Tensor._is_zerotensor", lambda tensor: False)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass that redefines its operations, tracing's own aside."""
    kind = type(tensor)
    return (
        kind is not Tensor
        and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        and kind not in _TRACING_TENSORS
    )


def has_own_storage(value: object) -> bool:
    """Whether this is a tensor of a class that keeps its values in its storage."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def tensor_without_storage(
    kind: type[Returned], shape: Any, dtype: torch.dtype, device: torch.device
) -> Returned:
    """Return a contiguous tensor of a subclass that gets all its operations to compute."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)  # type: ignore


# What such a tensor gets for a change of dtype or device. Without it, none is recognised.
CONVERSION = _private("ops.aten._to_copy.default", None)


def is_dtensor(value: object) -> bool:
    if type(value) is Tensor:
        return False
    # Importing the module is slow, and whoever has a DTensor has done it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def wait_for_collective(tensor: Tensor) -> Tensor:
    """Unwrap the result of a collective: an operation that is no view waits for it."""
    return tensor.clone() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


# Saved tensors, and the graph behind a tensor.

_top_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: ())
_without_dispatch_modes = _private("_C._DisableTorchDispatch", contextlib.nullcontext)
_SEES_VERSIONS = _private("Tensor._version", None) is not None
_next_sequence_number = _private("_C._autograd._get_sequence_nr", lambda: None)
_BUILT_IN_NODES = _private("_C._functions", None)
is_graph_retained: Callable[[], bool] = _private(
    "_C._autograd._get_current_graph_task_keep_graph", lambda: True
)


def has_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks are active, as they are under activation checkpointing."""
    return not is_dynamo_compiling() and _top_saved_tensor_hooks(True) is not None


def track_version(tensor: Tensor) -> Callable[[], bool]:
    """Return a test of whether the tensor was changed in place. It holds none of its memory."""
    with _without_dispatch_modes():
        if not _SEES_VERSIONS:
            copy = tensor.detach().clone()
            return lambda: not torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True)
        counter = tensor.detach()
        counter.data = tensor.new_empty(0)  # it keeps the version counter
    version = counter._version
    return lambda: counter._version != version


# Nodes whose result may be their first input's memory, and those that fill their result's
# memory and never keep it for backward. Any other node may keep it.
# fmt: off
_VIEW_NODES = {
    "Alias", "Permute", "ReshapeAlias", "Select", "Slice", "Squeeze", "T", "Transpose",
    "UnsafeView", "Unsqueeze", "View",
}
_FORGETFUL_NODES = {
    "Add", "Addmm", "Addmv", "Baddbmm", "Bmm", "Cat", "Clone", "Convolution", "Div", "Index",
    "IndexSelect", "Linear", "MaskedFill", "Mm", "Mul", "Mv", "Neg", "Stack", "Sub", "ToCopy",
    "UpsampleBilinear2D", "UpsampleNearest2D", "UpsampleTrilinear3D", "Where",
}
# fmt: on


def is_fresh_and_unshared(tensor: Tensor) -> bool:
    """Whether no node of the autograd graph can have kept this tensor's values.

    That is so if operations that are known not to keep their result made it, and nothing else has
    been added to the graph since: autograd numbers its nodes in the order of their making.
    """
    node: Any = tensor.grad_fn
    number = _next_sequence_number()
    if number is None or not _SEES_VERSIONS:
        return False
    writers_left = tensor._version + 1  # each change in place has put one more node in the chain
    while writers_left:
        number -= 1
        name = _built_in_name(node)
        if not (name in _VIEW_NODES or name in _FORGETFUL_NODES) or node._sequence_nr() != number:
            return False
        writers_left -= name in _FORGETFUL_NODES
        node = node.next_functions[0][0]
    return True


def _built_in_name(node: Any) -> str | None:
    """Return the operation of a built-in node that has saved nothing through hooks."""
    kind = type(node)
    if getattr(_BUILT_IN_NODES, kind.__name__, None) is not kind or not hasattr(
        node, "_sequence_nr"
    ):
        return None
    for name in vars(kind):
        if name.startswith("_raw_saved_"):
            slot = getattr(node, name)
            saved = slot if isinstance(slot, tuple) else (slot,)
            if any(getattr(each, "unpack_hook", True) for each in saved):
                return None
    return kind.__name__.partition("Backward")[0]


_is_tangent_enabled: Callable[[], bool] = _private("_C._is_fwd_grad_enabled", lambda: False)


def is_inside_function() -> bool:
    """Whether this may be the forward of an autograd Function, given that gradients are off."""
    # Unlike no_grad, a Function also turns forward-mode AD off.
    return not (_is_tangent_enabled() or torch.is_inference_mode_enabled())


_engine = _private("autograd.Variable._execution_engine", None)


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook, have the callback run when this backward pass ends, or else at once."""
    if _engine is None:
        callback()
    else:
        _engine.queue_callback(callback)


# Modules' hooks.

HOOK_KINDS = ("forward_pre", "forward", "backward_pre", "backward")
_GLOBAL_HOOKS = [
    _private(f"nn.modules.module._global_{kind}_hooks", {0: "unknown"}) for kind in HOOK_KINDS
]


def module_hooks(module: torch.nn.Module, kinds: tuple[str, ...] = HOOK_KINDS) -> list[object]:
    """Return the module's hooks. Where torch does not show them, a string stands for them."""
    tables = [getattr(module, f"_{kind}_hooks", {0: "unknown"}) for kind in kinds]
    return [hook for table in tables for hook in table.values()]


# The method of a module by which nn.DataParallel copies it.
REPLICATE_METHOD = "_replicate_for_data_parallel"


def has_global_module_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


# Devices.

_CPU_FEATURES = [
    _private(f"cpu.{name}", lambda: False)
    for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
]


def has_bfloat16_products() -> bool:
    """Whether this CPU multiplies bfloat16 matrices faster than float32 ones."""
    return torch.backends.mkldnn.is_available() and any(has() for has in _CPU_FEATURES)


# The public calls that reach oneDNN copy each operand and the result.
_onednn_linear = _private("ops.mkldnn._linear_pointwise", None)
_cpu_capabilities = _private("cpu.get_capabilities", dict)


@functools.cache
def _has_slow_mkl() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors."""
    has_both = torch.backends.mkl.is_available() and _onednn_linear is not None
    is_amd = _cpu_capabilities().get("cpu_name", "").startswith("AMD")
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def prefers_onednn() -> bool:
    """Whether `onednn_product` multiplies large float32 matrices faster than ``torch.mm``."""
    return _has_slow_mkl() and bool(torch.backends.mkldnn.enabled)


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right``. `right` or its transpose must be contiguous."""
    return _onednn_linear(left, right.t(), None, "none", [], "")


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is recording the work on this tensor."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


# The public call builds a Stream object each time.
current_cuda_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# The public call first checks, through three Python functions, that CUDA is initialised.
current_cuda_device: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
