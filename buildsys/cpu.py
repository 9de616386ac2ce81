"""Builds ``rjm_fast._cpu_kernels``: the kernel once for each instruction set, and its driver."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from . import toolchain
from .ninja import CSRC, Plan

VARIANT_FLAGS = {
    "avx512": ["-DRJM_AVX512", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
    "avx2": ["-DRJM_AVX2", "-mavx2", "-mfma", "-mf16c"],
    "neon": ["-DRJM_NEON"],
    "baseline": [],
}
_VARIANTS = {"x86_64": ("avx512", "avx2", "baseline"), "aarch64": ("neon", "baseline")}
_KERNELS = (  # the slowest to compile first
    "kernel",
    "losses/distillation",
    "losses/sampling_products",
    "losses/binary",
    "losses/sampling",
)
_DRIVERS = ("driver", "losses/driver")


def compile_kernels(plan: Plan, command: Sequence[str], variants: Sequence[str]) -> list[Path]:
    def compile_source(source: str, label: str, flags: Sequence[str]) -> Path:
        name = f"{source.replace('/', '_')}{label}"
        return plan.compile(CSRC / f"cpu/{source}.cpp", name, [*command, *flags])

    present = [f"-DRJM_WITH_{name.upper()}" for name in variants]
    return [
        *(
            compile_source(x, f"_{name}", VARIANT_FLAGS[name])
            for x in _KERNELS
            for name in variants
        ),
        *(compile_source(source, "", present) for source in _DRIVERS),
    ]


def build(folder: Path, compiler: Sequence[str]) -> Path:
    """Build the module in `folder` and return its path."""
    compiler = [*compiler, *toolchain.user_flags("ARCHFLAGS")]
    command = [*compiler, *toolchain.COMPILE_FLAGS, *toolchain.warning_flags()]
    command += [*toolchain.kernel_flags(compiler), *toolchain.user_flags("CXXFLAGS")]
    plan = Plan(folder)
    variants = _VARIANTS.get(toolchain.target_machine(compiler), ("baseline",))
    objects = compile_kernels(plan, command, variants)
    binding = [*command, "-Os", *toolchain.python_includes()]
    objects.append(plan.compile(CSRC / "cpu/module.cpp", "module", binding))
    link = [*compiler, *toolchain.MODULE_LINK_FLAGS, *toolchain.user_flags("LDFLAGS")]
    module = plan.link(objects, "_cpu_kernels.so", link)
    plan.run()
    return module
