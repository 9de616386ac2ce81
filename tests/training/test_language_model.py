"""The fine-tune, the distillation and the trainer's timing, on a tiny model and made-up data."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.harness.arguments import InputError
from benchmarks.training.language_model import __main__ as finetune
from benchmarks.training.language_model import sft, text

WORDS = ["pad", "end", *(f"w{number}" for number in range(2, 40))]


def save_model(folder, kind="llama", **settings):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "pad"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end")
    fast.chat_template = "{% for message in messages %}{{ message.content }} end {% endfor %}"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.5}
    config = AutoConfig.for_model(kind, vocab_size=len(WORDS), **sizes, **heads, **settings)
    model = AutoModelForCausalLM.from_config(config)
    for part in (fast, model):
        part.save_pretrained(folder)
    return model


def words(generator, count):
    return " ".join(generator.choices(WORDS[9:], k=count))


@pytest.fixture
def gsm8k(tmp_path):
    """Return the problems of each split."""
    generator, splits = random.Random(0), {}
    (tmp_path / "gsm8k").mkdir()
    for name, count in (("train", 8), ("test", 3)):
        splits[name] = [
            {"question": words(generator, 2 + n), "answer": f"<<w2>>{words(generator, 3)}"}
            for n in range(count)
        ]
        (tmp_path / "gsm8k" / f"{name}.jsonl").write_text("\n".join(map(json.dumps, splits[name])))
    return splits


def test_a_quick_fine_tune_and_its_resumption(run, tmp_path, capsys):
    save_model(tmp_path / "model")
    (tmp_path / text.NAME).write_text(words(random.Random(0), 900))
    options = [finetune, "--quick", "--model", tmp_path / "model", "--data", tmp_path, "--seeds", 0]
    first = run(*options)
    # Every loss and every kind of target leads somewhere else.
    assert len({each["nll"] for each in first["runs"]}) == 9
    printed = capsys.readouterr().out
    assert (
        "| 30% corrupted | RJM, q=0.1 |" in printed and "| clean | RJM, ce_weight=0.1 |" in printed
    )

    assert run(*options)["runs"] == first["runs"]
    assert "9 runs were finished before" in capsys.readouterr().err
    (tmp_path / text.NAME).write_text(words(random.Random(1), 900))
    run(*options)
    assert "finished before" not in capsys.readouterr().err


def test_without_data_it_downloads_once_or_says_what_to_pass(tmp_path, monkeypatch):
    source, options = tmp_path / "source.txt", SimpleNamespace(data=None, cache=tmp_path)
    monkeypatch.setattr(text, "URL", source.as_uri())
    with pytest.raises(InputError, match="pass --data"):
        text.find(options)
    source.write_text("words")
    text.find(options)
    source.unlink()
    assert text.find(options).read_text() == "words"


def test_only_targets_are_corrupted():
    windows = text.windows(torch.arange(9000), 10)
    clean, noisy = (text.batches(windows, 9000, 1, 800, share, 0)[0] for share in (0, 0.3))
    assert torch.equal(clean.inputs, noisy.inputs) and torch.equal(clean.targets, clean.inputs + 1)
    assert (noisy.targets != clean.targets).float().mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.slow
def test_the_timed_trainers_take_the_same_steps(gsm8k, run, tmp_path, capsys):
    save_model(tmp_path / "model")
    options = ["--data", tmp_path, "--model", tmp_path / "model", "--device", "cpu", "--steps", 2]
    stock, patched = run(sft, *options, "--setups", "lora+head-float32")["runs"]
    assert patched["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    assert len(stock["seconds"]) == len(stock["losses"]) == 2
    assert "| lora+head, float32 |" in capsys.readouterr().out
