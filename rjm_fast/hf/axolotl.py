"""The plugin for axolotl, which takes the options of ``patch_trainer`` from its YAML file."""

from typing import Any

import pydantic
from axolotl.integrations.base import BasePlugin

from ._plain_options import TYPES, patch_with

__all__ = ["RJMPlugin"]

_FIELDS: dict[str, Any] = {name: (kind | None, None) for name, kind in TYPES.items()}
# axolotl would drop a misspelt option in silence.
_Options: Any = pydantic.create_model("Options", __config__={"extra": "forbid"}, **_FIELDS)
RJMArgs = pydantic.create_model("RJMArgs", rjm_fast=(_Options | None, None))


class RJMPlugin(BasePlugin):  # type: ignore[misc]
    """Patches axolotl's trainer, with the options under the key ``rjm_fast``."""

    def get_input_args(self) -> str:
        return f"{__name__}.RJMArgs"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        patch_with(trainer, cfg.rjm_fast or {})
        trainer.reports_token_perplexity = False  # its "ppl" is exp(loss), true of cross entropy
