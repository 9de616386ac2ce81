import contextlib
import gc
import os
from pathlib import Path

import hypothesis
import pytest
import torch

from rjm_fast._linear import sampled
from rjm_fast._ops import guess

from .samples import SHORT_ROWS
from .simulated_gpu import simulated_gpus
from .subjects import SUBJECTS
from .subjects.subject import Driver

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # each trainer of TRL's would report to the Hub

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also test more than 2**31 elements")
    parser.addoption(
        "--simulate-gpus",
        action="store_true",
        help="without a GPU, run its tests on simulated ones",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection imports lives to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Trainers and the compiler collect garbage often, and would walk what earlier tests left."""
    gc.collect()
    gc.freeze()


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_redundant(item):
    subject = _parameters(item).get("kernel")
    on_cpu_kernel = subject is not None and subject.label.startswith("cpu")
    return _parameters(item).get("shape") is SHORT_ROWS and not on_cpu_kernel


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep tests that share a slow start on one worker, so that no other waits or repeats it."""
    items[:] = [item for item in items if not _is_redundant(item)]
    for item in items:
        subject = _parameters(item).get("kernel")
        if subject and subject.make is not None:
            item.add_marker(pytest.mark.xdist_group(subject.label))
        elif not item.get_closest_marker("gpu"):
            folder = item.path.parent.name
            shared = folder if folder not in ("tests", "conformance") else item.path.stem
            item.add_marker(pytest.mark.xdist_group(shared))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            if item.get_closest_marker("hardware"):
                pytest.skip("needs a real GPU")
            if not item.config.getoption("--simulate-gpus"):
                pytest.skip("needs a GPU, or --simulate-gpus")
    elif item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("needs up to 18 GiB of memory: pass --huge")


@pytest.fixture(autouse=True)
def _gpus(request):
    is_simulated = request.node.get_closest_marker("gpu") and not torch.cuda.is_available()
    with simulated_gpus() if is_simulated else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("RJM_FAST_BACKEND", raising=False)
    guess.histories.clear()
    for holder in guess.holders.values():
        if earlier := holder():
            earlier.held.clear()
    torch.manual_seed(0)


def _drive(request, monkeypatch):
    driver = Driver(request.param, monkeypatch)
    yield driver
    assert driver.launches, f"nothing ran on {request.param.label}"


@pytest.fixture(params=[subject.param() for subject in SUBJECTS if subject.whole_suite])
def kernel(request, monkeypatch):
    """Each backend and each variant of one. The test fails unless it ran."""
    yield from _drive(request, monkeypatch)


@pytest.fixture(params=[subject.param() for subject in SUBJECTS if subject.public])
def backend(request, monkeypatch):
    """Each backend that users can name. The test fails unless it ran."""
    yield from _drive(request, monkeypatch)


@pytest.fixture
def always_sampled(monkeypatch):
    """Sample even the tests' small heads, whose dense products are cheaper."""
    monkeypatch.setattr(sampled, "pays", lambda *sizes: True)


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", 1)


@pytest.fixture
def data_dir():
    if not os.environ.get("RJM_DATA_DIR"):
        pytest.skip("needs real data: set RJM_DATA_DIR")
    return Path(os.environ["RJM_DATA_DIR"])
