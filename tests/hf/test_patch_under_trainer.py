"""A patched model under the real Trainer takes the right step, or raises before it takes any."""

import copy
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rjm_fast.hf import _patch, patch

from ..reference import assert_close
from .models import CLASSES, assert_same_training, expected_loss, make_batch, make_pair
from .test_patch_trainer import watch_head
from .test_peft import lora
from .trainers import Reference, make_case, make_trainer, samples, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("name", ["gpt2", "llama", "bart", "trocr", "lora", "weighted"])
def test_a_step_is_the_mean_over_all_accumulated_targets(name, tmp_path):
    model, reference, batch = make_case("llama" if name in ("lora", "weighted") else name)
    if name == "lora":
        model = peft.get_peft_model(model, lora()).double()
        reference = Reference(copy.deepcopy(model), shifts=True)
    if name == "weighted":
        batch["sample_weight"] = torch.randn(4, 12, dtype=torch.float64)
    built = watch_head(patch(model, q=0.3))
    reference.assert_step(make_trainer(model, batch, tmp_path), batch, q=0.3)
    assert not built


def test_the_routers_loss_counts_once(tmp_path):
    sizes = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model, reference, batch = make_case("mixtral", **sizes)
    counts = (batch["labels"][:, 1:] != -100).sum(1).double()
    routers = [reference.model(x["input_ids"][None]).aux_loss for x in samples(batch)]
    router = (torch.stack(routers) * counts / counts.sum()).sum()
    reference.step(reference.loss(batch, q=0.3) + 0.5 * router)
    make_trainer(patch(model, q=0.3), batch, tmp_path).train()
    reference.assert_same_update(model, torch.float32)  # which the router computes in


@pytest.mark.parametrize("keep", [None, False])
def test_evaluation(keep, tmp_path):
    (model, reference, batch), seen = make_case("gemma2"), []
    options = {} if keep is False else {"compute_metrics": lambda x: seen.append(x) or {}}
    trainer = make_trainer(patch(model, keep_logits=keep), batch, tmp_path, **options)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(reference.loss(batch, q=0.1).item())
    if options:
        logits = reference.model(batch["input_ids"]).logits
        assert_close(torch.from_numpy(seen[0].predictions), logits)


class Unshifted(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = super().forward(input_ids).logits
        return (torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()),)


@pytest.mark.parametrize("fault", ["weight", "ignore_index", "smoothing", "function", "unshifted"])
def test_what_trainer_would_get_wrong_is_refused(fault, tmp_path):
    model, reference, batch = make_case()
    options = {"weight": torch.rand(CLASSES, dtype=torch.float64), "ignore_index": 0}
    if fault == "unshifted":
        model.__class__ = Unshifted
    patch(model, q=0.3, **{name: value for name, value in options.items() if name == fault})
    model(batch["input_ids"], labels=batch["labels"])[0].backward()  # having worked is no excuse
    trainer = make_trainer(
        model,
        batch,
        tmp_path,
        settings={"label_smoothing_factor": 0.1 * (fault == "smoothing")},
        compute_loss_func=(lambda x, *_, **__: x.logits.sum()) if fault == "function" else None,
    )
    with pytest.raises(RuntimeError, match=r"patch_trainer\(trainer\)"):
        trainer.train()
    assert torch.equal(weights(model), reference.start)


def test_a_loop_of_ones_own_may_pass_the_sum_of_the_class_weights():
    (model, stock), (tokens, labels) = make_pair(), make_batch()
    weight = torch.rand(CLASSES, dtype=torch.float64)
    count = weight[labels[:, 1:][labels[:, 1:] != -100]].sum().item()
    parts = zip(tokens.split(1), labels.split(1), strict=True)
    patch(model, weight=weight)
    loss = sum(model(x, labels=y, num_items_in_batch=count).loss for x, y in parts)
    assert_same_training(model, loss, stock, expected_loss(stock, tokens, labels, weight=weight))


def test_the_list_of_unshifted_models_is_that_of_transformers():
    root = Path(transformers.__file__).parent / "models"
    names = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    found = set()
    for path in root.glob("*/modeling_*.py"):
        for code in re.split(r"^class ", path.read_text("utf-8"), flags=re.M):
            name = code.partition("(")[0]
            if name in names and re.search("CrossEntropyLoss|cross_entropy", code):
                found |= set() if re.search(r"labels\[[^\]]*1:\]", code) else {name}
    assert found == set(filter(_patch.UNSHIFTED.fullmatch, names))
