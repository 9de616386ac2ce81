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
# These run in hf/test_examples.py, distributed/test_data_parallel.py and test_recipes.py.
RUN_ELSEWHERE = {"transformers.md", "distributed.md", "recipes.md"}
PAGES = [x for x in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")) if examples(x)]


@pytest.mark.parametrize(
    "page", sorted(x for x in PAGES if x.name not in RUN_ELSEWHERE), ids=lambda page: page.name
)
def test_examples_run(page):
    names = {}
    for block in examples(page):
        exec(block, names)


def test_the_readmes_first_loss_trains_on_as_many_classes_as_it_shows():
    names = {}
    exec(examples("README.md")[0], names)

    def accuracy(criterion):
        torch.manual_seed(0)
        inputs, labels, model = torch.randn(1000, 64), torch.arange(1000), torch.nn.Linear(64, 1000)
        optimizer = torch.optim.SGD(model.parameters(), lr=10)
        for _ in range(40):
            optimizer.zero_grad()
            criterion(model(inputs), labels).backward()
            optimizer.step()
        return (model(inputs).argmax(1) == labels).float().mean()

    assert accuracy(names["criterion"]) > 0.99
    assert accuracy(rjm_fast.RJMLoss()) < 0.5  # as the README warns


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
