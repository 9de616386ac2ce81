import pytest

from ..conftest import _drive
from ..subjects import SUBJECTS

# The CUDA C++ backend has no kernels for these losses.
SERVING = [subject for subject in SUBJECTS if not subject.label.startswith("cuda")]


@pytest.fixture(params=[subject.param() for subject in SERVING if subject.whole_suite])
def kernel(request, monkeypatch):
    yield from _drive(request, monkeypatch)


@pytest.fixture(params=[subject.param() for subject in SERVING if subject.public])
def backend(request, monkeypatch):
    yield from _drive(request, monkeypatch)
