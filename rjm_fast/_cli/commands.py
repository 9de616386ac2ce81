"""The subcommands of ``rjm-fast``."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import math
import sys
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _backends, rjm_loss
from .._backends.interface import Backend, BackendUnavailableError
from . import measurement, self_check
from .arguments import positive_integer, usable_device

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in self_check.DTYPES}
_COMPILED_MODULES = ("rjm_fast._cpu_kernels", "rjm_fast._cuda_kernels")
_PURE_PYTHON = """\
This installation is pure Python: it lacks the C++ and CUDA kernels. A GPU has the Triton kernels,
and a CPU only the slower PyTorch fallback. For the others, install a CPU or CUDA wheel, or build
from source with a compiler.
"""
_COPIES_IN_A_BENCH = 5  # the logits, a fresh copy, and cross entropy's three


def _devices() -> list[torch.device]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]


def _info(_: argparse.Namespace) -> int:
    stamp = measurement.stamp(torch.device("cpu"), backend="torch")
    print(", ".join(f"{name} {version}" for name, version in stamp["versions"].items()))
    print(f"{stamp['device']} ({stamp['system']})\n")
    if not any(map(importlib.util.find_spec, _COMPILED_MODULES)):
        print(_PURE_PYTHON)
    for name in _backends.LOADERS:
        backend = _backends.load(name)
        status = f"off: {backend}" if isinstance(backend, str) else f"on:  {backend.describe()}"
        print(f"{name:<7}{status}")
    print()
    for device in _devices():
        print(f"'auto' on {device} means {_backends.name_behind_auto(device)!r}")
        for name in _backends.PREFERRED[device.type]:
            backend = _backends.load(name)
            if isinstance(backend, Backend) and (refusal := backend.refusal(device)):
                print(f"  {name!r} cannot run there: {refusal}")
    return 0


def _check(_: argparse.Namespace) -> int:
    mismatches = 0
    for name in _backends.LOADERS:
        backend = _backends.load(name)
        if not isinstance(backend, Backend):
            print(f"{name}: not checked, as it is off: {backend}")
            continue
        for device in _devices():
            if refusal := backend.refusal(device):
                print(f"{name} on {device}: not checked: {refusal}")
                continue
            if name == "triton":
                print(f"{name} on {device}: compiling its kernels may take minutes", flush=True)
            findings = list(self_check.findings(name, device))
            failed = [finding for finding in findings if not finding.passed]
            matches = len(findings) - len(failed)
            print(f"{name} on {device}: {matches} of {len(findings)} match float64")
            for case, error, bound in failed:
                print(f"  MISMATCH {case}: relative error {error:.2g}, at most {bound:.2g} allowed")
            mismatches += len(failed)
    return 1 if mismatches else 0


def _check_fits(shape: list[int], dtype: torch.dtype, device: torch.device) -> None:
    """Judge beforehand: Linux grants more than it has, and then kills the process."""
    needed = _COPIES_IN_A_BENCH * math.prod(shape) * dtype.itemsize
    available = measurement.available_bytes(device)
    if available is not None and needed > available:
        raise ValueError(
            f"{' x '.join(map(str, shape))} is too large: timing it beside cross entropy needs "
            f"about {needed / 2**30:,.1f} GiB, and {device} has {available / 2**30:,.1f} GiB free"
        )


def _bench(arguments: argparse.Namespace) -> int:
    shape = [size for word in arguments.shape for size in word]
    if len(shape) < 2:
        raise ValueError("the shape needs rows and classes, as in: rjm-fast bench 2048 32000")
    device = arguments.device or _devices()[:2][-1]
    if not 0 <= arguments.label_smoothing <= 1:
        raise ValueError(f"--label-smoothing must be in [0, 1], got {arguments.label_smoothing}")
    _check_fits(shape, _DTYPES[arguments.dtype], device)
    logits = torch.randn(shape, device=device, dtype=_DTYPES[arguments.dtype], requires_grad=True)
    target = torch.randint(shape[1], shape[:1] + shape[2:], device=device)
    stamp = measurement.stamp(logits.device, arguments.backend)

    def trial(loss: Callable[..., Tensor]) -> Callable[[], object]:
        fresh = logits.clone()  # a model's output is no leaf, and may be overwritten
        smoothing = arguments.label_smoothing
        return lambda: torch.autograd.grad(loss(fresh, target, label_smoothing=smoothing), logits)

    ours = functools.partial(rjm_loss, backend=arguments.backend)
    losses: dict[str, Callable[..., Tensor]] = {
        "F.cross_entropy": F.cross_entropy,
        "rjm_loss": ours,
        "rjm_loss, inplace_backward": functools.partial(ours, inplace_backward=True),
    }
    trials = {name: functools.partial(trial, loss) for name, loss in losses.items()}
    seconds = measurement.time_interleaved(trials, device, arguments.rounds)
    peaks = {name: measurement.weigh(x, device).get("peak_bytes") for name, x in trials.items()}
    if arguments.json:
        results = [{"name": n, "seconds": seconds[n], "peak_bytes": peaks[n]} for n in trials]
        case = {"shape": shape, "dtype": arguments.dtype}
        print(json.dumps({"format": 1, "machine": stamp, **case, "results": results}, indent=2))
        return 0
    print(f"{' x '.join(map(str, shape))} {arguments.dtype}, forward and backward")
    print(f"{stamp['device']}; {stamp['backend']}; torch {torch.__version__}\n")
    print(f"{'':<28}{'ms':>10}{'speed-up':>10}{'extra MiB':>11}")
    for name, peak in peaks.items():
        speed_up = seconds["F.cross_entropy"] / seconds[name]
        memory = "n/a" if peak is None else f"{peak / 2**20:.0f}"
        print(f"{name:<28}{seconds[name] * 1e3:>10.3f}{speed_up:>9.1f}x{memory:>11}")
    return 0


def _sizes(text: str) -> list[int]:
    if "," in text:
        raise argparse.ArgumentTypeError(
            f"a comma, as in {text!r}, could part two sizes or a number's thousands: write "
            "1024 50 or 1024x50"
        )
    return [positive_integer(word) for word in text.lower().replace("x", " ").split()]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rjm-fast", description="Inspect and try rjm_fast.")
    commands = parser.add_subparsers(required=True, metavar="command")
    info = commands.add_parser("info", help="list the backends, and say why any is off")
    info.set_defaults(run=_info)
    check = commands.add_parser("check", help="compare every available backend with float64")
    check.set_defaults(run=_check)
    bench = commands.add_parser("bench", help="time your shape beside cross entropy")
    bench.set_defaults(run=_bench)
    bench.add_argument("shape", nargs="+", type=_sizes, help="N C [d1 ...], or as 2048x32000")
    bench.add_argument("--dtype", choices=_DTYPES, default="float32")
    bench.add_argument("--device", type=usable_device, help="default: the first GPU, or cpu")
    bench.add_argument("--backend", choices=["auto", *_backends.LOADERS], default="auto")
    bench.add_argument("--label-smoothing", type=float, default=0.0)
    bench.add_argument("--rounds", type=positive_integer, default=7)
    bench.add_argument("--json", action="store_true", help="print JSON in place of a table")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (BackendUnavailableError, ValueError, torch.OutOfMemoryError) as error:
        print(f"rjm-fast: {error}", file=sys.stderr)
        return 2
