"""The one table of options. The checks, the modules, the operators and ``hf`` all read it."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple, TypedDict, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _backends
from .._backends.interface import NO_EXTRAS, Extras, Options, real_dtype
from . import compat, memory

# A value of return_stats for trainers: as "all", but the head spends no product on ignored rows.
COUNTED_STATS: Final = "_counted"

Check = Callable[[str, Any], Any]  # of a name and a value: it raises, or returns the value to use
AnyOptions = TypeVar("AnyOptions", bound=tuple[Any, ...])  # a loss's named tuple of options
_PLAIN_TYPES = frozenset((bool, int, float, str, type(None)))


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        gradient = " that requires grad" if value.requires_grad else ""
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}{gradient}"
    return f"{value!r:.60} ({type(value).__name__})"


def _as_scalar_tensor(name: str, value: Any) -> Tensor | None:
    """Return a value that is a tensor, once it proves to be one real number without gradient."""
    if is_dynamo_compiling() and isinstance(value, np.ndarray):  # as it sees a NumPy number
        value = torch.as_tensor(value)
    if not isinstance(value, Tensor):
        return None
    if name == "normalizer" and value.dim() and value.numel() == 1:  # as DataParallel hands it over
        value = value.reshape(())
    has_tangent = (
        compat.is_in_forward_mode() and not compat.is_tracing() and compat.has_tangent(value)
    )
    if value.dim() != 0 or value.is_complex() or value.requires_grad or has_tangent:
        raise ValueError(
            f"{name} must be a number or a real 0-d tensor without gradient, got {describe(value)}"
        )
    return value


def check_number(name: str, value: Any) -> Any:
    """Return a float, or a symbolic one. A tensor is read."""
    kind = type(value)
    if kind is float or kind is torch.SymFloat or kind is torch.SymInt:
        return value
    if kind is int:
        return value * 1.0
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        memory.check_storage(name, value)
        return float(value)
    if kind is not bool and isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"{name} must be a number, got {describe(value)}")


def _is_free_to_read(name: str, value: Tensor) -> bool:
    return not compat.is_tracing() and value.is_cpu and memory.is_readable(name, value)


def read_if_free(name: str, value: Any) -> Any:
    """Turn a 0-d tensor into a number where that costs no sync and hides nothing from a trace."""
    tensor = _as_scalar_tensor(name, value)
    if tensor is None:
        return value
    return float(tensor) if _is_free_to_read(name, tensor) else tensor


def in_range(lowest: float, highest: float, description: str) -> Check:
    """Return the check of a number, or of a 0-d tensor.

    A tensor is left for `read_tensors` on a GPU, in a trace, and where a checkpoint reads it twice.
    """

    def check(name: str, value: Any) -> Any:
        if type(value) is not float:
            tensor = _as_scalar_tensor(name, value)
            if tensor is None:
                value = check_number(name, value)
            elif _is_free_to_read(name, tensor) and not compat.has_saved_tensor_hooks():
                value = float(tensor)
            else:
                return tensor
        if not lowest <= value <= highest:
            raise ValueError(f"{name} must be {description}, got {value}")
        return value

    return check


fraction = in_range(0.0, 1.0, "in [0, 1]")
positive = in_range(1e-307, 1e308, "positive and finite")
_non_negative = in_range(0.0, 1e308, "finite and at least 0")


def non_negative(name: str, value: Any) -> Any:
    return _non_negative(name, check_number(name, value))


def _mixture_weight(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    value = check_number(name, value)
    if not 0 < value < 1:
        raise ValueError(
            f"{name} must be above 0 and below 1, got {value}; for the two KL divergences, leave "
            "it out and pass q=0 or q=1"
        )
    return value


def _index(name: str, value: Any) -> Any:
    if type(value) is not int:
        tensor = _as_scalar_tensor(name, value)
        if tensor is not None and not (tensor.is_floating_point() or tensor.dtype is torch.bool):
            return tensor
        if tensor is not None or isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {describe(value)}")
        value = value.__index__()
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return value


def _size(name: str, value: Any) -> int:
    if isinstance(value, Tensor):  # it decides what is allocated, so a trace could not follow it
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    if not 1 <= check_number(name, value) < 2**63:
        raise ValueError(f"{name} must be a positive size, got {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if value is False or value is True:
        return value
    if value is None or (isinstance(value, int | np.bool_) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {describe(value)}")


def _reduction(name: str, value: Any) -> str:
    if value not in ("mean", "sum", "none"):
        raise ValueError(f"{name} must be 'mean', 'sum' or 'none', got {value!r}")
    return value


def _stats(name: str, value: Any) -> bool | str:
    if isinstance(value, str) and value not in ("all", COUNTED_STATS):
        raise ValueError(f"{name} must be False, True or 'all', got {value!r}")
    return value if isinstance(value, str) else flag(name, value)


def _backend(name: str, value: Any) -> str:
    _backends.check_name(value)
    return value


def _with_the_inputs(name: str, value: Any) -> Any:
    """For options that can only be judged beside the input."""
    return value


class Option(NamedTuple):
    default: Any  # if it is None, None is always accepted
    check: Check
    taken_by: str = "logits head trainer"
    may_be_tensor: bool = False  # whether a kernel reads a 0-d tensor on its device, with no sync
    kernel_type: str = ""  # "int" or "float", if it is a field of a loss's options for its kernels


TABLE = {
    "weight": Option(None, _with_the_inputs),
    "ignore_index": Option(-100, _index, kernel_type="int"),
    "reduction": Option("mean", _reduction, "logits head"),
    "label_smoothing": Option(0.0, fraction, kernel_type="float"),
    "q": Option(0.5, fraction, may_be_tensor=True, kernel_type="float"),
    "ce_weight": Option(0.0, _non_negative, may_be_tensor=True, kernel_type="float"),
    "logit_scale": Option(1.0, positive, kernel_type="float"),
    "softcap": Option(None, positive, kernel_type="float"),
    "z_loss": Option(0.0, _non_negative, kernel_type="float"),
    "jsd_beta": Option(None, _mixture_weight, "distillation", kernel_type="float"),
    "temperature": Option(1.0, positive, "distillation", kernel_type="float"),
    "teacher_logit_scale": Option(1.0, positive, "distillation", kernel_type="float"),
    "teacher_softcap": Option(None, positive, "distillation", kernel_type="float"),
    "sample_weight": Option(None, _with_the_inputs, "logits head"),
    "normalizer": Option(None, _non_negative, "logits head", may_be_tensor=True),
    "return_stats": Option(False, _stats, "logits head"),
    "inplace_backward": Option(False, flag, "logits"),
    "backend": Option("auto", _backend),
    "process_group": Option(None, _with_the_inputs, "logits head"),
    "class_range": Option(None, _with_the_inputs, "logits head"),
    "max_scratch_bytes": Option(None, _size, "head trainer"),
    "skip_ignored": Option(None, flag, "head trainer"),
}


def defaults(*takers: str) -> dict[str, Any]:
    """Return the options that all of these take ("logits", "head", "trainer"), as they default."""
    return {
        name: option.default
        for name, option in TABLE.items()
        if set(takers) <= set(option.taken_by.split())
    }


class SharedKeywords(TypedDict, total=False):
    """For type checkers: the keywords that every loss of the family takes."""

    logit_scale: float
    softcap: float | None
    z_loss: float
    sample_weight: Tensor | None
    normalizer: float | Tensor | None
    backend: str
    process_group: Any
    class_range: tuple[int, int] | None


class MixtureKeywords(TypedDict, total=False):
    """Those that choose a member of the family."""

    q: float | Tensor
    ce_weight: float | Tensor


class TorchKeywords(TypedDict, total=False):
    """Those that the losses on logits take by position."""

    weight: Tensor | None
    reduction: str
    label_smoothing: float


def check_value(name: str, value: Any) -> Any:
    option = TABLE[name]
    if value is None and option.default is None:
        return None
    value = option.check(name, value)
    if option.check is not _with_the_inputs and isinstance(value, Tensor):
        return _read(name, value) if _is_free_to_read(name, value) else value
    return value


def _read(name: str, value: Tensor) -> Any:
    memory.check_storage(name, value)
    option = TABLE[name]
    return option.check(name, int(value) if option.kernel_type == "int" else float(value))


def check_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every option of the table: checked if it is given, and otherwise its default."""
    values = {
        name: check_value(name, given[name]) if name in given else option.default
        for name, option in TABLE.items()
    }
    check_reduction(values["reduction"], values["normalizer"])
    return values


