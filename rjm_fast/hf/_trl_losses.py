"""Our heads, with the arguments and the results of the two functions that TRL's trainers call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base import compat
from .._functional import distillation_loss, log_prob_and_entropy
from .._functional.distillation import distill
from .._functional.log_prob import score_targets
from ._head import logits_of, run_head, warn_of_logits
from ._product import Logits, Product, Shard
from ._targets import IGNORED

_FUSED_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}
OF_HEADS = ("max_scratch_bytes", "skip_ignored", "grad_samples")  # no loss on logits has these
_MEAN_LOGITS_CHUNK = 1 << 23  # logits


def _finished(logits: Tensor, classes: int | None, scale: float, cap: float | None) -> Tensor:
    """Return a head's logits as the model would give them."""
    logits = logits[..., :classes].to(torch.promote_types(logits.dtype, torch.float32)) * scale
    return logits if cap is None else cap * torch.tanh(logits / cap)


class LogProbs:
    """Stands for TRL's ``ChunkedLogProbFunction``."""

    theirs: Any  # which computes the rare outputs
    head: Any  # the layer, during a call of its model

    def __init__(self, options: dict[str, Any]) -> None:
        # TRL has left the ignored positions out.
        self.options: dict[str, Any] = options | {"skip_ignored": False}

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        # TRL's temperature comes after the softcap, which is the same as dividing both by it.
        scale, cap = logit_scale / temperature, final_logit_softcapping
        cap = None if cap is None else cap / temperature
        is_rare = support_ids is not None or not _FUSED_OUTPUTS.issuperset(outputs)
        ids = targets
        if score_ids is not None:  # whose unused slots are negative
            ids = torch.cat([targets[:, None], score_ids.masked_fill(score_ids < 0, IGNORED)], 1)

        def as_trl_returns(log_probs: Tensor, entropy: Tensor, mean: Any, best: Any) -> Any:
            return (
                log_probs if score_ids is None else log_probs[:, 0],
                entropy if "entropy" in outputs else None,
                None,
                mean if "mean_logits" in outputs else None,
                best == targets if "is_top1" in outputs else None,
                None if score_ids is None else log_probs[:, 1:],
            )

        def as_asked(product: Product) -> Product:
            """FSDP's hook narrows the input that cast_lm_head_to_fp32 has widened."""
            return Product.of(product.input.to(hidden.dtype), product.weight, product.bias)

        def by_trl(product: Product) -> tuple[Any, ...]:
            settings = temperature, chunk_size, final_logit_softcapping, logit_scale, outputs
            padding = () if vocab_size is None else (vocab_size,)
            arguments = *product.gathered(), targets, *settings, support_ids, score_ids, *padding
            return self.theirs.apply(*arguments)

        def fused(product: Product) -> tuple[Any, ...]:
            input, shard = product.input, product.shard(vocab_size)
            given = self.options | shard.ranks
            given |= {"linear_bias": shard.bias, "logit_scale": scale, "softcap": cap}
            predicts = "is_top1" in outputs
            log_probs, entropy, best = score_targets(
                input, shard.weight, ids, predicts and score_ids is None, **given
            )
            if predicts and score_ids is not None:  # several ids a row come without a prediction
                with torch.no_grad():
                    best = score_targets(input, shard.weight, targets, True, **given)[2]
            mean = _mean_logits(input, shard, scale, cap) if "mean_logits" in outputs else None
            return as_trl_returns(log_probs, entropy, mean, best)

        result = run_head(self.head, hidden, lambda x: (by_trl if is_rare else fused)(as_asked(x)))
        if not isinstance(result, Logits):
            return result
        if is_rare:
            raise TypeError(
                f"use_weighting and a truncated support need a plain head, but {result.cause}. "
                "Turn them off, or make the head a plain nn.Linear"
            )
        warn_of_logits(result.cause)
        logits = _finished(result.values, vocab_size, scale, cap)
        backend = self.options.get("backend", "auto")
        log_probs, entropy = log_prob_and_entropy(logits, ids, backend=backend)
        return as_trl_returns(log_probs, entropy, logits.detach().mean(-1), logits.argmax(-1))


