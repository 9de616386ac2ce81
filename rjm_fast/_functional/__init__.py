"""The public functions: their signatures and docstrings, and the step from those to a call."""

from .binary import binary_rjm_loss_with_logits
from .coherence import coherence_penalty
from .custom import custom_loss
from .distillation import distillation_loss, linear_distillation_loss
from .linear import linear_cross_entropy, linear_rjm_loss
from .log_prob import LogProbAndEntropy, linear_log_prob_and_entropy, log_prob_and_entropy
from .rjm import cross_entropy, rjm_loss, rjm_loss_and_grad
from .stats import RJMFullStats, RJMStats
from .top_k import TopK, linear_topk, linear_topk_distillation_loss, topk_distillation_loss

__all__ = [
    "LogProbAndEntropy",
    "RJMFullStats",
    "RJMStats",
    "TopK",
    "binary_rjm_loss_with_logits",
    "coherence_penalty",
    "cross_entropy",
    "custom_loss",
    "distillation_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_prob_and_entropy",
    "linear_rjm_loss",
    "linear_topk",
    "linear_topk_distillation_loss",
    "log_prob_and_entropy",
    "rjm_loss",
    "rjm_loss_and_grad",
    "topk_distillation_loss",
]
