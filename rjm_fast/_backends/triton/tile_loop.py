"""What the launchers of the binary and distillation losses share.

Each has one kernel for all stages, whose programs loop over tiles.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .reduction import Reduction, ResetSpec, new_workspace, reduction_of, reduction_types
from .scaling import Scaling, most_programs, scaling_types
from .signature import Runner, Spec


class TiledArguments(NamedTuple):
    tiles: Any
    scaling: Scaling
    reduction: Reduction
    own: Any  # the loss's own record


def tiled_types(real: str, own: tuple[Any, ...]) -> TiledArguments:
    return TiledArguments("i64", scaling_types(real), reduction_types(real), own)


class TiledKernel:
    def __init__(
        self, runner: Runner, name: str, spec: Spec, real: str, tiles: int, programs: int
    ) -> None:
        self._kernel = runner.kernel(name, spec)
        self._reset = runner.kernel("reset", ResetSpec(real))
        self._tiles, self._programs, self._limits = tiles, programs, runner.limits

    def launch(self, own: tuple[Any, ...], scaling: Scaling, loss: Tensor | None) -> None:
        """`loss` is the reduced one, if that is wanted."""
        programs = min(self._programs, most_programs(self._limits, scaling.guess != 0))
        workspace = None if loss is None or programs == 1 else new_workspace(loss, programs)
        reduction = reduction_of(loss, workspace, programs)
        if workspace is not None:
            self._reset(1, reduction)
        self._kernel(programs, TiledArguments(self._tiles, scaling, reduction, own))
