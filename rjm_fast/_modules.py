"""The public modules."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.modules.loss import _WeightedLoss

from . import _backends, _checks
from ._functional import rjm_loss

_DEFAULTS = {
    "ignore_index": -100,
    "reduction": "mean",
    "label_smoothing": 0.0,
    "q": 0.5,
    "ce_weight": 0.0,
    "logit_scale": 1.0,
    "softcap": None,
    "z_loss": 0.0,
    "normalizer": None,
    "return_stats": False,
    "inplace_backward": False,
    "backend": "auto",
}


class RJMLoss(_WeightedLoss):
    """The Reduced Jeffries-Matusita loss, ``1 - sqrt(p_target)``, for ``nn.CrossEntropyLoss``.

    The arguments are those of :func:`rjm_loss`. Each is an attribute that may be changed between
    calls; ``weight`` is a buffer, and the whole ``state_dict``.

    Shape:
        - Input: ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        - Target: the input's shape without ``C`` for class indices, or with it for probabilities.
        - Output: a scalar, or the input's shape without ``C`` for ``reduction="none"``.

    Example:
        >>> import torch
        >>> criterion = RJMLoss()
        >>> logits = torch.randn(8, 1000, requires_grad=True)
        >>> criterion(logits, torch.randint(1000, (8,))).backward()
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        q: float | Tensor = 0.5,
        ce_weight: float | Tensor = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        normalizer: float | Tensor | None = None,
        return_stats: bool = False,
        inplace_backward: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        _backends.check_name(backend)
        _checks.check_options(
            ignore_index,
            self.reduction,
            label_smoothing,
            q,
            ce_weight,
            logit_scale,
            softcap,
            z_loss,
            normalizer,
        )
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.q = q
        self.ce_weight = ce_weight
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.normalizer = normalizer
        self.return_stats = return_stats
        self.inplace_backward = inplace_backward
        self.backend = backend

    def forward(
        self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None
    ) -> Any:
        """Return the loss, or ``(loss, stats)``. A ``normalizer`` here overrides the module's."""
        return rjm_loss(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            q=self.q,
            ce_weight=self.ce_weight,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            normalizer=self.normalizer if normalizer is None else normalizer,
            return_stats=self.return_stats,
            inplace_backward=self.inplace_backward,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        values = ((name, getattr(self, name), default) for name, default in _DEFAULTS.items())
        return ", ".join(
            f"{name}={value!r}"
            for name, value, default in values
            if isinstance(value, Tensor) or value != default
        )
