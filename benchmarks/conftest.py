"""The options of ``pytest benchmarks``, and a test for each case and contender of the suite."""

import pytest

from .harness.arguments import add_shared_options
from .kernels import trials
from .kernels.cases import OURS


def pytest_addoption(parser: pytest.Parser) -> None:
    add_shared_options(parser.addoption)
    parser.addoption("--peers", action="store_true", help="time the other libraries too")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    options = metafunc.config.option
    # Several groups may have the same contender on the same case.
    timed = {
        f"{case.label} by {name}": (case, name)
        for group in trials.default_groups(options)
        for case in trials.cases_of(group, options)
        for name in trials.contenders_in(case, options.device)
        if options.peers or name.startswith(OURS)
    }
    metafunc.parametrize(("case", "contender"), list(timed.values()), ids=list(timed))
