"""The public modules."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _WeightedLoss

from . import _backends, _checks
from ._functional import rjm_loss
from ._linear import module_access
from ._linear.functional import check_scratch, linear_rjm_loss


class _LossModule(_WeightedLoss):
    """Keeps a loss function's options as attributes."""

    ignore_index: Any
    label_smoothing: float
    q: float | Tensor
    ce_weight: float | Tensor
    logit_scale: float
    softcap: float | None
    z_loss: float
    normalizer: float | Tensor | None
    return_stats: bool
    backend: str
    process_group: Any
    class_range: tuple[int, int] | None

    def _keep(self, **options: Any) -> None:
        for name, value in options.items():
            # torch.compile would take a NumPy number for an array.
            setattr(self, name, value.item() if isinstance(value, np.generic) else value)
        _backends.check_name(self.backend)
        numbers = {name: getattr(self, name) for name in _checks.OPTION_NAMES}
        if self.ignore_index is None and isinstance(self, LinearRJMLoss):
            numbers["ignore_index"] = -100
        _checks.check_options(**numbers)

    def __deepcopy__(self, memo: dict[int, Any]) -> _LossModule:
        memo[id(self.process_group)] = self.process_group  # a handle, which copies share
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone

    def extra_repr(self) -> str:
        shown = []
        for name, parameter in inspect.signature(type(self).__init__).parameters.items():
            value = self.__dict__.get(name, parameter.default)
            if isinstance(value, Tensor) or value != parameter.default:
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)


class RJMLoss(_LossModule):
    """The Reduced Jeffries-Matusita loss, ``1 - sqrt(p_target)``, for ``nn.CrossEntropyLoss``.

    The arguments are those of :func:`rjm_loss`. Each is an attribute that may be changed between
    calls; ``weight`` is a buffer, and the whole ``state_dict``.

    Shape:
        - Input: ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        - Target: the input's shape without ``C`` for class indices, or with it for probabilities.
        - Output: a scalar, or the input's shape without ``C`` for ``reduction="none"``.

    Example:
        >>> criterion = RJMLoss()
        >>> logits = torch.randn(8, 1000, requires_grad=True)
        >>> criterion(logits, torch.randint(1000, (8,))).backward()
    """

    inplace_backward: bool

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
        process_group: Any = None,
        class_range: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self._keep(
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            q=q,
            ce_weight=ce_weight,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
            normalizer=normalizer,
            return_stats=return_stats,
            inplace_backward=inplace_backward,
            backend=backend,
            process_group=process_group,
            class_range=class_range,
        )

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
            process_group=self.process_group,
            class_range=self.class_range,
        )


class LinearRJMLoss(_LossModule):
    """A linear layer and the RJM loss of its logits, which are never held whole.

    The layer is ``self.linear``, an ``nn.Linear``: call it for logits, or tie its weight. With
    ``process_group``, ``num_classes`` is this rank's share. The other arguments are those of
    :func:`linear_rjm_loss`.

    Shape:
        - Input: ``(..., in_features)``.
        - Target: ``(...)`` for class indices, or ``(..., num_classes)`` for probabilities.
        - Output: a scalar, or ``(...)`` for ``reduction="none"``.

    Example:
        >>> head = LinearRJMLoss(64, 10_000, ce_weight=0.1)
        >>> head(torch.randn(2, 16, 64), torch.randint(10_000, (2, 16))).backward()
        >>> list(head.state_dict())
        ['linear.weight']
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        max_scratch_bytes: int | None = None,
        skip_ignored: bool = False,
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        q: float | Tensor = 0.5,
        ce_weight: float | Tensor = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        normalizer: float | Tensor | None = None,
        return_stats: bool = False,
        backend: str = "auto",
        process_group: Any = None,
        class_range: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(weight, None, None, reduction)
        if weight is not None:
            _checks.check_weight(weight, num_classes, weight)
        self._keep(
            max_scratch_bytes=check_scratch(max_scratch_bytes),
            skip_ignored=skip_ignored,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            q=q,
            ce_weight=ce_weight,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
            normalizer=normalizer,
            return_stats=return_stats,
            backend=backend,
            process_group=process_group,
            class_range=class_range,
        )
        self.in_features, self.num_classes = in_features, num_classes
        self.linear = nn.Linear(in_features, num_classes, bias=bias, device=device, dtype=dtype)

    def forward(
        self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None
    ) -> Any:
        """Return the loss, or ``(loss, stats)``. A ``normalizer`` here overrides the module's."""
        if other := module_access.skipped_work(self.linear):
            raise TypeError(
                f"linear must be a plain nn.Linear, got {other}, whose own work (an adapter's, "
                "say) would be skipped; use rjm_loss on its logits"
            )
        options = {name: getattr(self, name) for name in _LINEAR_OPTIONS}
        if normalizer is not None:
            options["normalizer"] = normalizer

        def compute(hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Any:
            return linear_rjm_loss(hidden, matrix, target, linear_bias=bias, **options)

        return module_access.with_parameters(self.linear, input, compute)


_LINEAR_OPTIONS = tuple(
    name for name in linear_rjm_loss.__kwdefaults__ or () if name != "linear_bias"
)
