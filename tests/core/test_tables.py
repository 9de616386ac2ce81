"""The tables of options and routes agree with the signatures and the docs."""

import inspect
import re
from pathlib import Path

import pytest

import rjm_fast
from rjm_fast import _modules
from rjm_fast._functional import linear, rjm
from rjm_fast._ops import options, routes

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    ("function", "taker", "keywords"),
    [
        (rjm_fast.rjm_loss, "logits", rjm.LossKeywords),
        (rjm_fast.RJMLoss.__init__, "logits", rjm.LossKeywords),
        (rjm_fast.linear_rjm_loss, "head", linear._LossKeywords),
        (rjm_fast.LinearRJMLoss.__init__, "head", _modules._LinearKeywords),
    ],
)
def test_signatures_have_the_tables_options(function, taker, keywords):
    parameters = inspect.signature(function).parameters
    expected = options.defaults(taker) | ({"ignore_index": None} if taker == "head" else {})
    assert {name: parameters[name].default for name in expected} == expected
    named = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    assert named == {*keywords.__annotations__, "return_stats"}


def test_the_docs_give_the_routers_tables():
    text = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \|((?: (?:kernel|operator|formula|refused) \|)+)$", text, re.M)
    found = [(name.strip("`"), tuple(row.replace("|", " ").split())) for name, row in rows]
    assert found == [*routes.FORWARD_ROUTES.items(), *routes.BACKWARD_ROUTES.items()]
