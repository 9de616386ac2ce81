"""The plugin, called as axolotl calls one. test_command_lines.py runs axolotl itself."""

import importlib
import pkgutil
import re
import sys
from types import SimpleNamespace

import pydantic
import pytest
import torch
import yaml

from ..pages import ROOT
from .models import CLASSES
from .trainers import make_case, make_trainer

LISTED = "plugins: [rjm_fast.hf.axolotl.RJMPlugin]\n"


@pytest.fixture
def load(monkeypatch):
    """Return the plugin and the validated config of a YAML text."""
    base = SimpleNamespace(BasePlugin=type("BasePlugin", (), {}))
    monkeypatch.setitem(sys.modules, "axolotl.integrations.base", base)
    importlib.reload(importlib.import_module("rjm_fast.hf.axolotl"))

    def load(text):
        config = yaml.safe_load(text)
        (plugin,) = (pkgutil.resolve_name(name)() for name in config["plugins"])
        assert isinstance(plugin, base.BasePlugin)
        # axolotl's schema inherits the plugin's, and keeps only the keys that it knows.
        schema = pydantic.create_model(
            "Config", __base__=pkgutil.resolve_name(plugin.get_input_args()), plugins=(list, [])
        )
        kept = schema(**config).model_dump(exclude_none=True)
        return plugin, SimpleNamespace(**{"rjm_fast": None} | kept)

    return load


def _documented():
    return re.search(r"```yaml\n(.*?)```", (ROOT / "docs/config-files.md").read_text(), re.S)[1]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (_documented(), {"q": 0.1, "z_loss": 1e-4}),  # YAML reads 1e-4 as a string
        (LISTED, {"q": 0.1}),
        (f"{LISTED}rjm_fast:", {"q": 0.1}),
        (
            f"{LISTED}rjm_fast: {{q: 1, weight: {list(range(1, CLASSES + 1))}}}",
            {"q": 1, "weight": torch.arange(1.0, CLASSES + 1)},
        ),
    ],
    ids=["documented", "no key", "an empty key", "class weights"],
)
def test_a_step(load, text, options, tmp_path):
    (plugin, config), (model, reference, batch) = load(text), make_case()
    trainer = make_trainer(model, batch, tmp_path)
    plugin.post_trainer_create(config, trainer)
    reference.assert_step(trainer, batch, **options)


@pytest.mark.parametrize("options", ["{qq: 0.1}", "{q: high}", "{ce-weight: 1}", "0.1", "false"])
def test_bad_options_fail_as_the_config_is_read(load, options):
    with pytest.raises(pydantic.ValidationError, match="rjm_fast"):
        load(f"{LISTED}rjm_fast: {options}")
