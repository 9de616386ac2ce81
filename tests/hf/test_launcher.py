"""The launcher reaches every Python that a program starts, or refuses it. These run no real
trainer, so that a process starts at once. test_command_lines.py has the real ones."""

import inspect
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rjm_fast.hf import __main__ as launcher
from rjm_fast.hf import _plain_options, patch_trainer
from rjm_fast.hf._startup.sitecustomize import FOLDER, SETTINGS

# They shadow the real packages, from the script's folder. The patch changes the trainer's class.
STAND_INS = {
    "transformers/__init__.py": "from .trainer import Trainer",
    "transformers/trainer.py": """
class Trainer:
    def __init__(self, model=None): self.model = model
    def train(self, steps=1): print("trains", getattr(self, "options", "unpatched"), steps)
""",
    "rjm_fast/__init__.py": "",
    "rjm_fast/hf/_plain_options.py": """
def patch_with(trainer, options):
    if trainer.model == "unserved": raise TypeError("it has a loss\\nof its own")
    assert not hasattr(trainer, "options"), "patched twice"
    trainer.options = options
    trainer.__class__ = type("Patched", (type("Front", (), {"__module__": __name__}), type(trainer)), {})
""",  # noqa: E501
    "child.py": "import transformers\ndef main(): transformers.Trainer().train()\n"
    "if __name__ == '__main__': main()",
}
HEAD = "import multiprocessing, os, subprocess, sys\nCHILD = [sys.executable, 'child.py']\n"
TRAINED = "trains {'q': 0.3} 1\n"


@pytest.fixture
def launch(tmp_path, monkeypatch, capfd):
    """Run the launcher in this process. Return its exit status or message, and the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name, text in STAND_INS.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    def launch(text, arguments=("--q", "0.3", "program.py"), python=("-m",)):
        Path("program.py").write_text(f"{HEAD}if __name__ == '__main__': exec({text!r})")
        monkeypatch.setattr(sys, "argv", ["__main__.py", *arguments])
        monkeypatch.setattr(sys, "orig_argv", ["python", *python, "rjm_fast.hf", *arguments])
        return launcher.main(), *capfd.readouterr()

    return launch


CHILDREN = {
    "none": "import child; child.main()",
    "subprocess": "subprocess.run(CHILD)",
    "an iterator of words": "subprocess.run(iter(CHILD))",
    "a grandchild": "subprocess.run([sys.executable, '-c', f'import os; os.system({chr(34)}"
    "{sys.executable} child.py{chr(34)})'], env={})",
    "an empty environment": "subprocess.run(CHILD, env={})",
    "another path": "subprocess.run(CHILD, env={**os.environ, 'PYTHONPATH': 'src'})",
    "an environment of bytes": "subprocess.run(CHILD, env={**os.environb, b'PYTHONPATH': b'src'})",
    "exec": "os.execvpe(CHILD[0], CHILD, {})",
    "a shell that extends the path": "os.system('PYTHONPATH=src:$PYTHONPATH ' + ' '.join(CHILD))",
    "a removed path": "del os.environ['PYTHONPATH']; os.system(' '.join(CHILD))",
    "spawn with another path": "import child; os.environ['PYTHONPATH'] = 'src'\n"
    "multiprocessing.get_context('spawn').Process(target=child.main).start()",
    "fork": "import child; multiprocessing.get_context('fork').Process(target=child.main).start()",
    "no exit handlers": "import child; child.main(); sys.stdout.flush(); os._exit(0)",
}


@pytest.mark.parametrize("way", CHILDREN)
def test_a_child_is_patched(launch, way):
    assert launch(CHILDREN[way]) == (0, TRAINED, "")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("subprocess.run([sys.executable, '-E', 'child.py'])", "without -E"),
        ("subprocess.run([sys.executable, '-u', '-X', 'dev', '-BS', 'child.py'])", "without -E"),
        ("os.execv(sys.executable, [sys.executable, '-Em', 'child'])", "without -E"),
        ("os.system('PYTHONPATH=src ' + ' '.join(CHILD))", "PYTHONPATH=src:$PYTHONPATH"),
        (f"del os.environ['{SETTINGS}']; subprocess.run(CHILD, check=True)", "after torchrun"),
    ],
)
def test_a_child_that_cannot_be_patched_does_not_train(launch, text, reason):
    status, output, errors = launch(text)
    assert (status, output) == (1, "") and reason in errors


def test_other_programs_flags_are_not_taken_for_pythons(launch, tmp_path):
    (tmp_path / "python3.11").mkdir()
    text = (
        "subprocess.run(['true', '-I', './python3.11', '-I', '.', '-lpython3.11', '-E'])\n"
        "subprocess.run([*CHILD, '-I'])"
    )
    assert launch(text) == (0, TRAINED, "")


def test_each_trainer_is_patched_once_before_any_train_of_its_own(launch):
    text = """from transformers import Trainer
class Own(Trainer):
    def train(self, steps): print("own", self.options, steps)
