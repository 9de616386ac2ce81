import importlib.util
import warnings

import pytest

if not all(
    importlib.util.find_spec(name) for name in ("transformers", "accelerate", "peft", "tqdm")
):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _no_unexpected_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="rjm_fast")
        yield
