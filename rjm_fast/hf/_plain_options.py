"""The options of ``patch_trainer`` as the plain values of a command line or a YAML file."""

import inspect
import typing
from collections.abc import Mapping
from typing import Any

import torch

from . import patch_trainer


def _plain_type(annotation: Any) -> Any:
    kinds = typing.get_args(annotation) or (annotation,)
    plain = {bool: bool, float: float, int: int, str: str, torch.Tensor: list[float]}
    return next(plain[kind] for kind in plain if kind in kinds)


TYPES = {
    name: _plain_type(parameter.annotation)
    for name, parameter in inspect.signature(patch_trainer, eval_str=True).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


def patch_with(trainer: Any, options: Mapping[str, Any]) -> None:
    given: dict[str, Any] = {
        name: torch.tensor(value, dtype=torch.float64) if isinstance(value, list) else value
        for name, value in options.items()
    }
    patch_trainer(trainer, **given)
