"""The reasons given when Triton cannot run."""

import subprocess
import sys

import pytest
import torch

import rjm_fast
from rjm_fast._backends.interface import BackendUnavailableError
from rjm_fast._backends.triton import TritonBackend

from ..subjects.triton import needs_interpreter

pytestmark = needs_interpreter


@pytest.mark.slow
def test_the_package_and_its_tuning_import_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "from rjm_fast._backends.triton import TritonBackend, tuning\n"
        "from rjm_fast import _backends\n"
        "print(_backends.load('triton'))"
    )
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said.strip() == "Triton is not installed"


def test_an_old_triton(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.5.1+git0123")
    with pytest.raises(BackendUnavailableError, match=r"needs Triton 3\.6 or later, found 3\.5\.1"):
        TritonBackend()


def test_a_broken_triton(monkeypatch, tmp_path):
    (tmp_path / "triton.py").write_text("raise OSError('libtriton.so: undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton")
    with pytest.raises(BackendUnavailableError, match=r"does not load .*undefined symbol"):
        TritonBackend()


def test_neither_a_gpu_nor_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(BackendUnavailableError, match="no GPU, and TRITON_INTERPRET=1 is not set"):
        TritonBackend()


def test_the_interpreter_switched_after_import(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(BackendUnavailableError, match="changed after Triton was imported"):
        TritonBackend()


def test_the_interpreter_takes_only_cpu_tensors():
    assert "triton" in rjm_fast.available_backends()
    assert TritonBackend().refusal(torch.device("cpu")) is None
    assert "takes CPU tensors" in TritonBackend().refusal(torch.device("cuda", 0))


def test_the_interpreter_as_users_get_it():
    """Without the tests' changes to it."""
    script = (
        "import torch, rjm_fast\n"
        "for classes in (7, 131, 20001):\n"
        "    logits, target = torch.randn(2, classes), torch.tensor([3, -100])\n"
        "    for case in (target, logits.flip(1).softmax(1)):\n"
        "        torch.testing.assert_close(*(\n"
        "            rjm_fast.rjm_loss_and_grad(logits, case, backend=name)\n"
        "            for name in ('triton', 'torch')\n"
        "        ), rtol=1e-4, atol=1e-8)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
