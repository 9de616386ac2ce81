"""The C++ kernel: in this process on each instruction set, sanitized, and on emulated Arm."""

import functools
import platform
import shutil

import pytest

from buildsys import cpu, toolchain
from rjm_fast import _backends
from rjm_fast._backends.cpu import CpuBackend

from ..native import builds, remote
from .subject import Subject


def _served(label, compiler, flags, variant, emulator=()):
    def describe(plan):
        command = [*compiler, *toolchain.COMPILE_FLAGS, *toolchain.warning_flags(), *flags]
        objects = cpu.compile_kernels(plan, command, [variant])
        objects.append(plan.compile(remote.HERE / "cpu_server.cpp", "server", command))
        return plan.link(objects, "server", [*compiler, *flags, "-pthread"])

    return remote.RemoteBackend(label, [*emulator, builds.build(label, describe)])


def _sanitized(label, variant, *flags):
    always_stream = "-DRJM_STREAM_FROM_BYTES=0"
    return _served(
        label, toolchain.find_compiler(), [*remote.SANITIZE, "-O0", always_stream, *flags], variant
    )


def _sanitized_best():
    return _sanitized("cpu-sanitized", CpuBackend().instruction_set)


def _sanitized_widest():
    # The portable code at AVX-512's width: all of that variant but its intrinsics.
    # Its shards are so small that the suite's wide rows take split-K, and it holds no whole tile
    # of a distillation's rows in lanes.
    sizes = ("-DRJM_SHARD_CLASSES=200", "-DRJM_MOST_HELD_CLASSES=0")
    flags = ("-DRJM_PORTABLE_BYTES=64", *sizes, "-Wno-psabi")
    return _sanitized("cpu-sanitized-512", "baseline", *flags)


def _emulated_neon():
    if platform.machine() in ("aarch64", "arm64"):
        pytest.skip("NEON is what the subject 'cpu' runs here")
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        remote.missing("needs the packages g++-aarch64-linux-gnu and qemu-user")
    return _served(
        "cpu-neon", ["aarch64-linux-gnu-g++"], ["-O2", "-static"], "neon", ["qemu-aarch64"]
    )


SUBJECTS = [
    Subject("cpu-best", name="cpu", public=True),
    *(
        Subject(f"cpu-{name}", make=functools.partial(CpuBackend, name))
        for name in getattr(_backends.load("cpu"), "instruction_sets", [])[1:]
    ),
    Subject("cpu-sanitized", make=_sanitized_best, marks=(pytest.mark.slow,)),
    Subject("cpu-sanitized-512", make=_sanitized_widest, marks=(pytest.mark.slow,)),
    Subject("cpu-neon", make=_emulated_neon, marks=(pytest.mark.slow,)),
]
