"""The text of each argument that several public functions and modules share."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import TypeVar

Public = TypeVar("Public", bound=Callable[..., object])

_ARGUMENTS = {
    "in_features": "The width of the hidden states.",
    "num_classes": "The number of classes; with ``process_group``, those of this rank.",
    "bias": "Whether the layer has one.",
    "device": "Where to make the layer.",
    "dtype": "That of the layer.",
    "linear_weight": "``(C, H)``; with ``process_group``, this rank's rows of it.",
    "linear_bias": "``(C)``.",
    "logit_offsets": (
        "``(ids, values)``, both ``(..., K)``. Each value is added to its class's logit, after the "
        "bias and before ``logit_scale``. It may be ``-inf``, and may require a gradient. A "
        "negative id is an unused slot, and repeated ids add up."
    ),
    "teacher_log_probs": (
        "``(..., K)``: the teacher's log-probabilities among all classes, as `linear_topk` gives "
        "them. Keep them in float32, since bfloat16 blurs the rest. They get no gradient."
    ),
    "teacher_ids": (
        "``(..., K)``: their classes, of any integer dtype. A negative id is an unused slot, and a "
        "position with no other does not count."
    ),
    "max_scratch_bytes": (
        "The memory for a chunk of rows, which is at least one row. The default is up to 100 MiB "
        "on a CPU and 1 GiB elsewhere, or what ``min(H, 128)`` rows need if that is more. It does "
        "not count the gradients, nor the 16-bit copy of the weight under autocast."
    ),
    "grad_samples": (
        "``None`` is the exact gradient. A positive integer allows a random, unbiased estimate of "
        "it from so many samples of each row's classes, which saves nearly two of the three matrix "
        "products. 2048 is a good value. The loss stays exact."
    ),
    "skip_ignored": (
        "Whether to leave ignored rows and rows of weight 0 out of the products, which on a GPU "
        "costs one host sync. ``None`` does so unless a CUDA graph is being captured or the call "
        "is traced. A CPU skips them wherever that saves time, whatever this says."
    ),
    "weight": "One weight a class, shape ``(C)``.",
    "size_average": "Deprecated, as in torch; see ``reduction``.",
    "reduce": "Deprecated, as in torch; see ``reduction``.",
    "ignore_index": "A target with this value gives no loss and no gradient, and is not counted.",
    "reduction": (
        '``"mean"``, ``"sum"`` or ``"none"``. The mean divides by the number of positions that '
        "count, or with class weights and class indices by the sum of their targets' weights."
    ),
    "label_smoothing": "In [0, 1].",
    "q": "In [0, 1]; a number or a 0-d tensor. At 0 the loss is half of cross entropy.",
    "ce_weight": "How much cross entropy to add; a number or a 0-d tensor.",
    "jsd_beta": (
        "Between 0 and 1. In place of ``q``, it chooses the generalized Jensen-Shannon divergence "
        "``b * KL(y, m) + (1 - b) * KL(p, m)``, where ``m = (1 - b) * p + b * y``."
    ),
    "temperature": "A positive number that divides both models' logits.",
    "logit_scale": (
        "A positive factor on the logits, such as ``1 / temperature``. "
        "It may be a 0-d tensor, and require a gradient."
    ),
    "softcap": "If given, each scaled logit ``x`` becomes ``softcap * tanh(x / softcap)``.",
    "z_loss": "The weight of a penalty on the softmax's normaliser.",
    "mask": "Boolean, one entry a position. Where it is false the position is ignored.",
    "sample_weight": (
        "A factor of any sign on each position's loss, which may require a gradient. It does not "
        'change the denominator of ``"mean"``. A position of weight 0 gives no loss or gradient.'
    ),
    "normalizer": 'Replaces the denominator of ``"mean"``; a number or a tensor on any device.',
    "return_stats": '``True`` also returns `RJMStats`, and ``"all"`` `RJMFullStats`.',
    "inplace_backward": "Let backward write the gradient over the logits where that is safe.",
    "backend": '``"auto"``, ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"torch"``.',
    "process_group": (
        "The ranks over which the classes are sharded, in rank order. Class indices are global, "
        "and whatever has a value for each class is this rank's shard."
    ),
    "class_range": (
        "``(start, total)``: this rank's first class, and the number of all classes. It saves "
        "exchanging the sizes."
    ),
}
_SECTION = re.compile(r"^Args:\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+): .*(?:\n        .*)*", re.MULTILINE)


def documented(public: Public) -> Public:
    """Add to a docstring's "Args" the shared text of each argument that it leaves out."""
    text = inspect.getdoc(public)
    if text and (section := _SECTION.search(text)):  # python -OO drops docstrings
        own = {entry[1]: entry[0] for entry in _ENTRY.finditer(section[1])}
        entries = [own.get(name) or _entry(name) for name in inspect.signature(public).parameters]
        public.__doc__ = text.replace(section[1], "\n".join(entries) + "\n")
    return public


def _entry(name: str) -> str:
    line = f"{name}: {_ARGUMENTS[name]}"
    return textwrap.fill(line, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
