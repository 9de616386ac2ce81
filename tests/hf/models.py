"""Tiny random models, and the float64 reference for their loss and gradients."""

import copy

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from ..reference import assert_close, loss_and_nll

CLASSES = 67
_COMMON = {
    "vocab_size": CLASSES,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # so that logits are large enough for a softcap to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
CONFIGS = {
    "gpt2": {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "n_positions": 64},
    "llama": _LLAMA,
    "qwen2": {**_LLAMA, "tie_word_embeddings": True},
    "qwen3": _LLAMA,
    "gemma2": {**_LLAMA, "final_logit_softcapping": 1.5},
    "cohere": {**_LLAMA, "logit_scale": 0.4},
    "granite": {**_LLAMA, "logits_scaling": 3.0},
    "phi": _LLAMA,  # its head has a bias
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.3},
    "bloom": {},  # it builds its tuple itself
    "bert": {  # its head is inside another module
        "intermediate_size": 24,
        "is_decoder": True,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    },
    "mixtral": {**_LLAMA, "num_local_experts": 3, "experts_implementation": "eager"},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "dropout": 0.0, "init_std": 0.3},
    "trocr": {"decoder_ffn_dim": 24, "dropout": 0.0, "init_std": 0.3},
}


def make_model(name="llama", dtype=torch.float64, **changes):
    config = AutoConfig.for_model(name, **{**_COMMON, **CONFIGS[name], **changes})
    model = AutoModelForCausalLM.from_config(config).to(dtype).train()
    bias = model.get_output_embeddings().bias
    if bias is not None:
        torch.nn.init.normal_(bias)
    return model


_ENCODER_DECODER = {**CONFIGS["bart"], "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
_ENCODER = {**CONFIGS["bert"], "is_decoder": False}
# The models that are no causal language models: their class, family and sizes.
OTHERS = {
    "t5": (
        "Seq2SeqLM",
        "t5",
        {"d_kv": 8, "d_ff": 24, "dropout_rate": 0.0, "num_decoder_layers": 1},
    ),
    "bart-seq2seq": ("Seq2SeqLM", "bart", _ENCODER_DECODER),
    "whisper": (
        "SpeechSeq2Seq",
        "whisper",
        {**_ENCODER_DECODER, "num_mel_bins": 4, "max_source_positions": 3},
    ),
    "masked": ("MaskedLM", "bert", _ENCODER),
    "tokens": ("TokenClassification", "bert", {**_ENCODER, "num_labels": CLASSES}),
    "sequences": ("SequenceClassification", "bert", {**_ENCODER, "num_labels": CLASSES}),
}


def make_other(name):
    task, family, sizes = OTHERS[name]
    config = AutoConfig.for_model(family, **_COMMON, **sizes, decoder_start_token_id=1)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).double().train()
    for key, tensor in model.state_dict().items():
        if key.endswith(("final_logits_bias", "predictions.bias")):
            tensor.normal_()
    return model


def make_pair(*arguments, **changes):
    """Return a model, and a float64 copy to serve as its reference."""
    model = make_model(*arguments, **changes)
    return model, copy.deepcopy(model).double()


def make_batch(rows=3, length=9):
    tokens = torch.randint(3, CLASSES, (rows, length))
    labels = tokens.clone()
    labels[0, :4] = labels[-1, -2:] = -100
    return tokens, labels


def loss_of(logits, labels, **options):
    options = options if "ce_weight" in options else {"q": 0.1, **options}
    return loss_and_nll(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)[0]


def expected_loss(stock, tokens, labels, **options):
    return loss_of(stock(tokens).logits, labels, **options)


def expected_in_rows(stock, tokens, labels, **options):
    """Return the whole batch's loss, from one row at a time.

    Gemma sums its norms' gradients over a batch in float32, so the cut must be the same.
    """
    count = (labels[:, 1:] != -100).sum()
    rows = zip(tokens.split(1), labels.split(1), strict=True)
    return sum(expected_loss(stock, *row, reduction="sum", **options) for row in rows) / count


def gradients(model):
    """Return the gradients as one vector, since some are zero but for rounding."""
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return torch.cat(
        [getattr(grad, "full_tensor", grad.detach)().flatten().cpu() for grad in grads]
    )


def assert_same_training(model, loss, stock, expected):
    assert_close(loss, expected, "loss")
    for each, value in ((model, loss), (stock, expected)):
        each.zero_grad()
        (0.3 * value).backward()
    assert gradients(stock).any()
    assert_close(gradients(model), gradients(stock), "gradients")


def assert_trains_right(model, stock, *, fused=True, batch=None, **options):
    tokens, labels = batch or make_batch()
    output = model(input_ids=tokens, labels=labels)
    assert (output.logits is None) == fused
    assert_same_training(model, output.loss, stock, expected_loss(stock, tokens, labels, **options))
