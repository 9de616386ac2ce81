"""One small batch for each public loss, with its float64 reference, on any device."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import rjm_fast

from .losses.reference import distillation, log_probabilities
from .reference import assert_close, loss_and_nll
from .several.reference import log_probs_and_entropy, topk_distillation


class Batch(NamedTuple):
    hidden: torch.Tensor
    matrix: torch.Tensor
    teacher_hidden: torch.Tensor
    teacher_matrix: torch.Tensor
    target: torch.Tensor  # some are ignored

    def logits(self):
        return self.hidden @ self.matrix.t()

    def teacher_logits(self):
        return self.teacher_hidden @ self.teacher_matrix.t()

    def counted(self):
        return self.target != -100


def make_batch(device, dtype=torch.float32, rows=40, features=8, classes=50):
    shapes = [(rows, features), (classes, features)] * 2
    inputs = [(torch.randn(shape) * features**-0.25).to(device, dtype) for shape in shapes]
    target = torch.randint(classes, (rows,))
    target[::3] = -100
    student = [input.requires_grad_() for input in inputs[:2]]
    return Batch(*student, *inputs[2:], target.to(device))


def gradients(loss, batch):
    return torch.autograd.grad(3 * loss.sum(), [x for x in batch if x.requires_grad])


class Loss(NamedTuple):
    """Functions of a batch and of options."""

    ours: Callable
    exact: Callable

    def check(self, loss, grads, batch, **options):
        wide = [x.detach().cpu().double().requires_grad_(x.requires_grad) for x in batch[:-1]]
        batch = Batch(*wide, batch.target.cpu())
        exact = self.exact(batch, **options)
        assert_close(loss, exact, "loss")
        for grad, exact_grad in zip(grads, gradients(exact, batch), strict=True):
            assert_close(grad, exact_grad, "gradient")


def _rjm(batch, **options):
    return rjm_fast.rjm_loss(batch.logits(), batch.target, **options)


def _rjm_head(batch, **options):
    return rjm_fast.linear_rjm_loss(batch.hidden, batch.matrix, batch.target, **options)


def _exact_rjm(batch, **options):
    return loss_and_nll(batch.logits(), batch.target, **options)[0]


def _distillation(batch, **options):
    both = batch.logits(), batch.teacher_logits()
    return rjm_fast.distillation_loss(*both, mask=batch.counted(), **options)


def _distillation_head(batch, **options):
    return rjm_fast.linear_distillation_loss(*batch[:4], mask=batch.counted(), **options)


def _exact_distillation(batch, **options):
    return distillation(batch.logits(), batch.teacher_logits(), mask=batch.counted(), **options)


def _log_prob(batch, **options):
    return rjm_fast.log_prob_and_entropy(batch.logits(), batch.target, **options).log_prob


def _log_prob_head(batch, **options):
    given = batch.hidden, batch.matrix, batch.target
    return rjm_fast.linear_log_prob_and_entropy(*given, **options).log_prob


def _exact_log_prob(batch, logit_scale=1.0):
    every = log_probabilities(batch.logits(), -1, scale=logit_scale)
    return every.gather(1, batch.target.clamp_min(0)[:, None])[:, 0] * batch.counted()


def _binary(batch, **options):
    target = batch.teacher_logits().sigmoid()
    return rjm_fast.binary_rjm_loss_with_logits(batch.logits(), target, **options)


def _exact_binary(batch, weight=1.0, pos_weight=1.0):
    p, target = batch.logits().sigmoid(), batch.teacher_logits().sigmoid()
    losses = pos_weight * target * (1 - p.sqrt()) + (1 - target) * (1 - (1 - p).sqrt())
    return weight * losses.mean()


def _slots(batch):
    """Three ids for each row that counts."""
    ids = (batch.target[:, None] + torch.arange(3, device=batch.target.device)) % len(batch.matrix)
    return ids.masked_fill(~batch.counted()[:, None], -100)


def _cache(batch):
    ids = _slots(batch)
    return batch.teacher_logits().log_softmax(1).gather(1, ids.clamp_min(0)), ids


def _log_probs(batch, **options):
    return rjm_fast.log_prob_and_entropy(batch.logits(), _slots(batch), **options).log_prob


def _exact_log_probs(batch, **options):
    return log_probs_and_entropy(batch.logits(), _slots(batch), **options)[0]


def _topk_head(batch, **options):
    return rjm_fast.linear_topk_distillation_loss(*batch[:2], *_cache(batch), **options)


def _exact_topk(batch, **options):
    return topk_distillation(batch.logits(), *_cache(batch), **options)


HEADS = {
    "topk_distillation_head": Loss(_topk_head, _exact_topk),
    "rjm_head": Loss(_rjm_head, _exact_rjm),
    "distillation_head": Loss(_distillation_head, _exact_distillation),
    "log_prob_head": Loss(_log_prob_head, _exact_log_prob),
}
LOSSES = HEADS | {
    "log_probs": Loss(_log_probs, _exact_log_probs),
    "rjm": Loss(_rjm, _exact_rjm),
    "distillation": Loss(_distillation, _exact_distillation),
    "log_prob": Loss(_log_prob, _exact_log_prob),
    "binary": Loss(_binary, _exact_binary),
}
