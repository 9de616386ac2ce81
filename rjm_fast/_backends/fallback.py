"""Plain PyTorch, for any device and any loss. Nothing is read on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.layout import in_dtype, real_dtype
from .._losses.loss import Extras, Result
from .._losses.weighting import zeroed
from . import sampling, softmax_fallback
from .interface import Backend, Kernel, Launch
from .pieces import pieces_of


class FallbackBackend(Backend):
    name = "torch"
    skips_right_guess = False

    def __init__(self) -> None:
        self.kernels = {
            "softmax": softmax_fallback.run,
            "sample": sampling.sample_in_torch,
            "sparse_product": sampling.multiply_in_torch,
        }

    def describe(self) -> str:
        return "plain PyTorch, any device"

    def kernel(self, name: str) -> Kernel:
        return self.kernels.get(name, run_formula)


def run_formula(launch: Launch) -> None:
    """Run a loss that keeps no state from its own formula, a piece at a time."""
    whole, result = launch.problem, launch.result
    reduces, real = whole.weighting.reduce, real_dtype(whole.logits.dtype)
    extras = Extras(result.nll is not None, result.entropy is not None)
    outputs = result._replace(loss=None) if reduces else result
    totals: list[Tensor] = []
    for piece in pieces_of(whole):
        problem = whole.take(piece, in_dtype(piece.by_class(whole.logits), real))
        counted, silent = problem.counted(), problem.silent(problem.active())
        found = problem.statistics(problem.logits, extras)  # before the logits are overwritten
        if launch.grad is None:
            losses = problem.loss.formula(problem.logits, None)
        else:
            losses, grad = problem.loss.formula_and_gradient(problem.logits)
            grad = grad * problem.along_classes(problem.row_factors())
            silent_logits = None if silent is None else problem.along_classes(silent)
            piece.by_class(launch.grad).copy_(zeroed(grad, silent_logits))

        terms = problem.weigh(losses, silent)
        totals.append(terms.sum())
        row_loss = zeroed(losses, None if counted is None else ~counted)
        found = Result(terms, None, found.nll, found.prediction, found.entropy, row_loss)
        for output, values in zip(outputs, found, strict=True):
            if output is not None and values is not None:
                piece.by_row(output.view(whole.rows())).copy_(values)
    if reduces and result.loss is not None:
        result.loss.copy_(whole.reduce(torch.stack(totals)))
