"""The reference is complete, and the examples run. `make docs` checks the links."""

import doctest
import inspect
import logging
import re

import pytest
import torch

import rjm_fast
import rjm_fast.hf

from .pages import ROOT, examples

logging.getLogger("DeepSpeed").disabled = True  # it greets whoever builds a Trainer, on stdout

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (rjm_fast, rjm_fast.hf, rjm_fast.theory)
    for name in module.__all__
    if name != "theory"
}
# These need a trainer or ranks, and run in tests/hf/test_examples.py and test_data_parallel.py.
RUN_ELSEWHERE = {"transformers.md", "distributed.md"}
PAGES = [x for x in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")) if examples(x)]


@pytest.mark.parametrize(
    "page", sorted(x for x in PAGES if x.name not in RUN_ELSEWHERE), ids=lambda page: page.name
)
def test_examples_run(page):
    names = {}
    for block in examples(page):
        exec(block, names)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: (.*)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_describes_every_argument_and_its_examples_run(name):
    public = PUBLIC[name]
    described = re.findall(r"^    (\w+): ", inspect.getdoc(public), re.MULTILINE)
    assert [x for x in inspect.signature(public).parameters if x not in described] == []
    names = {**vars(rjm_fast), **vars(rjm_fast.hf), "torch": torch}
    for test in doctest.DocTestFinder().find(public, globs=names):
        assert doctest.DocTestRunner().run(test).failed == 0
