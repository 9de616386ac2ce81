"""The public modules."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, cast, overload

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import TypeVar, Unpack

from ._base import checks, compat
from ._functional import (
    binary_rjm_loss_with_logits,
    coherence_penalty,
    cross_entropy,
    custom_loss,
    linear_cross_entropy,
    linear_rjm_loss,
    rjm_loss,
)
from ._functional.coherence import check_strength
from ._functional.custom import check_function
from ._functional.docstrings import documented
from ._functional.family import MixtureKeywords
from ._functional.linear import HeadKeywords
from ._functional.rjm import LossKeywords
from ._functional.stats import WithFullStats, WithStats
from ._linear import module_access
from ._ops.options import check_values, defaults

Returned = TypeVar("Returned", default=Tensor)


class _LinearKeywords(HeadKeywords, MixtureKeywords, total=False):
    bias: bool
    device: torch.device | str | None
    dtype: torch.dtype | None


def _plain(value: Any) -> Any:
    """torch.compile would take a NumPy number for an array."""
    return value.item() if isinstance(value, np.generic) else value


class _LossModule(compat.WeightedLoss, Generic[Returned]):
    """Keeps a loss function's options as attributes."""

    _defaults: ClassVar[dict[str, Any]]
    ignore_index: Any
    label_smoothing: float
    logit_scale: float | Tensor
    softcap: float | None
    z_loss: float
    sample_weight: Tensor | None
    normalizer: float | Tensor | None
    return_stats: bool | str
    backend: str
    process_group: Any
    class_range: tuple[int, int] | None

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Keep and check the options among a constructor's arguments."""
        for name in self._defaults:
            if name not in ("weight", "reduction"):  # the base class has kept those
                setattr(self, name, _plain(arguments[name]))
        options = self._options(None, None)
        if options["ignore_index"] is None and isinstance(self, _LinearModule):
            del options["ignore_index"]
        check_values(options)

    def _options(self, normalizer: Any, sample_weight: Any) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._defaults}
        if normalizer is not None:
            options["normalizer"] = normalizer
        if sample_weight is not None:
            options["sample_weight"] = sample_weight
        return options

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, default in self._defaults.items():
            if not hasattr(self, name):  # an option newer than the pickle
                setattr(self, name, default)

    def __deepcopy__(self, memo: dict[int, Any]) -> _LossModule[Returned]:
        memo[id(self.process_group)] = self.process_group  # a handle, which copies share
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(cast(Any, self.__getstate__()), memo))
        return clone

    def extra_repr(self) -> str:
        shown = []
        for name, parameter in inspect.signature(type(self).__init__).parameters.items():
            value = self.__dict__.get(name, parameter.default)
            if isinstance(value, Tensor) or value != parameter.default:
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)


class _LogitsModule(_LossModule[Returned], nn.CrossEntropyLoss):
    """Libraries such as skorch decide by torch's class whether a model's outputs are logits."""

    _function: ClassVar[Any]
    inplace_backward: bool

    if TYPE_CHECKING:

        def __call__(
            self,
            input: Tensor,
            target: Tensor,
            *,
            normalizer: float | Tensor | None = None,
            sample_weight: Tensor | None = None,
        ) -> Returned: ...

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        target: Tensor,
        *,
        normalizer: float | Tensor | None = None,
        sample_weight: Tensor | None = None,
    ) -> Returned:
        """Return the loss, or ``(loss, stats)``.

        Args:
            input: The logits.
            target: Class indices or probabilities.
            normalizer: Replaces the module's for this call.
            sample_weight: Replaces the module's for this call.
        """
        return self._function(input, target, **self._options(normalizer, sample_weight))


