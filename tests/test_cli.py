import json

import pytest

from rjm_fast import _backends, _cli
from rjm_fast._backends.cpu import CpuBackend


@pytest.fixture
def cpu_backends_only(monkeypatch):
    monkeypatch.setattr(_backends, "LOADERS", {n: _backends.LOADERS[n] for n in ("cpu", "torch")})


def test_info_covers_every_backend(capsys):
    assert _cli.main(["info"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert CpuBackend().instruction_set in lines["cpu"]
    assert not any("pure Python" in line for line in lines.values())
    for name in ("cpu", "triton", "cuda", "torch"):
        state = _backends.load(name)
        assert (f"off: {state}" if isinstance(state, str) else "on:") in lines[name]


@pytest.mark.usefixtures("cpu_backends_only")
def test_check_passes(capsys):
    assert _cli.main(["check"]) == 0
    assert "cpu on cpu: 128 of 128 match" in capsys.readouterr().out


@pytest.mark.usefixtures("cpu_backends_only")
def test_check_fails_on_a_slightly_wrong_gradient(capsys, monkeypatch):
    kernels = _backends.load("cpu").kernels
    run = kernels["softmax"]

    def wrong(launch):
        run(launch)
        if launch.grad is not None:
            launch.grad.mul_(1.0001)

    monkeypatch.setitem(kernels, "softmax", wrong)
    assert _cli.main(["check"]) == 1
    assert "MISMATCH 67 x 10, float32, default: gradient" in capsys.readouterr().out


def test_bench(capsys):
    assert _cli.main(["bench", "8x5", "3", "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["shape"] == [8, 5, 3]
    assert [result["seconds"] > 0 for result in report["results"]] == [True] * 3
    assert _cli.main(["bench", "8", "5", "--rounds", "1", "--dtype", "bfloat16"]) == 0
    assert "F.cross_entropy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["8"], "rows and classes"),
        (["8", "five"], "positive integer, got 'five'"),
        (["1,024", "50"], "write 1024 50 or 1024x50"),
        (["1000000x1000000"], "too large: timing it beside cross entropy needs about 18,626.5 GiB"),
        ([str(10**20), "50"], "too large"),
        (["8", "5", "--device", "abacus"], "cannot use 'abacus'"),
        (["8", "5", "--device", "cpu", "--backend", "cuda"], "'cuda' cannot run on cpu"),
    ],
)
def test_bench_explains_bad_arguments(capsys, arguments, message):
    try:
        status = _cli.main(["bench", *arguments])
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    assert message in capsys.readouterr().err
