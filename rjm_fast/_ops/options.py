"""The one table of options. The functions, the modules, the operators and ``hf`` all read it."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _backends
from .._base import compat, storage
from .._base.checks import describe
from .._base.layout import real_dtype
from .._losses.loss import NO_EXTRAS, Extras, Options

# A value of return_stats for trainers: as "all", but the head spends no product on ignored rows.
COUNTED_STATS: Final = "_counted"

Check = Callable[[str, Any], Any]  # of a name and a value: it raises, or returns the value to use
_PLAIN_TYPES = frozenset((bool, int, float, str, type(None)))


def scalar_tensor(name: str, value: object) -> Tensor | None:
    """Return a value that is a tensor, once it proves to be one real number."""
    if is_dynamo_compiling() and isinstance(value, np.ndarray):  # as it sees a NumPy number
        value = torch.as_tensor(value)
    if not isinstance(value, Tensor):
        return None
    if name == "normalizer" and value.dim() and value.numel() == 1:  # as DataParallel hands it over
        value = value.reshape(())
    has_tangent = (
        compat.is_in_forward_mode() and not compat.is_tracing() and compat.has_tangent(value)
    )
    may_learn = name == "logit_scale"
    if (
        value.dim() != 0
        or value.is_complex()
        or ((value.requires_grad or has_tangent) and not may_learn)
    ):
        kind = "a real 0-d tensor" if may_learn else "a real 0-d tensor without gradient"
        raise ValueError(f"{name} must be a number or {kind}, got {describe(value)}")
    return value


def constant(name: str, value: Any) -> Any:
    """Give torch.compile the value of a NumPy number that decides what is traced."""
    if not (is_dynamo_compiling() and isinstance(value, np.ndarray)):
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    if torch.as_tensor(value).dtype not in (torch.int64, torch.float64):
        raise TypeError(
            f"torch.compile can read {name} from a NumPy int64 or float64, but from no other NumPy "
            "type; pass its .item()"
        )
    return guard_scalar(value.item())


def check_number(name: str, value: Any) -> Any:
    """Return a float, or a symbolic one. A tensor is read."""
    kind = type(value)
    if kind is float or kind is torch.SymFloat or kind is torch.SymInt:
        return value
    if kind is int:
        return value * 1.0
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        storage.check_not_freed(name, value)
        return float(value)
    if kind is not bool and isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"{name} must be a number, got {describe(value)}")


def is_free_to_read(name: str, value: Tensor) -> bool:
    """Whether reading the tensor costs no sync, and hides nothing from a trace."""
    return not compat.is_tracing() and value.is_cpu and storage.is_readable(name, value)


def read_if_free(name: str, value: Any) -> Any:
    tensor = scalar_tensor(name, value)
    if tensor is None:
        return value
    return float(tensor) if is_free_to_read(name, tensor) else tensor


def _in_range(lowest: float, highest: float, description: str) -> Check:
    """Return the check of a number. A 0-d tensor passes, and is checked when it is read."""

    def check(name: str, value: Any) -> Any:
        if type(value) is not float:
            if (tensor := scalar_tensor(name, value)) is not None:
                return tensor
            value = check_number(name, value)
        if not lowest <= value <= highest:
            raise ValueError(f"{name} must be {description}, got {value}")
        return value

    return check


_fraction = _in_range(0.0, 1.0, "in [0, 1]")
_positive = _in_range(1e-307, 1e308, "positive and finite")
_non_negative = _in_range(0.0, 1e308, "finite and at least 0")
_mixture_weight = _in_range(
    1e-307,
    1 - 2**-53,
    "above 0 and below 1 (for the two KL divergences, leave it out and pass q=0 or q=1)",
)


def non_negative(name: str, value: Any) -> Any:
    return _non_negative(name, check_number(name, value))


def integer(name: str, value: Any) -> int:
    value = constant(name, value)
    if isinstance(value, bool | Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {describe(value)}")
    return value if type(value) is int else value.__index__()  # Dynamo cannot trace it on an int


def _index(name: str, value: Any) -> Any:
    if type(value) is not int:
        tensor = scalar_tensor(name, value)
        if tensor is not None and not (tensor.is_floating_point() or tensor.dtype is torch.bool):
            return tensor
        value = integer(name, value)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return value


def _size(name: str, value: Any) -> int:
    value = constant(name, value)
    if isinstance(value, Tensor):  # it decides what is allocated, so a trace could not follow it
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    if not 1 <= check_number(name, value) < 2**63:
        raise ValueError(f"{name} must be a positive size, got {value}")
    return int(value)


def _count(name: str, value: Any) -> int:
    if (count := integer(name, value)) < 1:
        raise ValueError(f"{name} must be a positive integer, got {count}")
    return count


def flag(name: str, value: Any) -> bool:
    if value is False or value is True:
        return value
    value = constant(name, value)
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
    taken_by: str = "logits head trainer"  # which of the RJM family's interfaces
    on_device: bool = False  # whether a kernel reads a 0-d tensor where it is, with no sync


TABLE = {
    "weight": Option(None, _with_the_inputs),
    "ignore_index": Option(-100, _index),
    "reduction": Option("mean", _reduction, "logits head"),
    "label_smoothing": Option(0.0, _fraction),
    "q": Option(0.5, _fraction, on_device=True),
    "ce_weight": Option(0.0, _non_negative, on_device=True),
    "logit_scale": Option(1.0, _positive),
    "softcap": Option(None, _positive),
    "z_loss": Option(0.0, _non_negative),
    "k": Option(1, _count, ""),
    "jsd_beta": Option(None, _mixture_weight, ""),
    "temperature": Option(1.0, _positive, ""),
    "teacher_logit_scale": Option(1.0, _positive, ""),
    "teacher_softcap": Option(None, _positive, ""),
    "sample_weight": Option(None, _with_the_inputs, "logits head"),
    "normalizer": Option(None, _non_negative, "logits head", on_device=True),
    "return_stats": Option(False, _stats, "logits head"),
    "inplace_backward": Option(False, flag, "logits"),
    "backend": Option("auto", _backend),
    "process_group": Option(None, _with_the_inputs, "logits head"),
    "class_range": Option(None, _with_the_inputs, "logits head"),
    "max_scratch_bytes": Option(None, _size, "head trainer"),
    "skip_ignored": Option(None, flag, "head trainer"),
    "grad_samples": Option(None, _count, "head trainer"),
}


def defaults(*takers: str) -> dict[str, Any]:
    """Return the options that all of these take ("logits", "head", "trainer"), as they default."""
    return {
        name: option.default
        for name, option in TABLE.items()
        if set(takers) <= set(option.taken_by.split())
    }


def checked(reduction: Any, normalizer: Any = None, **options: Any) -> dict[str, Any]:
    """Return a call's options, of which any number may still be a tensor.

    `reduction` becomes `reduce`, and a `normalizer` that is None for the mean's own denominator.
    """
    if reduction != "mean":
        _reduction("reduction", reduction)
        if normalizer is not None:
            raise ValueError(f"normalizer needs reduction='mean', got reduction={reduction!r}")
        normalizer = 1.0
    options["normalizer"] = normalizer
    for name, value in options.items():
        option = TABLE[name]
        if value is not option.default:
            options[name] = option.check(name, value)
    options["reduce"] = reduction != "none"
    return options


def check_values(given: Mapping[str, Any]) -> None:
    """Check options that are kept for later calls, as a module's are."""
    options = checked(**{"reduction": "mean", **given})
    for name, value in tensors_among(options).items():
        if TABLE[name].check is not _with_the_inputs and is_free_to_read(name, value):
            _read(name, value.detach())


