"""Several classes a row, in float64 and straight from the definitions. Classes are last."""

import torch
import torch.nn.functional as F

from ..losses.reference import divergence, log_probabilities
from ..reference import assert_close


def logits_of(hidden, matrix, bias=None, offsets=None):
    logits = F.linear(hidden, matrix, bias)
    if offsets is None:
        return logits
    ids, values = offsets
    for slot in range(ids.shape[-1]):
        is_named = torch.arange(len(matrix)) == ids[..., slot, None]
        logits = logits + torch.where(is_named, values[..., slot, None], 0.0)
    return logits


def log_softmax(logits, logit_scale=1.0, softcap=None):
    masked = logits == -torch.inf  # which would give the scale a NaN gradient
    finite = logits.masked_fill(masked, 0.0) * logit_scale
    capped = finite if softcap is None else softcap * torch.tanh(finite / softcap)
    return log_probabilities(capped.masked_fill(masked, -torch.inf), -1)


def log_probs_and_entropy(logits, target, ignore_index=-100, **scales):
    log_p, used = log_softmax(logits, **scales), target != ignore_index
    entropy = -(log_p.exp() * log_p.masked_fill(log_p.isinf(), 0.0)).sum(-1)
    chosen = log_p.gather(-1, target.long().masked_fill(~used, 0))
    return torch.where(used, chosen, 0.0), torch.where(used.any(-1), entropy, 0.0)


def topk_distillation(
    logits,
    teacher_log_probs,
    ids,
    q=0.0,
    jsd_beta=None,
    mask=None,
    sample_weight=None,
    reduction="mean",
    normalizer=None,
    **scales,
):
    positions, rows = logits.shape[:-1], []
    counted = (ids >= 0).any(-1) if mask is None else (ids >= 0).any(-1) & mask
    flat = [x.reshape(-1, x.shape[-1]) for x in (logits, teacher_log_probs, ids.long())]
    for counts, row, taught, slots in zip(counted.flatten(), *flat, strict=True):
        if not counts:
            rows.append(logits.new_zeros(()))
            continue
        log_p, named = log_softmax(row, **scales), slots[slots >= 0]
        student, teacher = log_p[named], taught[slots >= 0].double().exp()
        rest = log_p[~torch.isin(torch.arange(len(row)), named)]
        if rest.isfinite().any():
            student = torch.cat([student, rest.logsumexp(0)[None]])
            teacher = torch.cat([teacher, (1 - teacher.sum()).clamp_min(1e-7)[None]])
        rows.append(divergence(student, (teacher / teacher.sum()).log(), 0, q, jsd_beta))
    losses = torch.stack(rows).view(positions) * (1 if sample_weight is None else sample_weight)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.sum() / (counted.sum() if normalizer is None else normalizer)


def values_and_gradients(function, tensors):
    """Return the function's results, and the gradients of a fixed mixture of them."""
    leaves = [tensor.detach().clone().requires_grad_() for tensor in tensors]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    mixtures = [
        torch.arange(x.numel(), device=x.device).add(1).sin().view(x.shape).to(x.dtype)
        for x in results
    ]
    return [x.detach() for x in results] + list(torch.autograd.grad(results, leaves, mixtures))


def assert_matches(function, exact, tensors):
    """Hold a function of floating tensors to its float64 twin, in values and gradients."""
    expected = values_and_gradients(exact, [tensor.cpu().double() for tensor in tensors])
    found = values_and_gradients(function, tensors)
    for number, (actual, right) in enumerate(zip(found, expected, strict=True)):
        assert_close(actual, right, f"result {number}")


def slots(positions, count, classes, unused=-100, repeats=True):
    """Return ids with unused slots, a row that has no other, and perhaps repeats."""
    ids = torch.rand(*positions, classes).argsort(-1)[..., :count].contiguous()
    flat = ids.view(-1, count)
    flat[0, 0], flat[1], flat[3, -1] = unused, unused, unused
    if repeats:
        flat[2, -1] = flat[2, 0]
    return ids


def teacher(positions, count, classes):
    """Return a cache, whose unused slots hold NaN."""
    ids = slots(positions, count, classes, unused=-1, repeats=False)
    log_probs = (3 * torch.randn(*positions, classes)).log_softmax(-1).topk(count).values
    return log_probs.masked_fill(ids < 0, torch.nan), ids


def layer(positions, features, classes):
    shapes = (*positions, features), (classes, features), (classes,)
    return [torch.randn(shape) for shape in shapes]
