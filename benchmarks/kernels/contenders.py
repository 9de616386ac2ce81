"""Each contender's loss for each job, as its users would call it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import rjm_fast

from . import cases as c

Loss = Callable[..., Tensor]  # of the tensors that `trials.draw` gives, and of `keywords`

_TRL_CLASSES_A_CHUNK = 32768  # as its trainers pass
_ENTROPY_BONUS = 0.01


def _rjm_formula(logits: Tensor, target: Tensor) -> Tensor:
    """What one would write without this package."""
    return 1 - (logits.log_softmax(1).gather(1, target.unsqueeze(1)) / 2).exp().mean()


def _torch_cross_entropy(
    logits: Tensor,
    target: Tensor,
    softcap: float | None = None,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    if sample_weight is not None:
        unreduced = keywords.pop("reduction", None)
        losses = F.cross_entropy(logits, target, reduction="none", **keywords) * sample_weight
        return losses if unreduced else losses.mean()
    if normalizer is not None:
        return F.cross_entropy(logits, target, reduction="sum", **keywords) / normalizer
    return F.cross_entropy(logits, target, **keywords)


def _torch_divergence(
    logits: Tensor, teacher: Tensor, q: float = 0.0, jsd_beta: float | None = None
) -> Tensor:
    log_p, log_y = logits.log_softmax(-1), teacher.log_softmax(-1)
    kl = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
    if jsd_beta is not None:
        log_m = torch.logaddexp(log_p + math.log1p(-jsd_beta), log_y + math.log(jsd_beta))
        return jsd_beta * kl(log_m, log_y) + (1 - jsd_beta) * kl(log_m, log_p)
    if q == 0:
        return kl(log_p, log_y)
    return (1 - torch.lerp(log_y, log_p, q).exp().sum(-1)).mean() / (q * (1 - q))


def _policy(log_prob: Tensor, entropy: Tensor) -> Tensor:
    return -(log_prob + _ENTROPY_BONUS * entropy).mean()


def _torch_policy(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    log_p = F.linear(x, w).log_softmax(-1)
    return _policy(log_p.gather(1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1))


def _torch_topk(x: Tensor, w: Tensor, k: int) -> Any:
    return F.linear(x, w).log_softmax(-1).topk(k)


def _torch_contrastive(x: Tensor, y: Tensor, scale: Tensor, pairs: Tensor) -> Tensor:
    logits = F.linear(scale * x, y)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.t(), pairs)) / 2


def _contrastive(head: Loss, x: Tensor, y: Tensor, scale: Tensor, pairs: Tensor) -> Tensor:
    return (head(x, y, pairs, logit_scale=scale) + head(y, x, pairs, logit_scale=scale)) / 2


def on_logits(case: c.Case, rest: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Return our head's loss in plain torch. `rest` follows the hidden states and the weight."""
    if case.job == c.DISTILLATION_HEAD:
        teacher = F.linear(*(each.double() for each in rest))
        return lambda logits: _torch_divergence(logits, teacher)
    (target,) = rest

    def rjm(logits: Tensor) -> Tensor:
        losses = 1 - (-F.cross_entropy(logits, target, reduction="none") / 2).exp()
        return losses if c.TOKEN_WEIGHTS in case.options else losses[target >= 0].mean()

    return rjm


_TORCH: dict[str, Loss] = {
    c.LOSS: _torch_cross_entropy,
    c.BINARY: F.binary_cross_entropy_with_logits,
    c.HEAD: lambda x, w, t, **keywords: _torch_cross_entropy(F.linear(x, w), t, **keywords),
    c.LOG_PROB: _torch_policy,
    c.TOPK: _torch_topk,
    c.CONTRASTIVE: _torch_contrastive,
    c.DISTILLATION: _torch_divergence,
    c.DISTILLATION_HEAD: lambda x, w, y, v, **keywords: _torch_divergence(
        F.linear(x, w), F.linear(y, v), **keywords
    ),
}


