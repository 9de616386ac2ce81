"""Every case runs, peers do the job that we do, and the tables say what was measured."""

import dataclasses
import json
import random

import pytest
import torch

from benchmarks.kernels import __main__ as command
from benchmarks.kernels import cases, contenders, sweep, tables, trials
from benchmarks.kernels.cases import Case

from ..reference import assert_close, expect
from ..samples import make_case

CPU = torch.device("cpu")


@pytest.fixture
def run(tmp_path, monkeypatch):
    # The command sets these for its processes.
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr(command.multiprocessing, "set_forkserver_preload", lambda _: None)

    def run(*arguments):
        command.main([*arguments, "--quick", "--device", "cpu", "--json", f"{tmp_path}/x.json"])
        return json.loads((tmp_path / "x.json").read_text())["runs"]

    return run


def test_every_case_runs_and_a_group_can_be_measured_again(run, tmp_path):
    first = run()
    assert {each["group"] for each in first} == {*cases.CPU, "sweep"}
    assert [each for each in first if "not_timed" in each and each["contender"] != "chunked"] == []
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")
    again = run("small", "--only", "changing")
    changed = [new for old, new in zip(first, again, strict=True) if old != new]
    assert len(changed) == 4 and all("changing" in each["case"] for each in changed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["smal"], "no group 'smal', only logits"),
        (["small", "--only", "huge"], "no case of small has 'huge'"),
        (["logits", "--suite", "gpu"], "was measured with other"),
    ],
)
def test_bad_arguments_leave_the_stored_result(run, tmp_path, capsys, arguments, message):
    before = run("strides")
    with pytest.raises(SystemExit):
        run(*arguments)
    assert message in capsys.readouterr().err
    assert json.loads((tmp_path / "x.json").read_text())["runs"] == before


def test_our_failure_fails_the_command(run, monkeypatch):
    monkeypatch.setattr(contenders.rjm_fast, "rjm_loss", None)
    with pytest.raises(SystemExit, match="rjm_fast failed"):
        run("strides")


def gradients(contender, case):
    return trials.trial_for(contender, case, CPU)()()


def test_the_rjm_peer_computes_our_loss():
    logits, target, _ = make_case((4, 9))
    target = target.clamp(min=0)
    formula = contenders.loss_of(cases.FORMULA, Case(cases.LOSS, (4, 9)))
    assert_close(formula(logits, target), expect(logits, target).loss)


def test_torch_does_our_job_in_the_sweep():
    dice = random.Random(0)
    drawn = [sweep.draw(dice).quick() for _ in range(150)]
    assert len({case.job for case in drawn}) == 4
    for case in (dataclasses.replace(x, dtype="float64") for x in drawn if x.job != cases.BINARY):
        # Beside `sample_weight`, these change our denominator, and the peer keeps the plain mean.
        unlike = {cases.WEIGHT, cases.HALF_IGNORED} if cases.SAMPLE_WEIGHT in case.options else ()
        case = dataclasses.replace(case, options=tuple(set(case.options).difference(unlike)))
        ours, theirs = (gradients(x, case) for x in ("rjm_fast cpu, cross_entropy", "eager"))
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-12, msg=case.label)


@pytest.mark.parametrize(
    ("job", "option", "peers"),
    [
        (cases.HEAD, "", ["TRL"] + ["chunked"] * hasattr(torch.nn, "LinearCrossEntropyOptions")),
        (cases.HEAD, cases.HALF_IGNORED, ["TRL"]),
        (cases.LOG_PROB, "", ["TRL"]),
        (cases.DISTILLATION_HEAD, cases.KL, ["TRL"]),
        (cases.DISTILLATION_HEAD, cases.JSD, ["TRL"]),
        (cases.DISTILLATION_HEAD, cases.JM, []),
    ],
)
def test_the_heads_compute_the_same_gradients(job, option, peers):
    case = Case(job, (8, 50), options=(option,), features=(4, 6))
    expected = gradients("eager", case)
    for name in ["rjm_fast cpu, cross_entropy", *peers]:
        for grad, exact in zip(gradients(name, case), expected, strict=True):
            assert_close(grad, exact, name)


def timings(group, case, seconds):
    about = {"group": group, "case": case, "logits": 40}
    return [
        {**about, "contender": name, "seconds": s, "samples": [s, 1.5 * s], "peak_bytes": s * 2**30}
        for name, s in seconds.items()
    ]


def test_ratios_are_to_the_peer_with_the_same_option_and_losses_are_listed():
    seconds = {"rjm_fast cpu": 0.02, "copy": 0.016, "eager": 0.09, "compiled": 0.06}
    seconds |= {"rjm_fast cpu, hard": 0.08, "eager, hard": 0.16}
    absent = {"group": "logits", "case": "8 x 5", "contender": "TRL", "not_timed": "absent"}
    found = tables.tables({"runs": [*timings("logits", "8 x 5", seconds), absent]})
    assert "| 8 x 5 | 20.0 | 50% | 1.25 | 20 | 4.50x, 92 MiB | 3.00x, 61 MiB |" in found["logits"]
    assert "| 8 x 5, hard | 80.0 | 50% | 5.00 | 82 | 2.00x, 164 MiB | 0.75x," in found["logits"]
    assert found["Losses"].splitlines()[2:] == ["| 8 x 5, hard | logits | compiled | 0.75x |"]
    assert "| TRL | absent | 8 x 5 |" in found["Not timed"]


def test_the_sweep_is_seeded_and_names_only_what_it_measured_again(monkeypatch):
    def swept(seed):
        monkeypatch.setattr(sweep.time, "monotonic", iter(range(1000)).__next__)
        glances = []

        def measure(case):
            again = case.label in glances
            glances.append(case.label)
            ours = 0.5 if again else 1 + len(glances)
            return timings("sweep", case.label, {"rjm_fast cpu": ours, "eager": 1.0})

        runs = sweep.sweep(measure, seed, 30)
        monkeypatch.undo()
        return glances, tables.tables({"runs": runs})["sweep"]

    glances, table = swept(0)
    assert glances == swept(0)[0] != swept(1)[0]
    assert glances[20:23] == glances[19:16:-1]  # each glance was slower than the last
    assert table.count("2.00x") == tables.NAMED