@torch.no_grad()
def _mean_logits(hidden: Tensor, shard: Shard, scale: float, cap: float | None) -> Tensor:
    weight, bias, _, ranks = shard
    total = hidden.new_zeros(len(hidden), dtype=torch.float32)
    if cap is None and len(weight):  # the mean of the products is the product with the mean
        total += (hidden.float() * weight.mean(0).float()).sum(-1)
        total = (total if bias is None else total + bias.float().mean()) * (scale * len(weight))
    elif cap is not None:
        size = max(_MEAN_LOGITS_CHUNK // max(len(hidden), 1), 1)
        for start in range(0, len(weight), size):
            part = slice(start, start + size)
            logits = F.linear(hidden, weight[part], None if bias is None else bias[part]).float()
            total += logits.mul_(scale / cap).tanh_().sum(-1) * cap
    if ranks:
        torch.distributed.all_reduce(total, group=ranks["process_group"])
    return total / (ranks["class_range"][1] if ranks else len(weight))


class Divergence:
    """Stands for TRL's ``_chunked_divergence_loss``."""

    # The layers, while the trainer computes its loss.
    student: Any
    teachers: list[Any]

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    def __call__(
        self,
        student_hidden_states: Tensor,
        teacher_hidden_states: Tensor,
        student_lm_head_weight: Tensor,
        teacher_lm_head_weight: Tensor,
        completion_mask: Tensor,
        beta: float,
        num_items_in_batch: Tensor | int | None = None,
        student_lm_head_bias: Tensor | None = None,
        teacher_lm_head_bias: Tensor | None = None,
        student_logit_scale: float = 1.0,
        teacher_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_final_logit_softcapping: float | None = None,
        temperature: float = 1.0,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mask = completion_mask != 0
        count = mask.sum()
        normalizer = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        given: dict[str, Any] = {"temperature": temperature, "mask": mask, "normalizer": normalizer}
        if "q" not in self.options:
            given["q" if beta in (0, 1) else "jsd_beta"] = beta
        given |= self.options
        scale, cap = student_logit_scale, student_final_logit_softcapping
        teacher_scale, teacher_cap = teacher_logit_scale, teacher_final_logit_softcapping
        teacher = _teacher(self._head_with(teacher_lm_head_weight), teacher_hidden_states)

        def fused(product: Product) -> tuple[Any, ...]:
            ours, theirs = product.gathered().shard(vocab_size), teacher.shard(vocab_size)
            return distill(
                product.input,
                ours.weight,
                teacher.input,
                theirs.weight,
                with_entropy=True,
                linear_bias=ours.bias,
                teacher_bias=theirs.bias,
                logit_scale=scale,
                teacher_logit_scale=teacher_scale,
                softcap=cap,
                teacher_softcap=teacher_cap,
                **given,
            )

        if isinstance(teacher, Logits):
            result: Any = Logits(logits_of(self.student, student_hidden_states), teacher.cause)
        else:
            result = run_head(self.student, student_hidden_states, fused)
        if not isinstance(result, Logits):
            return result[0], result[1].sum(), count

        warn_of_logits(result.cause)
        logits = _finished(result.values, vocab_size, scale, cap)
        wanted = teacher.values if isinstance(teacher, Logits) else teacher.logits()
        wanted = _finished(wanted, vocab_size, teacher_scale, teacher_cap)
        given = {name: x for name, x in given.items() if name not in OF_HEADS}
        tempered = logits.detach()[mask] / temperature
        entropy = torch.special.entr(tempered.softmax(-1)).sum()
        return distillation_loss(logits, wanted, dim=-1, **given), entropy, count

    def _head_with(self, weight: Tensor) -> Any:
        if len(self.teachers) == 1:  # even if its weight is computed at each access
            return self.teachers[0]
        return next(head for head in self.teachers if head.weight is weight)


@torch.no_grad()
def _teacher(head: Any, hidden: Tensor) -> Any:
    """Return the product of a teacher's head, to be used later, or else its logits."""
    # ZeRO-3 and offloading drop the weight after the call, so an alias is enough. FSDP frees it.
    is_freed = compat.is_dtensor(head.weight)

    def kept(product: Product) -> tuple[Product]:
        return (product.gathered().map(lambda x: x.detach().to(x.dtype, copy=is_freed)),)

    result = run_head(head, hidden, kept)
    return result if isinstance(result, Logits) else result[0]
