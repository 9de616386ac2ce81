"""The loss family for Hugging Face Transformers and TRL."""

import importlib.util as _util
import sys as _sys

if _util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "rjm_fast.hf needs Transformers, which comes with the extra 'hf': "
        "pip install 'rjm-fast[hf]'",
        name="transformers",
    )

from . import _patch
from ._patch import patch, unpatch
from ._patch_trainer import patch_trainer

_sys.modules[f"{__name__}._forward"] = _patch  # as models that were pickled with 0.1.0 name it

__all__ = ["patch", "patch_trainer", "unpatch"]
