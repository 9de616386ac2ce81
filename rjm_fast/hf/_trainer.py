"""The loss in the form that Trainer's ``compute_loss_func`` takes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ._loss import complete_options, loss_of_logits, next_tokens


def _predicts_next_token(outputs: Any, logits: Tensor) -> bool:
    name = type(outputs).__name__
    if "CausalLM" in name:
        return True
    if logits.dim() == 2 or name.startswith(("MaskedLM", "Seq2Seq", "TokenClassifier")):
        return False
    raise ValueError(
        f"a {name} does not tell whether each position predicts the next label; pass "
        "functools.partial(compute_loss_func, shift=True), or shift=False"
    )


def compute_loss_func(
    outputs: Any,
    labels: Tensor | None,
    num_items_in_batch: Tensor | int | None = None,
    *,
    shift: bool | None = None,
    **loss_options: Any,
) -> Tensor:
    """Compute RJM on a model's logits, for ``Trainer(compute_loss_func=...)``.

    It needs no patch, and also serves classifiers, masked and sequence-to-sequence models. Set
    options with ``functools.partial(compute_loss_func, q=0.1)``.

    Args:
        outputs: What the model returned without labels. Its logits are ``(..., C)``.
        labels: Class indices, ``(...)``.
        num_items_in_batch: Replaces the denominator of the mean.
        shift: Whether each position predicts the next label. By default the type of ``outputs``
            decides: causal language models do.
        **loss_options: ``q``, ``ce_weight``, ``label_smoothing``, ``z_loss``, ``weight``,
            ``ignore_index``, ``logit_scale``, ``softcap`` and ``backend``, as in
            :func:`rjm_fast.rjm_loss`.
    """
    options = complete_options(loss_options, with_head=False)
    if labels is None:
        raise ValueError("labels is None: each batch must have an entry named 'labels'")
    logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
    if getattr(outputs, "aux_loss", None) is not None:
        warnings.warn(
            "compute_loss_func leaves out the model's aux_loss, whose weight it cannot see; "
            "rjm_fast.hf.patch keeps it",
            stacklevel=2,
        )
    if _predicts_next_token(outputs, logits) if shift is None else shift:
        labels = next_tokens(labels, options["ignore_index"])
    return loss_of_logits(logits, labels, {**options, "normalizer": num_items_in_batch})
