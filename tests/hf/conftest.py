import importlib.util
import warnings

import pytest

from ..distributed.ranks import Ranks

if not all(
    importlib.util.find_spec(name) for name in ("transformers", "accelerate", "peft", "tqdm", "trl")
):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _no_unexpected_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="rjm_fast")
        yield


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()
