"""Stores what users keep, with the results that it gives, for later releases to load.

Run it once for each release, with that release installed: ``python store.py FOLDER``.
"""

import functools
import pickle
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoConfig, AutoModelForCausalLM

import rjm_fast
import rjm_fast.hf

OPTIONS = {"label_smoothing": 0.1, "q": 0.3, "ce_weight": 0.2, "softcap": 9.0, "z_loss": 0.01}


class SingleStep(torch.nn.Module):
    def forward(self, logits, target):
        return rjm_fast.rjm_loss_and_grad(logits, target, grad_scale=3.0, q=0.2)


class Weighted(torch.nn.Module):
    """Every tensor that an exported call can take, and every result that it can give."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        *inputs, sample_weight, q, normalizer = inputs
        options = {"q": q, "normalizer": normalizer, "return_stats": "all"}
        loss, stats = self.function(*inputs, sample_weight=sample_weight, **options)
        return loss, stats.nll, stats.entropy, stats.perplexity


class Call(torch.nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, *inputs):
        result = self.function(*inputs, **self.options)
        return result if torch.is_tensor(result) else (sum(result), *result)


class WithOffsets(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden, matrix, target, ids, values, scale):
        return self.function(hidden, matrix, target, logit_offsets=(ids, values), logit_scale=scale)


class TopK(torch.nn.Module):
    def forward(self, hidden, matrix):
        return tuple(rjm_fast.linear_topk(hidden, matrix, 2, softcap=9.0))


def results(function, inputs):
    """Return every output, and the gradient of the first for the first input."""
    first = inputs[0].clone().requires_grad_()
    outputs = torch.utils._pytree.tree_leaves(function(first, *inputs[1:]))
    grads = torch.autograd.grad(outputs[0].sum() * 0.3, first) if outputs[0].requires_grad else []
    return [value.detach() for value in (*outputs, *grads)]


def model_results(model, tokens):
    loss = model(tokens, labels=tokens).loss
    return [loss.detach(), torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]]


def patched_models():
    def tiny(kind, **sizes):
        config = AutoConfig.for_model(kind, vocab_size=11, num_attention_heads=1, **sizes)
        return AutoModelForCausalLM.from_config(config).eval()

    def llama():
        return tiny("llama", hidden_size=4, intermediate_size=4, num_hidden_layers=1)

    patch, accelerator = rjm_fast.hf.patch, Accelerator(cpu=True, mixed_precision="bf16")
    prepared = accelerator.prepare(patch(llama(), q=0.3))
    decoder = tiny(
        "trocr", d_model=4, decoder_layers=1, decoder_ffn_dim=4, decoder_attention_heads=1
    )
    return {
        "patched_model": patch(llama(), q=0.1, ce_weight=0.2),
        "patched_by_default": patch(llama(), keep_logits=True),
        "patched_decoder": patch(decoder, q=0.2, ignore_index=3),  # it calls cross entropy itself
        "patched_and_prepared": accelerator.unwrap_model(prepared, keep_fp32_wrapper=False),
    }


def main(folder):
    torch.manual_seed(0)
    logits, target, weight = torch.randn(6, 5), torch.tensor([0, 4, -100, 2, 1, 1]), torch.rand(5)
    on_logits, on_hidden = (logits, target), (torch.randn(6, 3), target)
    head = functools.partial(rjm_fast.LinearRJMLoss, 3, 5, bias=True)
    scale = torch.nn.Parameter(torch.tensor(1.5))
    modules = {
        "loss": (rjm_fast.RJMLoss(weight, **OPTIONS, normalizer=7), on_logits),
        "loss_with_stats": (rjm_fast.RJMLoss(q=torch.tensor(0.2), return_stats=True), on_logits),
        "head": (head(weight=weight, **OPTIONS), on_hidden),
        "head_by_row": (head(reduction="none", max_scratch_bytes=200), on_hidden),
        "binary": (rjm_fast.BinaryRJMLoss(pos_weight=weight), (logits, logits.flip(0).sigmoid())),
        "custom": (rjm_fast.CustomLoss(torch.nn.Softplus(), weight=weight), on_logits),
        "coherence": (rjm_fast.CoherencePenalty(0.1), (logits,)),
        "soft": (rjm_fast.RJMLoss(), (logits, logits.flip(0).softmax(1))),
        "cross_entropy": (rjm_fast.CrossEntropyLoss(weight, logit_scale=scale), on_logits),
        "cross_entropy_head": (rjm_fast.LinearCrossEntropyLoss(3, 5, grad_samples=64), on_hidden),
        "skipping_head": (head(skip_ignored=True, return_stats="all"), on_hidden),
    }
    extras = (torch.rand(6), torch.tensor(0.2), torch.tensor(4.0))
    on_head = (on_hidden[0], torch.randn(5, 3), target)
    cache = tuple(logits.flip(0).log_softmax(1).topk(2))
    ids = cache[1]
    programs = {
        **{name: modules[name] for name in ("loss", "head", "head_by_row", "binary", "soft")},
        "cross_entropy_head": modules["cross_entropy_head"],
        "log_probs": (Call(lambda *x: rjm_fast.log_prob_and_entropy(*x).log_prob), (logits, ids)),
        "log_probs_head": (
            Call(lambda *x: rjm_fast.linear_log_prob_and_entropy(*x).log_prob),
            (*on_head[:2], ids),
        ),
        "offsets_head": (
            WithOffsets(rjm_fast.linear_rjm_loss),
            (*on_head, ids, torch.randn(6, 2), torch.tensor(1.5)),
        ),
        "topk": (TopK(), on_head[:2]),
        "topk_distillation": (Call(rjm_fast.topk_distillation_loss, q=0.5), (logits, *cache)),
        "topk_distillation_head": (
            Call(rjm_fast.linear_topk_distillation_loss),
            (*on_head[:2], *cache),
        ),
        "single_step": (SingleStep(), on_logits),
        "weighted": (Weighted(rjm_fast.rjm_loss), (*on_logits, *extras)),
        "weighted_head": (Weighted(rjm_fast.linear_rjm_loss), (*on_head, *extras)),
        "log_prob": (Call(rjm_fast.log_prob_and_entropy, softcap=9.0), on_logits),
        "log_prob_head": (Call(rjm_fast.linear_log_prob_and_entropy, logit_scale=2.0), on_head),
        "distillation": (Call(rjm_fast.distillation_loss, q=0.5), (logits, logits.flip(0))),
        "distillation_head": (
            Call(rjm_fast.linear_distillation_loss, jsd_beta=0.3, temperature=2.0),
            (*on_head[:2], torch.randn(6, 4), torch.randn(5, 4)),
        ),
    }
    expected = {name: (x, results(module, x)) for name, (module, x) in (modules | programs).items()}
    for name, (module, inputs) in programs.items():
        program = torch.export.export(module, inputs)
        for module in program.graph_module.modules():
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # it holds the paths of whoever runs this
        torch.export.save(program, folder / f"{name}.pt2")
    torch.save({name: module for name, (module, _) in modules.items()}, folder / "modules.pt")
    torch.save({name: x.state_dict() for name, (x, _) in modules.items()}, folder / "states.pt")
    functions = [getattr(rjm_fast, name) for name in rjm_fast.__all__ if name != "theory"]
    stats = modules["loss_with_stats"][0](*on_logits)[1]
    functions += [getattr(rjm_fast.hf, name) for name in ("patch", "patch_trainer", "unpatch")]
    (folder / "values.pickle").write_bytes(pickle.dumps([stats, *functions]))
    (folder / "full_stats.pickle").write_bytes(
        pickle.dumps(modules["skipping_head"][0](*on_hidden)[1])
    )

    tokens = torch.randint(11, (2, 5))
    for name, model in patched_models().items():
        expected[name] = (tokens, model_results(model, tokens))
        torch.save(model, folder / f"{name}.pt")
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
