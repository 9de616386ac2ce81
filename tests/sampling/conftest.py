import pytest

from rjm_fast._linear import sampled

from ..losses.conftest import backend, kernel

# As for those losses, the CUDA C++ backend has no kernels here.
__all__ = ["backend", "kernel"]


@pytest.fixture
def always_sampled(monkeypatch):
    """Sample even the tests' small heads, whose dense products are cheaper."""
    monkeypatch.setattr(sampled, "pays", lambda *sizes: True)
