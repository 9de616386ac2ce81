"""Loads the compiled extension modules."""

from __future__ import annotations

import importlib
from types import ModuleType

from . import records
from .interface import BackendUnavailableError


def import_extension(name: str, why_not_built: str) -> ModuleType:
    try:
        module = importlib.import_module(f"rjm_fast.{name}")
    except ModuleNotFoundError as error:
        raise BackendUnavailableError(why_not_built) from error
    except ImportError as error:
        raise BackendUnavailableError(f"its extension module does not load: {error}") from error
    if (module.call_version, module.call_size) != (records.VERSION, records.SOFTMAX.layout.size):
        raise BackendUnavailableError(
            f"{module.__file__} was built from another version of rjm_fast; reinstall the package"
        )
    return module