def check_reduction(reduction: Any, normalizer: Any) -> tuple[bool, Any]:
    """Return the `reduce` and the `divisor` of a loss's options."""
    if reduction == "mean":
        return True, normalizer if normalizer is None else _non_negative("normalizer", normalizer)
    _reduction("reduction", reduction)
    if normalizer is not None:
        raise ValueError(f"normalizer needs reduction='mean', got reduction={reduction!r}")
    return reduction == "sum", 1.0


def remembered(check: Callable[..., AnyOptions]) -> Callable[..., AnyOptions]:
    """Cache a check of options by their values, as long as those are plain."""

    @functools.lru_cache(maxsize=256, typed=True)  # -100.0 equals -100, and is no ignore_index
    def known(*values: Any) -> AnyOptions:
        if not _PLAIN_TYPES.issuperset(map(type, values)):
            raise TypeError
        return check(*values)

    @functools.wraps(check)
    def recall(*values: Any) -> AnyOptions:
        if not is_dynamo_compiling():
            try:
                return known(*values)
            except TypeError:
                pass  # a tensor, or a wrong type that the check will name
        return check(*values)

    return recall


@remembered
def _check_but_normalizer(
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
    q: Any,
    ce_weight: Any,
    logit_scale: Any,
    softcap: Any,
    z_loss: Any,
) -> Options:
    return Options(
        _index("ignore_index", ignore_index),
        fraction("label_smoothing", label_smoothing),
        fraction("q", q),
        _non_negative("ce_weight", ce_weight),
        positive("logit_scale", logit_scale),
        0.0 if softcap is None else positive("softcap", softcap),
        _non_negative("z_loss", z_loss),
        *check_reduction(reduction, None),
    )