class Wrapping(Trainer):
    def train(self): print("wraps", self.options); super().train(3)
first = Trainer(); first.train(); first.train(steps=2); Own().train(4); Wrapping().train()"""
    status, output, _ = launch(text, ["program.py"])
    assert status == 0
    assert output == "trains {} 1\ntrains {} 2\nown {} 4\nwraps {}\ntrains {} 3\n"


def test_the_programs_own_patch_is_not_replaced(launch):
    status, output, errors = launch(
        "import transformers; from rjm_fast.hf._plain_options import patch_with\n"
        "trainer = transformers.Trainer(); patch_with(trainer, {'q': 1}); trainer.train()"
    )
    assert (status, output) == (1, "") and "has called patch_trainer itself" in errors


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("pass", "it built no Trainer"),
        ("os._exit(0)", "it built no Trainer"),
        ("import transformers; transformers.Trainer()", "it never called train() of its Trainer"),
        (
            "import transformers\ntry: transformers.Trainer('unserved').train()\nexcept: pass",
            "its Trainer was refused: it has a loss of its own",
        ),
    ],
)
def test_it_fails_if_no_trainer_was_patched(launch, text, reason):
    message, output, _ = launch(text)
    assert message.startswith(f"rjm_fast.hf patched no trainer of program.py: {reason}")
    assert output == ""


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)]
)
def test_the_programs_failure_is_the_launchers(launch, ending, status):
    assert launch(f"import child; child.main(); {ending}")[0] == status


def test_a_signal_reaches_the_program(launch):
    text = """import child, signal
child.main()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
for _ in range(60):  # the launcher may not be listening yet
    os.kill(os.getppid(), signal.SIGTERM)
    if signal.sigtimedwait([signal.SIGTERM], 1): sys.exit(42)"""
    stock = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        assert launch(text)[0] == 42
    finally:
        assert signal.signal(signal.SIGTERM, stock) == signal.SIG_IGN


@pytest.mark.parametrize("python", [("-u", "-W", "error", "-m"), ("-Werror", "-um")])
@pytest.mark.parametrize("program", [("program.py",), ("-m", "program")])
def test_a_program_starts_as_it_does_alone(launch, python, program):
    text = (
        "print(sys.argv, __spec__ and __spec__.name, sys.path[0], sys.warnoptions)\n"
        "print(sys.stdout.write_through, 'torch' in sys.modules)"
    )
    arguments = [*program, "--q", "1", "-m", "--", "-h", "a b"]
    output = launch(text, ["--q", "0.3", *arguments], python)[1]
    alone = subprocess.check_output([sys.executable, "-u", "-Werror", *arguments], text=True)
    assert output == alone and "True False" in output


def test_a_command_on_the_path_runs(launch):
    assert launch("", ["--q", "0.3", "sh", "-c", f"{sys.executable} child.py"])[:2] == (0, TRAINED)


def test_an_earlier_sitecustomize_still_runs(launch, monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("name = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    text = "import child, sitecustomize; child.main(); print(sitecustomize.name)"
    assert launch(text) == (0, f"{TRAINED}theirs\n", "")


def test_the_hooks_folder_shadows_no_other_module():
    assert {x.name for x in Path(FOLDER).glob("*.py")} == {"__init__.py", "sitecustomize.py"}


def test_every_option_is_a_flag_and_reaches_patch_trainer(launch, monkeypatch):
    values = {float: ("1e-1", 0.1), int: ("-1", -1), str: ("x", "x"), list[float]: ("1,2", [1, 2])}
    names = list(inspect.signature(patch_trainer).parameters)[1:]
    flags, expected = [], {}
    for name in names:
        *words, expected[name] = values.get(_plain_options.TYPES[name], (True,))
        flags += [f"--{name.replace('_', '-')}", *words]
    output = launch(f"print(os.environ['{SETTINGS}'])", [*flags, "program.py"])[1]
    calls = []
    monkeypatch.setattr(_plain_options, "patch_trainer", lambda _, **given: calls.append(given))
    _plain_options.patch_with(None, json.loads(output)["options"])
    (given,) = calls
    assert given["q"] == 0.1 and given["keep_logits"] is True and given["ignore_index"] == -1
    assert isinstance(given["weight"], torch.Tensor)
    assert given | {"weight": given["weight"].tolist()} == expected


def test_flags_may_be_negated_and_have_underscores(launch):
    flags = ["--no-skip-ignored", "--ce_weight=0.5", "child.py"]
    assert launch("", flags)[1] == "trains {'skip_ignored': False, 'ce_weight': 0.5} 1\n"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--q", "0.1"], "name the module"),
        (["--q", "high", "child.py"], "invalid float"),
        (["--ce", "1", "child.py"], "unrecognized arguments: --ce"),
    ],
)
def test_bad_flags_start_nothing(launch, capfd, arguments, reason):
    with pytest.raises(SystemExit, match="2"):
        launch("", arguments)
    output, errors = capfd.readouterr()
    assert output == "" and reason in errors