def _ours(job: str, options: tuple[str, ...], backend: str) -> Loss:
    family = "cross_entropy" if c.CROSS_ENTROPY in options else "rjm_loss"
    family = "topk_distillation_loss" if c.TOPK_TEACHER in options else family
    name = {
        c.LOSS: family,
        c.BINARY: "binary_rjm_loss_with_logits",
        c.HEAD: f"linear_{family}",
        c.TOPK: "linear_topk",
        c.CONTRASTIVE: "linear_cross_entropy",
        c.LOG_PROB: "linear_log_prob_and_entropy",
        c.DISTILLATION: "distillation_loss",
        c.DISTILLATION_HEAD: "linear_distillation_loss",
    }[job]
    loss = functools.partial(getattr(rjm_fast, name), backend=backend)
    if c.LITTLE_SCRATCH in options:
        loss = functools.partial(loss, max_scratch_bytes=16 << 20)
    if c.SAMPLED in options:
        return functools.partial(loss, grad_samples=c.GRAD_SAMPLES)
    if job == c.CONTRASTIVE:
        return functools.partial(_contrastive, loss)
    if job == c.LOG_PROB:
        return lambda *tensors: _policy(*loss(*tensors))
    if c.STATS in options:
        return lambda *tensors: loss(*tensors, return_stats="all")[0]
    if c.CUSTOM in options:
        return rjm_fast.CustomLoss(lambda p: 1 - p.sqrt())
    return functools.partial(loss, inplace_backward=True) if c.IN_PLACE in options else loss


def _trl(job: str) -> Loss:
    if job == c.DISTILLATION_HEAD:
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction as Divergence

        return lambda x, w, y, v, jsd_beta=0.0: Divergence.apply(x, w, None, y, v, None, jsd_beta)[
            0
        ].mean()
    from trl.kernels import ChunkedLogProbFunction

    def head(x: Tensor, w: Tensor, target: Tensor, *outputs: str) -> Any:
        counted = target != -100  # its trainers drop the other rows on a GPU
        settings = (1.0, _TRL_CLASSES_A_CHUNK, None, 1.0)  # no temperature, softcap or scale
        return ChunkedLogProbFunction.apply(
            x[counted], w, None, target[counted], *settings, outputs
        )

    if job == c.LOG_PROB:
        return lambda *tensors: _policy(*head(*tensors, "entropy")[:2])
    return lambda *tensors: -head(*tensors)[0].mean()


def _liger(job: str) -> Loss:
    from liger_kernel import ops, transformers

    def policy(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
        head = ops.LigerFusedLinearScaledCrossEntropyFunction
        nll, entropy = head.apply(x, w, target, return_entropy=True)
        return _policy(-nll, entropy)

    # Its modules are made once for each set of options, and not in every timed call.
    module = functools.cache(lambda name, **keywords: getattr(transformers, name)(**keywords))
    losses: dict[str, Loss] = {
        c.LOSS: lambda z, t, **keywords: module("LigerCrossEntropyLoss", **keywords)(z, t),
        c.HEAD: lambda x, w, t: module("LigerFusedLinearCrossEntropyLoss")(w, x, t),
        c.LOG_PROB: policy,
        c.DISTILLATION_HEAD: lambda *tensors, jsd_beta=0.0: module(
            "LigerFusedLinearJSD", jsd_beta=jsd_beta
        )(*tensors, None),
    }
    return losses[job]


def _compiled(loss: Loss) -> Loss:
    # With fullgraph, what cannot be compiled is an error, and is not timed as if it had been.
    return torch.compile(lambda *x, **keywords: loss(*x, **keywords), dynamic=False, fullgraph=True)


def loss_of(contender: str, case: c.Case) -> Loss:
    """Peers are imported here, so one that is not installed is reported and the others run."""
    match contender.partition(", ")[0]:
        case c.EAGER:
            return _TORCH[case.job]
        case c.COMPILED:
            return _compiled(_TORCH[case.job])
        case c.FORMULA:
            return _rjm_formula
        case c.COMPILED_FORMULA:
            return _compiled(_rjm_formula)
        case c.CHUNKED:
            chunking = torch.nn.LinearCrossEntropyOptions()
            return functools.partial(F.linear_cross_entropy, options=chunking)
        case c.TRL:
            return _trl(case.job)
        case c.LIGER:
            return _liger(case.job)
        case c.QUACK if case.job == c.HEAD:
            from quack.linear_cross_entropy import chunked_linear_cross_entropy

            return chunked_linear_cross_entropy
        case c.QUACK:
            from quack.cross_entropy import cross_entropy

            return functools.partial(cross_entropy, inplace_backward=c.IN_PLACE in case.options)
        case c.CUT:
            from cut_cross_entropy import linear_cross_entropy

            return linear_cross_entropy
        case _:
            loss = _ours(case.job, case.options, c.backend_of(contender))
            return _compiled(loss) if c.TRACED in case.options else loss
