import pytest

from rjm_fast import _backends

from ..subjects.subject import Driver, Subject
from .backend import ShimBackend


@pytest.fixture
def shim(monkeypatch):
    """Return a function that takes the arguments of `ShimBackend`, and gives a `Driver` of one."""
    monkeypatch.setattr(_backends, "_loaded", {})
    monkeypatch.setattr(_backends, "_picked", {})
    started = []

    def start(*arguments, **keywords):
        backend = ShimBackend(f"shim-{len(started)}", *arguments, **keywords)
        started.append(backend)
        return Driver(Subject(backend.name, make=lambda: backend), monkeypatch)

    yield start
    for backend in started:
        backend.close()