def check_options(
    ignore_index: Any = -100,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
    q: Any = 0.5,
    ce_weight: Any = 0.0,
    logit_scale: Any = 1.0,
    softcap: Any = None,
    z_loss: Any = 0.0,
    normalizer: Any = None,
) -> Options:
    """Return the options as backends take them, except that any number may still be a tensor."""
    options = _check_but_normalizer(
        ignore_index, reduction, label_smoothing, q, ce_weight, logit_scale, softcap, z_loss
    )
    if normalizer is None:
        return options
    return Options(*options[:7], *check_reduction(reduction, normalizer))


def for_kernels(values: Mapping[str, Any]) -> Options:
    """Call `check_options` with those of the values that it takes."""
    names = {*Options._fields, "reduction", "normalizer"} & TABLE.keys()
    return check_options(**{name: values[name] for name in names if name in values})


def extras_of(return_stats: Any) -> Extras:
    if return_stats is False:
        return NO_EXTRAS
    value = _stats("return_stats", return_stats)
    return Extras(stats=bool(value), entropy=isinstance(value, str))


def tensors_among(options: Any) -> dict[str, Tensor]:
    """Return the options that are tensors, under the names that users know."""
    if not is_dynamo_compiling() and _PLAIN_TYPES.issuperset(map(type, options)):
        return {}
    return {
        "normalizer" if field == "divisor" else field: value
        for field, value in zip(type(options)._fields, options, strict=True)
        if isinstance(value, Tensor)
    }


def to_real_on_device_of(value: Any, like: Tensor) -> Any:
    """Give a tensor option the device and real dtype of `like`; pass anything else through."""
    if not isinstance(value, Tensor):
        return value
    return value.to(like.device, real_dtype(like.dtype), non_blocking=like.is_cuda)


def read_tensors(options: AnyOptions, like: Tensor, traced: bool = False) -> AnyOptions:
    """Make checked numbers of the tensors among the options, or put them on `like`'s device.

    A kernel takes numbers, but for a few options that it reads on a GPU, whose range then goes
    unchecked. A trace of ordinary operations keeps every tensor.
    """
    values, fields = list(options), type(options)._fields  # type: ignore[attr-defined]
    for name, value in tensors_among(options).items():
        option, at = TABLE[name], fields.index("divisor" if name == "normalizer" else name)
        if traced or (
            option.may_be_tensor and not (value.is_cpu and memory.is_readable(name, value))
        ):
            is_real = option.kernel_type != "int"
            values[at] = to_real_on_device_of(value, like) if is_real else value.to(like.device)
        elif name == "label_smoothing":
            # A trace cannot see whether it is 0, and sizes the saved state for smoothing.
            values[at] = _read(name, value) or 5e-324
        else:
            values[at] = _read(name, value)
    return type(options)(*values)


def check_magnitudes(options: Options, dtype: torch.dtype) -> None:
    """Refuse numbers so large or small that the kernels' arithmetic would lose them."""
    _, _, _, ce_weight, logit_scale, softcap, z_loss, _, divisor = options[:9]
    for name, value in ("logit_scale", logit_scale), ("normalizer", divisor), ("softcap", softcap):
        if type(value) is float and not (1e-32 <= value <= 1e32 or value == 0):
            check_magnitude(name, value, dtype)
    for name, value in ("ce_weight", ce_weight), ("z_loss", z_loss):
        if type(value) is float and value > 1e32:
            check_magnitude(name, value, dtype)
    if type(softcap) is float and softcap and type(logit_scale) is float:
        check_magnitude("logit_scale / softcap", logit_scale / softcap, dtype)


def check_magnitude(name: str, value: float, dtype: torch.dtype) -> None:
    # The margin is for the constants and the logits that it meets.
    limit = 1e290 if dtype is torch.float64 else 1e32
    if not 1 / limit <= value <= limit:
        raise ValueError(
            f"{name} must be between {1 / limit:g} and {limit:g} where the loss is computed in "
            f"{real_dtype(dtype)}, got {value}"
        )
