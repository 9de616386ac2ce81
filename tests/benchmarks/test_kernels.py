"""Every case runs, peers do the job that we do, and the tables say what was measured."""

import dataclasses
import json
import os
import random
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks.kernels import __main__ as command
from benchmarks.kernels import cases, contenders, real, sweep, tables, trials
from benchmarks.kernels.cases import Case

from ..reference import assert_close, expect
from ..samples import make_case
from ..tiny_model import save_model, words

ROOT = Path(__file__).resolve().parents[2]
CPU = torch.device("cpu")


@pytest.fixture
def run(tmp_path, monkeypatch):
    # The command sets these for its processes.
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr(command.multiprocessing, "set_forkserver_preload", lambda _: None)
    monkeypatch.delenv("RJM_DATA_DIR", raising=False)

    def run(*arguments):
        command.main([*arguments, "--quick", "--device", "cpu", "--json", f"{tmp_path}/x.json"])
        return json.loads((tmp_path / "x.json").read_text())["runs"]

    return run


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Made-up problems, and tiny models under the real ones' names."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(real, "HUB", f"{tmp_path}/")
    for name in ("SmolLM2-135M", "SmolLM2-360M"):
        save_model(tmp_path / name)
    dice = random.Random(0)
    problems = [{"question": words(dice, 3 + n), "answer": words(dice, 4)} for n in range(5)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, problems)))
    return tmp_path


def test_every_case_runs_and_a_group_can_be_measured_again(run, data, tmp_path):
    first = run("--data", str(data))
    assert {each["group"] for each in first} == {*cases.CPU, "sweep"}
    assert [each for each in first if "not_timed" in each and each["contender"] != "chunked"] == []
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")
    again = run("small", "--only", "changing")
    changed = [new for old, new in zip(first, again, strict=True) if old != new]
    assert len(changed) == 4 and all("changing" in each["case"] for each in changed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["smal"], "no group 'smal', only warm"),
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


@pytest.mark.gpu
@pytest.mark.parametrize("group", cases.GPU)
def test_our_contenders_run_on_a_gpu(group):
    gpu = torch.device("cuda", 0)
    for case in (each.quick() for each in cases.GPU[group]):
        ours = [name for name in trials.contenders_in(case, gpu) if name.startswith(cases.OURS)]
        assert ours and "rjm_fast torch" not in ours
        for name in ours:
            grads = trials.trial_for(name, case, gpu)()()
            assert all(grad.is_cuda and grad.isfinite().all() and grad.any() for grad in grads)
    trials.forget()


def test_resuming_measures_only_what_is_missing_or_disturbed(run, tmp_path):
    steady, disturbed = run("strides")[::2]
    stored = json.loads((tmp_path / "x.json").read_text())
    stored["runs"][3]["spread"] = 0.2
    (tmp_path / "x.json").write_text(json.dumps(stored))
    again = run("strides", "binary", "--resume")
    assert again[0] == steady and again[2] != disturbed and again[4]["group"] == "binary"
    assert run("strides", "binary", "--resume") == again


def test_without_data_the_real_cases_say_what_they_need(run):
    assert {each["not_timed"][:11] for each in run("head", "sft")} == {"pass --data"}


def test_hidden_states_are_the_models_and_are_computed_once(data, monkeypatch):
    hidden, weight, target = real.head("SmolLM2-135M", 9, data)
    tokenizer, model, _ = real.readers.pretrained(AutoModelForCausalLM, f"{data}/SmolLM2-135M")
    text = " ".join(map(" ".join, real.readers.problems(data, "train")))
    tokens = torch.tensor([tokenizer(text).input_ids[:10]])
    assert_close(
        F.cross_entropy(hidden @ weight.T, target), model(tokens, labels=tokens).loss.double()
    )
    monkeypatch.delattr(real.readers, "pretrained")
    assert torch.equal(real.head("SmolLM2-135M", 9, data)[0], hidden)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["sft", "dpo"])
def test_the_trainers_take_the_same_step_as_their_own_loop(group, data):
    case = dataclasses.replace(cases.CPU[group][0], options=(), data=data)
    names = trials.contenders_in(case, CPU)
    timed = [trials.trial_for(name, case, CPU) for name in names]
    losses = [trial()() for trial in timed for _ in range(3)]
    assert losses == pytest.approx([losses[0]] * 3 * len(names), rel=1e-5)


@pytest.mark.parametrize("fault", [None, "hidden states", "weight"])
@pytest.mark.parametrize("options", [(), (cases.PEAKED, cases.HALF_IGNORED)], ids=str)
def test_a_wrong_sampled_gradient_is_not_timed(monkeypatch, options, fault):
    head = contenders.rjm_fast.linear_rjm_loss

    def faulty(hidden, weight, *others, **keywords):
        assert keywords["grad_samples"] == 2048
        tensors = {"hidden states": hidden.clone(), "weight": weight.clone()}
        if fault:
            tensors[fault].register_hook(lambda grad: grad * 0.6)
        return head(*tensors.values(), *others, **keywords)

    monkeypatch.setattr(contenders.rjm_fast, "linear_rjm_loss", faulty)
    case = Case(cases.HEAD, (16, 49152), options=options, features=(64,))
    with pytest.raises(ValueError, match=f"of the {fault} is (39|40)") if fault else nullcontext():
        trial = trials.trial_for("rjm_fast cpu, sampled", case, CPU)
        assert not torch.equal(trial()()[0], trial()()[0])  # so it did sample