def extras_of(return_stats: Any) -> Extras:
    if return_stats is False:
        return NO_EXTRAS
    value = _stats("return_stats", return_stats)
    return Extras(stats=bool(value), entropy=isinstance(value, str))


def tensors_among(options: Options) -> dict[str, Tensor]:
    if not is_dynamo_compiling() and _PLAIN_TYPES.issuperset(map(type, options.values())):
        return {}
    return {name: value for name, value in options.items() if isinstance(value, Tensor)}


def _read(name: str, value: Tensor) -> Any:
    storage.check_not_freed(name, value)
    return TABLE[name].check(name, int(value) if name == "ignore_index" else float(value))


def moved_to(value: Tensor, device: torch.device) -> Tensor:
    return value.to(device, non_blocking=device.type == "cuda")


def read_tensors(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Make checked numbers of the tensors among the options, as kernels take them.

    Those that a kernel can read on a GPU stay there, and their range goes unchecked.
    """
    found = {}
    for name, value in tensors_among(options).items():
        stays = TABLE[name].on_device and not (value.is_cpu and storage.is_readable(name, value))
        found[name] = moved_to(value, device) if stays else _read(name, value)
    return options | found if found else options


def keep_tensors(options: dict[str, Any], like: Tensor) -> dict[str, Any]:
    """Put the tensors among the options beside the logits, for a trace of ordinary operations."""
    found = {}
    for name, value in tensors_among(options).items():
        is_exact = name in ("ignore_index", "q", "jsd_beta")  # 1 - q must come before any rounding
        found[name] = moved_to(value if is_exact else value.to(real_dtype(like.dtype)), like.device)
    return options | found


# Kernels only multiply by these, so the smallest do no harm.
_MAY_BE_TINY = ("label_smoothing", "q", "ce_weight", "z_loss")


def check_magnitudes(options: Options, dtype: torch.dtype) -> None:
    """Refuse numbers so large or small that the kernels' arithmetic would lose them."""
    for name, value in options.items():
        is_extreme = type(value) is float and value and not 1e-32 <= value <= 1e32
        if is_extreme and (value > 1 or name not in _MAY_BE_TINY):
            _check_magnitude(name, value, dtype)
    if type(softcap := options.get("softcap")) is float and type(options["logit_scale"]) is float:
        _check_magnitude("logit_scale / softcap", options["logit_scale"] / softcap, dtype)


def _check_magnitude(name: str, value: float, dtype: torch.dtype) -> None:
    # The margin is for the constants and the logits that it meets.
    limit = 1e290 if dtype is torch.float64 else 1e32
    if not 1 / limit <= value <= limit:
        raise ValueError(
            f"{name} must be between {1 / limit:g} and {limit:g} where the loss is computed in "
            f"{real_dtype(dtype)}, got {value}"
        )
