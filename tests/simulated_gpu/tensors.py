"""CPU tensors that say they are on a GPU, and follow torch's rules for devices and syncs.

The device is a label on the storage, so views, saved tensors and `.data` keep it.
"""

import contextlib

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU, FIRST_GPU = torch.device("cpu"), torch.device("cuda", 0)

_PROPERTIES = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cpu.__get__: lambda device: device == CPU,
    Tensor.is_cuda.__get__: lambda device: device.type == "cuda",
    Tensor.get_device: lambda device: -1 if device.index is None else device.index,
}
# They take tensors of several devices, or name a device and make nothing on it.
_UNCHECKED = {
    *("__set__", "_has_compatible_shallow_copy_type", "_parse_to", "device"),
    *("expand_as", "view_as", "reshape_as", "is_same_size", "is_set_to", "result_type"),
}
_INDEXING = {"__getitem__", "__setitem__"}  # the indices may be on the CPU


def label(tensor, device):
    """Put the tensor on `device` unless it is on one already, and return where it is."""
    tensor = torch.func.debug_unwrap(tensor)
    if tensor.device != CPU:  # such as a meta tensor
        return tensor.device
    if not torch._C._has_storage(tensor):  # such as gradcheck's batched gradients
        return FIRST_GPU
    return vars(tensor.untyped_storage()).setdefault("simulated_device", device)


def device_of(tensor):
    """What autograd makes in C++ has no label, and is where the running node's results were."""
    running = torch._C._current_autograd_node()
    device = label(tensor, running.metadata.get("simulated_device", CPU) if running else CPU)
    if device.type == "cuda" and torch.is_grad_enabled() and tensor.grad_fn is not None:
        tensor.grad_fn.metadata["simulated_device"] = device
    return device


def tensors_in(*values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _label_gradient(grad, input):
    if grad is not None and label(grad, device_of(input)) != device_of(input):
        raise RuntimeError(f"invalid gradient: on {device_of(grad)}, not {device_of(input)}")


def _common_device(name, tensors):
    devices = [device_of(tensor) for tensor in tensors]
    # A 0-d CPU tensor goes with any device, unless it is the one that is written.
    is_in_place = name.endswith("_") and not name.endswith("__")  # `+=` arrives as `add_`
    binding = {
        device
        for position, (tensor, device) in enumerate(zip(tensors, devices, strict=True))
        if device != CPU
        or (tensor.dim() > 0 and name not in _INDEXING)
        or (position == 0 and is_in_place)
    }
    if len(binding) > 1:
        found = " and ".join(sorted(map(str, binding)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")
    return binding.pop() if binding else CPU


def _has_own_handler(kind):
    return kind is not Tensor and kind.__torch_function__ != torch.nn.Parameter.__torch_function__


def _autocast_of_gpus():
    enabled = torch.is_autocast_enabled("cuda")
    if not enabled and not torch.is_autocast_enabled("cpu"):
        return contextlib.nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype("cuda"), enabled)


class _SyncWatch(TorchDispatchMode):
    """Reports the operators within one call on a GPU whose result the host must wait for."""

    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, kwargs or {}
        if func.overloadpacket in (aten.index, aten.index_put_):
            syncs = any(index.dtype is torch.bool for index in tensors_in(args[1]))
        elif func in (aten.masked_fill.Tensor, aten.masked_fill_.Tensor):
            syncs = device_of(args[2]) != CPU
        elif torch.Tag.data_dependent_output in func.tags:
            syncs = label(args[0], FIRST_GPU) != CPU
        else:
            syncs = torch.Tag.dynamic_output_shape in func.tags and not kwargs.get("output_size")
        if syncs:
            self.runtime.sync(func)
        return func(*args, **kwargs)


class SimulatedTensors(TorchFunctionMode):
    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if any(_has_own_handler(kind) for kind in types):
            return NotImplemented  # the subclass's own handler then runs, and is simulated
        if func in _PROPERTIES:
            return _PROPERTIES[func](device_of(args[0]))
        if func == Tensor.grad.__get__:
            _label_gradient(grad := func(*args), args[0])
            return grad
        if name in _UNCHECKED:
            return func(*args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return self._differentiate(func, types, args, kwargs)
        if getattr(func, "__module__", "").endswith("ops.rjm_fast"):
            return self._look_inside(func, types, args, kwargs)
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as):
            return self._convert(name, *args, **kwargs)
        if func is torch.as_tensor and isinstance(args[0], Tensor):
            return self._convert("to", *args, **kwargs)
        if func is Tensor.copy_:
            self._transfer(device_of(args[1]), device_of(args[0]), *args[2:], **kwargs)
            return func(*args, **kwargs)
        return self._compute(func, name, args, kwargs)

    def _look_inside(self, func, types, args, kwargs):
        """Run a call that comes back to Python. Torch would leave this mode off for all of it."""
        with self:
            return torch.overrides.redispatch_function(func, types, args, kwargs)

    def _differentiate(self, func, types, args, kwargs):
        for tensor in tensors_in(args, kwargs):
            device_of(tensor)  # which tells its node
        grads = self._look_inside(func, types, args, kwargs)
        if func is torch.autograd.grad:
            for grad, input in zip(grads, args[1], strict=True):
                _label_gradient(grad, input)
        return grads

    def _transfer(self, source, destination, non_blocking=False):
        if source != destination and CPU in (source, destination) and not non_blocking:
            self.runtime.sync(f"a copy from {source} to {destination}")

    def _convert(self, name, tensor, *args, copy=False, **kwargs):
        source = device_of(tensor)
        if name == "cuda":
            args = (args[0] if args else kwargs.pop("device", "cuda"), *args[1:])
        elif name == "cpu":
            args = (CPU, *args)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = device_of(args[0])
        device = source if device is None else self.runtime.resolve(device)
        self._transfer(source, device, non_blocking)
        real = CPU if device.type == "cuda" else device
        moved = tensor.to(real, dtype, copy=copy or device != source, memory_format=layout)
        label(moved, device)
        if device != source and moved.grad_fn is not None:

            def move_back(grads, _):
                with torch._C.DisableTorchFunction():
                    self._transfer(device, source)
                    grads = tree_map_only(Tensor, torch.clone, grads)
                    for grad in tensors_in(grads):
                        label(grad, source)
                return grads

            moved.grad_fn.register_hook(move_back)
        return moved

    def _compute(self, func, name, args, kwargs):
        device = _common_device(name, tensors_in(args, kwargs))
        if name in _INDEXING and device != device_of(args[0]):
            raise RuntimeError(f"indices should be either on cpu or on {device_of(args[0])}")
        if kwargs.get("device") is not None:
            device = self.runtime.resolve(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if device.type == "cuda":
            result = self._compute_on_gpu(func, name, args, kwargs)
        else:
            result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            label(tensor, device)
        return result

    def _compute_on_gpu(self, func, name, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda device type tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in ("tolist", "tensor", "as_tensor", "new_tensor"):
            self.runtime.sync(name)  # a blocking copy, to or from Python's numbers
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        if dtype := kwargs.pop("out_dtype", None):  # products have it only on a GPU
            args = tree_map_only(Tensor, lambda factor: factor.to(dtype), args)
        # A dispatch mode is slow, and rjm_fast would take a lasting one for a tracer.
        is_watched = self.runtime.sync_debug_mode != "default"
        watch = _SyncWatch(self.runtime) if is_watched else contextlib.nullcontext()
        with _autocast_of_gpus(), watch:
            return func(*args, **kwargs)