@pytest.mark.slow
def test_pytest_benchmark_times_the_cases_and_shows_a_regression(tmp_path):
    def pytest_benchmarks(*arguments):
        options = ["--quick", "--device", "cpu", "--benchmark-max-time", "0.01", "-k", "transposed"]
        options += [f"--benchmark-storage={tmp_path}", "-p", "no:cacheprovider", *arguments]
        command = [sys.executable, "-m", "pytest", "benchmarks", *options]
        # It times nothing where it sees pytest-xdist's variables.
        alone = {name: value for name, value in os.environ.items() if "XDIST" not in name}
        return subprocess.run(command, cwd=ROOT, env=alone, capture_output=True, text=True)

    assert "2 passed" in pytest_benchmarks("--peers", "--benchmark-autosave").stdout
    (path,) = tmp_path.glob("*/*.json")
    stored = json.loads(path.read_text())
    stored["benchmarks"][0]["stats"]["median"] = 1e-9
    path.write_text(json.dumps(stored))
    compared = pytest_benchmarks("--benchmark-compare", "--benchmark-compare-fail=median:20%")
    assert compared.returncode and "Performance has regressed" in compared.stdout + compared.stderr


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
        (cases.HEAD, cases.TOKEN_WEIGHTS, []),
        (cases.HEAD, cases.FROZEN, []),
        (cases.LOG_PROB, "", ["TRL"]),
        (cases.CONTRASTIVE, "", []),
        (cases.DISTILLATION_HEAD, cases.KL, ["TRL"]),
        (cases.DISTILLATION_HEAD, cases.JSD, ["TRL"]),
        (cases.DISTILLATION_HEAD, cases.JM, []),
    ],
)
def test_the_heads_compute_the_same_gradients(job, option, peers):
    rows = 50 if job == cases.CONTRASTIVE else 8  # whose logits are square
    case = Case(job, (rows, 50), options=(option,), features=(4, 6))
    expected = gradients("eager", case)
    for name in ["rjm_fast cpu, cross_entropy", *peers]:
        for grad, exact in zip(gradients(name, case), expected, strict=True):
            assert_close(grad, exact, name)


def test_torch_finds_our_top_classes():
    case = Case(cases.TOPK, (8, 100), features=(4,))
    ours, theirs = (gradients(name, case) for name in ("rjm_fast cpu", "eager"))
    assert torch.equal(ours.ids, theirs.indices)
    assert_close(ours.log_probs, theirs.values)


def timings(group, case, seconds):
    about = {"group": group, "case": case, "logits": 40, "spread": 0.05}
    return [
        {**about, "contender": name, "seconds": s, "samples": [s, 1.5 * s], "peak_bytes": s * 2**30}
        for name, s in seconds.items()
    ]


def test_ratios_are_to_the_peer_with_the_same_option_and_losses_are_listed():
    seconds = {"rjm_fast cpu": 0.02, "copy": 0.016, "eager": 0.09, "compiled": 0.06}
    seconds |= {"rjm_fast cpu, hard": 0.08, "eager, hard": 0.16}
    absent = {"group": "logits", "case": "8 x 5", "contender": "TRL", "not_timed": "absent"}
    found = tables.tables({"runs": [*timings("logits", "8 x 5", seconds), absent]})
    assert "| 8 x 5 | 20.0 | 5% | 1.25 | 20 | 4.50x, 92 MiB | 3.00x, 61 MiB |" in found["logits"]
    assert "| 8 x 5, hard | 80.0 | 5% | 5.00 | 82 | 2.00x, 164 MiB | 0.75x," in found["logits"]
    assert found["Losses"].splitlines()[2:] == ["| 8 x 5, hard | logits | compiled | 0.75x |"]
    assert "| TRL | absent | 8 x 5 |" in found["Not timed"]


@pytest.mark.parametrize(
    ("disturbed", "exact", "sampled"),
    [
        (None, "**2.00x**", "**5.00x**"),
        ("rjm_fast cpu, sampled", "**2.00x**", "disturbed"),
        ("compiled", "disturbed", "disturbed"),
        ("eager", "disturbed", "disturbed"),  # undisturbed, it might be the fastest
        ("chunked", "**2.00x**", "**5.00x**"),
    ],
)
def test_the_headline_is_over_the_fastest_peer_and_never_disturbed(disturbed, exact, sampled):
    seconds = {"rjm_fast cpu": 0.5, "rjm_fast cpu, sampled": 0.2, "bare products": 0.9}
    runs = timings(
        "head", cases.CPU["head"][0].label, seconds | {"eager": 1.1, "compiled": 1, "chunked": 2}
    )
    for each in (each for each in runs if each["contender"] == disturbed):
        each.update(spread=0.25, samples=[each["seconds"] / 1.25, *[each["seconds"]] * 2])
    found = tables.tables({"runs": runs})
    peer = "compiled cross entropy"
    assert found["Headline"].splitlines()[2:] == [
        f"| Exact head, 1024 x 576 x 49152 | {exact} | {peer} | 512 | 1,024 |",
        f"| The same with a **sampled** gradient | {sampled} | {peer} | 205 | 1,024 |",
    ]
    assert ("disturbed" in found["head"]) == bool(disturbed)
    assert ("**2.50x**" in found["head"]) == (disturbed != "rjm_fast cpu, sampled")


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
