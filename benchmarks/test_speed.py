"""Times each case under pytest-benchmark, whose ``--benchmark-compare`` shows a regression."""

from collections.abc import Iterator

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from rjm_fast._cli.measurement import clock, time_call

from .harness import turns
from .harness.arguments import InputError
from .kernels import trials
from .kernels.cases import Case

_FEWEST_ROUNDS = 3


@pytest.fixture(autouse=True)
def _warm_allocator() -> Iterator[None]:
    """Page faults would be most of the noise."""
    turns.keep_freed_pages()
    yield
    trials.forget()


def test_speed(
    benchmark: BenchmarkFixture, pytestconfig: pytest.Config, case: Case, contender: str
) -> None:
    device, seconds = pytestconfig.option.device, float(pytestconfig.option.benchmark_max_time)
    try:
        trial = trials.trial_for(contender, case, device)
    except (InputError, ModuleNotFoundError) as error:
        pytest.skip(str(error))
    time_call(trial, device)  # compiles and allocates
    rounds = max(int(seconds / time_call(trial, device)), _FEWEST_ROUNDS)
    benchmark.group = case.label
    # Only the pedantic mode prepares each call. Reading our clock waits for a GPU.
    benchmark.pedantic(
        lambda call, _: (call(), clock(device)),
        setup=lambda: ((trial(), clock(device)), {}),
        rounds=rounds,
    )
