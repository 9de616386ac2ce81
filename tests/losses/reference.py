"""Both losses in float64, straight from their definitions. They share no code with the package."""

import torch


def binary(z, y, weight=None, pos_weight=None):
    """Return each element's loss and its derivative, without autograd."""
    z, y = z.detach().cpu().double(), y.cpu().double()
    p, not_p = 1 / (1 + (-z).exp()), 1 / (1 + z.exp())
    weight = 1 if weight is None else weight.cpu().double()
    pos_weight = 1 if pos_weight is None else pos_weight.cpu().double()
    yes, no = weight * y * pos_weight, weight * (1 - y)
    loss = yes * not_p / (1 + p.sqrt()) + no * p / (1 + not_p.sqrt())
    return loss, (no * not_p.sqrt() * p - yes * p.sqrt() * not_p) / 2


def log_probabilities(z, dim, temperature=1.0, scale=1.0, softcap=None):
    x = scale * z
    if softcap:
        x = torch.where(z == -torch.inf, -torch.inf, softcap * torch.tanh(x / softcap))
    return (x / temperature).log_softmax(dim)


def kl(log_a, log_b):
    """Return each class's term, which is 0 where the first distribution has no mass."""
    present = log_a > -torch.inf
    return log_a.exp() * (torch.where(present, log_a, 0.0) - torch.where(present, log_b, 0.0))


def divergence(log_p, log_y, dim, q=0.0, jsd_beta=None):
    if jsd_beta:
        mixture = (1 - jsd_beta) * log_p.exp() + jsd_beta * log_y.exp()
        log_m = mixture.clamp_min(torch.finfo(mixture.dtype).tiny).log()
        return (jsd_beta * kl(log_y, log_m) + (1 - jsd_beta) * kl(log_p, log_m)).sum(dim)
    if q in (0, 1):
        return (kl(log_p, log_y) if q else kl(log_y, log_p)).sum(dim)
    return (1 - ((1 - q) * log_y + q * log_p).exp().sum(dim)) / (q * (1 - q))


def distillation(
    logits,
    teacher_logits,
    *,
    dim=-1,
    q=0.0,
    jsd_beta=None,
    temperature=1.0,
    mask=None,
    sample_weight=None,
    reduction="mean",
    normalizer=None,
    logit_scale=1.0,
    softcap=None,
    teacher_logit_scale=1.0,
    teacher_softcap=None,
):
    """Compute, differentiably and in the dtype of `logits`."""
    z, t = logits.movedim(dim, -1), teacher_logits.detach().to(logits).movedim(dim, -1)
    counted = torch.ones_like(z[..., 0], dtype=torch.bool) if mask is None else mask.to(z.device)
    weight = torch.ones_like(z[..., 0]) if sample_weight is None else sample_weight.to(z)
    used = counted if weight.requires_grad else counted & (weight != 0)
    z, t = (torch.where(used[..., None], each, 0.0) for each in (z, t))
    log_p = log_probabilities(z, -1, temperature, logit_scale, softcap)
    log_y = log_probabilities(t, -1, temperature, teacher_logit_scale, teacher_softcap)
    rows = torch.where(used, weight * divergence(log_p, log_y, -1, float(q), jsd_beta), 0.0)
    if reduction != "mean":
        return rows if reduction == "none" else rows.sum()
    return rows.sum() / (counted.sum() if normalizer is None else float(normalizer))


def distillation_and_gradient(logits, teacher, grad_output=1.0, dtype=torch.float64, **options):
    z = logits.detach().cpu().to(dtype).requires_grad_()
    loss = distillation(z, teacher, **options)
    scale = grad_output.to(z) if isinstance(grad_output, torch.Tensor) else grad_output
    return loss.detach(), torch.autograd.grad((loss * scale).sum(), z)[0]
