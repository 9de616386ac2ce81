"""The GPU launch path up to the driver's door, against a mock of the driver's library."""

import pytest

from ..native import builds
from ..subjects.triton import needs_interpreter
from . import mock_gpu
from .process import run_python

# That is, no real driver which the mock would have to displace.
pytestmark = [needs_interpreter, pytest.mark.slow]


def test_on_the_mock_gpu(tmp_path):
    tests = ["--noconftest", "-q", "--tb=short", "tests/triton_backend/on_mock_gpu.py"]
    environment = mock_gpu.build_driver(tmp_path) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    said = run_python(["-m", "pytest", *tests], builds.BUILD / "triton-mock", **environment)
    assert " passed" in said and "skipped" not in said