class _LinearModule(_LossModule[Returned]):
    _function: ClassVar[Any]

    if TYPE_CHECKING:

        def __call__(
            self,
            input: Tensor,
            target: Tensor,
            *,
            normalizer: float | Tensor | None = None,
            sample_weight: Tensor | None = None,
            logit_offsets: tuple[Tensor, Tensor] | None = None,
        ) -> Returned: ...

    def _build(self, arguments: dict[str, Any]) -> None:
        """Make the layer, and keep the options, from a constructor's arguments."""
        self.in_features, self.num_classes = arguments["in_features"], arguments["num_classes"]
        if (weight := self.weight) is not None:
            checks.check_tensor("weight", weight)
            checks.check_class_weight(weight, self.num_classes, weight.device)
        self._keep(arguments)
        of_layer = {name: arguments[name] for name in ("bias", "device", "dtype")}
        self.linear = nn.Linear(self.in_features, self.num_classes, **of_layer)

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        normalizer: float | Tensor | None = None,
        sample_weight: Tensor | None = None,
        logit_offsets: tuple[Tensor, Tensor] | None = None,
    ) -> Returned:
        """Return the loss, or ``(loss, stats)``.

        Args:
            input: The hidden states.
            target: Class indices or probabilities.
            normalizer: Replaces the module's for this call.
            sample_weight: Replaces the module's for this call.
            logit_offsets: ``(ids, values)`` to add to the logits, as in `linear_rjm_loss`.
        """
        if other := module_access.skipped_work(self.linear):
            raise TypeError(
                f"linear must be a plain nn.Linear, got {other}, whose own work (an adapter's, "
                "say) would be skipped; use rjm_loss on its logits"
            )
        options = self._options(normalizer, sample_weight) | {"logit_offsets": logit_offsets}

        def compute(hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Any:
            return self._function(hidden, matrix, target, linear_bias=bias, **options)

        return module_access.with_parameters(self.linear, input, compute)


def _without_mixture(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in ("q", "ce_weight")}


@documented
class RJMLoss(_LogitsModule[Returned]):
    """The Reduced Jeffries-Matusita loss, ``1 - sqrt(p_target)``, for ``nn.CrossEntropyLoss``.

    `rjm_loss` has the formula. Each argument is an attribute that may be changed between calls;
    ``weight`` is a buffer, and the whole ``state_dict``, as in torch.

    Args:
        weight: One weight a class, shape ``(C)``.

    Shape:
        - Input: ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        - Target: the input's shape without ``C`` for class indices, or with it for probabilities.
        - Output: a scalar, or the input's shape without ``C`` for ``reduction="none"``.

    Example:
        >>> criterion = RJMLoss(q=0.1)
        >>> logits = torch.randn(8, 1000, requires_grad=True)
        >>> criterion(logits, torch.randint(1000, (8,))).backward()
    """

    _function = staticmethod(rjm_loss)
    _defaults = defaults("logits")
    q: float | Tensor
    ce_weight: float | Tensor

    # fmt: off
    @overload
    def __init__(
        self: RJMLoss[Tensor], weight: Tensor | None = ...,
        size_average: bool | None = ..., ignore_index: int = ..., reduce: bool | None = ...,
        reduction: str = ..., label_smoothing: float = ...,
        *, return_stats: Literal[False] = ..., **options: Unpack[LossKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: RJMLoss[WithStats], weight: Tensor | None = ...,
        size_average: bool | None = ..., ignore_index: int = ..., reduce: bool | None = ...,
        reduction: str = ..., label_smoothing: float = ...,
        *, return_stats: Literal[True], **options: Unpack[LossKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: RJMLoss[WithFullStats], weight: Tensor | None = ...,
        size_average: bool | None = ..., ignore_index: int = ..., reduce: bool | None = ...,
        reduction: str = ..., label_smoothing: float = ...,
        *, return_stats: Literal["all"], **options: Unpack[LossKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: RJMLoss[Any], weight: Tensor | None = ...,
        size_average: bool | None = ..., ignore_index: int = ..., reduce: bool | None = ...,
        reduction: str = ..., label_smoothing: float = ...,
        *, return_stats: bool | str, **options: Unpack[LossKeywords],
    ) -> None: ...
    # fmt: on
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
        logit_scale: float | Tensor = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
        return_stats: bool | str = False,
        inplace_backward: bool = False,
        backend: str = "auto",
        process_group: Any = None,
        class_range: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce=reduce, reduction=reduction)
        self._keep(locals())


@documented
class CrossEntropyLoss(_LogitsModule[Returned]):
    """``nn.CrossEntropyLoss`` on the fused kernels: the module of `cross_entropy`.

    Each argument is an attribute that may be changed between calls.

    Args:
        weight: One weight a class, shape ``(C)``. It is a buffer, as in torch.

    Example:
        >>> CrossEntropyLoss()(torch.zeros(1, 4), torch.tensor([2]))
        tensor(1.3863)
    """

    _function = staticmethod(cross_entropy)
    _defaults = _without_mixture(defaults("logits"))

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        logit_scale: float | Tensor = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
        return_stats: bool | str = False,
        inplace_backward: bool = False,
        backend: str = "auto",
        process_group: Any = None,
        class_range: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce=reduce, reduction=reduction)
        self._keep(locals())


@documented
class LinearRJMLoss(_LinearModule[Returned]):
    """A linear layer and the RJM loss of its logits, which are never held whole.

    The layer is ``self.linear``, an ``nn.Linear``: call it for logits, or tie its weight. The
    options are attributes that may be changed between calls. `linear_rjm_loss` has the details.

    Args:
        ignore_index: The target that is ignored and not counted. ``None`` means -100.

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

    _function = staticmethod(linear_rjm_loss)
    _defaults = defaults("head")
    q: float | Tensor
    ce_weight: float | Tensor

    # fmt: off
    @overload
    def __init__(
        self: LinearRJMLoss[Tensor], in_features: int, num_classes: int,
        *, return_stats: Literal[False] = ..., **options: Unpack[_LinearKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: LinearRJMLoss[WithStats], in_features: int, num_classes: int,
        *, return_stats: Literal[True], **options: Unpack[_LinearKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: LinearRJMLoss[WithFullStats], in_features: int, num_classes: int,
        *, return_stats: Literal["all"], **options: Unpack[_LinearKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: LinearRJMLoss[Any], in_features: int, num_classes: int,
        *, return_stats: bool | str, **options: Unpack[_LinearKeywords],
    ) -> None: ...
    # fmt: on
    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        max_scratch_bytes: int | None = None,
        skip_ignored: bool | None = None,
        grad_samples: int | None = None,
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        q: float | Tensor = 0.5,
        ce_weight: float | Tensor = 0.0,
        logit_scale: float | Tensor = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
        return_stats: bool | str = False,
        backend: str = "auto",
        process_group: Any = None,
        class_range: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(weight, None, None, reduction)
        self._build(locals())


@documented
class LinearCrossEntropyLoss(_LinearModule[Returned]):
    """A linear layer and the cross entropy of its logits: the module of `linear_cross_entropy`.

    As in `LinearRJMLoss`, the layer is ``self.linear``, and the options are attributes.

    Args:
        ignore_index: The target that is ignored and not counted. ``None`` means -100.

    Example:
        >>> head = LinearCrossEntropyLoss(64, 10_000)
        >>> head(torch.randn(2, 16, 64), torch.randint(10_000, (2, 16))).backward()
    """

    _function = staticmethod(linear_cross_entropy)
    _defaults = _without_mixture(defaults("head"))

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        max_scratch_bytes: int | None = None,
        skip_ignored: bool | None = None,
        grad_samples: int | None = None,
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float | Tensor = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
        return_stats: bool | str = False,
        backend: str = "auto",
        process_group: Any = None,
        class_range: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(weight, None, None, reduction)
        self._build(locals())


@documented
class BinaryRJMLoss(nn.BCEWithLogitsLoss):
    """The multi-label Reduced Jeffries-Matusita loss, for ``nn.BCEWithLogitsLoss``.

    It calls `binary_rjm_loss_with_logits`, which has the formula. ``weight`` and
    ``pos_weight`` are buffers, and the whole ``state_dict``.

    Args:
        weight: A factor on each loss. It broadcasts to the shape of the input.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        pos_weight: A factor on the positive term. It broadcasts to the shape of the input.
        backend: ``"auto"``, ``"cpu"``, ``"triton"`` or ``"torch"``.

    Raises:
        ValueError: ``reduction`` or ``backend`` is none of these.

    Shape:
        - Input: any shape.
        - Target: the input's shape.
        - Output: a scalar, or the input's shape for ``reduction="none"``.

    Example:
        >>> criterion = BinaryRJMLoss(pos_weight=torch.full((20,), 3.0))
        >>> logits = torch.randn(8, 20, requires_grad=True)
        >>> criterion(logits, torch.randint(2, (8, 20)).float()).backward()
    """

    backend: str = "auto"  # for modules that were pickled without one

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, pos_weight)
        check_values({"reduction": self.reduction, "backend": backend})
        self.backend = backend

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the logits ``input`` for the probabilities ``target``."""
        return binary_rjm_loss_with_logits(
            input,
            target,
            self.weight,
            reduction=self.reduction,
            pos_weight=self.pos_weight,
            backend=self.backend,
        )


@documented
class CustomLoss(compat.WeightedLoss):
    """The loss ``sum(weight * y * h(p))`` for your own ``h``, on logits.

    `custom_loss` has the details. Each argument is an attribute that may be changed between calls.
    ``weight`` is a buffer, and an ``h`` that is a module brings its parameters along.

    Args:
        h: A function or module of differentiable torch operations, which acts on each probability.
        log_space: Give ``h`` the log-probabilities, which keep their digits at both ends.

    Shape:
        - Input: ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        - Target: the input's shape without ``C`` for class indices, or with it for probabilities.
        - Output: a scalar, or the input's shape without ``C`` for ``reduction="none"``.

    Example:
        >>> focal = CustomLoss(lambda log_p: -log_p.expm1().square() * log_p, log_space=True)
        >>> focal(torch.zeros(1, 2), torch.tensor([0]))
        tensor(0.1733)
    """

    def __init__(
        self,
        h: Callable[[Tensor], Tensor],
        *,
        log_space: bool = False,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, None, None, reduction)
        check_function(h, log_space)
        own = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        check_values({"reduction": reduction, **own})
        self.h, self.log_space = h, log_space
        self.ignore_index, self.label_smoothing = _plain(ignore_index), _plain(label_smoothing)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss."""
        return custom_loss(
            input,
            target,
            self.h,
            log_space=self.log_space,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class CoherencePenalty(nn.Module):
    """The penalty ``strength * sum(f_i . f_j for i != j)`` on a batch of features.

    `coherence_penalty` has the details. Each argument is an attribute that may be changed between
    calls.

    Args:
        strength: At least 0; a number, or a 0-d tensor without gradient.
        reduction: ``"sum"``, or ``"mean"`` over the ``N * (N - 1)`` ordered pairs.

    Shape:
        - Input: ``(N, ...)``.
        - Output: a scalar.

    Example:
        >>> CoherencePenalty(0.5, reduction="mean")(torch.ones(8, 3))
        tensor(1.5000)
    """

    def __init__(self, strength: float | Tensor, *, reduction: str = "sum") -> None:
        super().__init__()
        number = check_strength(strength, reduction)
        # A tensor is kept as it came, so that it can be scheduled in place.
        self.strength = strength if isinstance(strength, Tensor) else number
        self.reduction = reduction

    def forward(self, features: Tensor) -> Tensor:
        """Return the penalty."""
        return coherence_penalty(features, self.strength, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"strength={self.strength!r}, reduction={self.reduction!r}"
