"""The public modules."""

from __future__ import annotations

import copy
import inspect
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, cast, overload

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import TypeVar, Unpack

from ._core import checks, compat
from ._core.options import MixtureKeywords, check_values, defaults
from ._functional import LossKeywords, rjm_loss
from ._linear import module_access
from ._linear.functional import HeadKeywords, linear_rjm_loss
from ._stats import WithFullStats, WithStats

Returned = TypeVar("Returned", default=Tensor)


class _LinearKeywords(HeadKeywords, MixtureKeywords, total=False):
    bias: bool
    device: torch.device | str | None
    dtype: torch.dtype | None


class _LossModule(compat.WeightedLoss, Generic[Returned]):
    """Keeps a loss function's options as attributes."""

    _defaults: ClassVar[dict[str, Any]]
    ignore_index: Any
    label_smoothing: float
    q: float | Tensor
    ce_weight: float | Tensor
    logit_scale: float
    softcap: float | None
    z_loss: float
    sample_weight: Tensor | None
    normalizer: float | Tensor | None
    return_stats: bool | str
    backend: str
    process_group: Any
    class_range: tuple[int, int] | None

    if TYPE_CHECKING:

        def __call__(
            self,
            input: Tensor,
            target: Tensor,
            *,
            normalizer: float | Tensor | None = None,
            sample_weight: Tensor | None = None,
        ) -> Returned: ...

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Keep and check the options among a constructor's arguments."""
        for name in self._defaults:
            if name not in ("weight", "reduction"):  # the base class has kept those
                value = arguments[name]
                # torch.compile would take a NumPy number for an array.
                setattr(self, name, value.item() if isinstance(value, np.generic) else value)
        options = self._options(None, None)
        if options["ignore_index"] is None and isinstance(self, LinearRJMLoss):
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


class RJMLoss(_LossModule[Returned]):
    """The Reduced Jeffries-Matusita loss, ``1 - sqrt(p_target)``, for ``nn.CrossEntropyLoss``.

    `rjm_loss` has the formula. Each argument is an attribute that may be changed between calls;
    ``weight`` is a buffer, and the whole ``state_dict``, as in torch.

    Args:
        weight: One weight a class, shape ``(C)``.
        size_average: Deprecated, as in torch.
        ignore_index: A target with this value gives no loss and no gradient, and is not counted.
        reduce: Deprecated, as in torch.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: In [0, 1].
        q: In [0, 1]; a number or a 0-d tensor. At 0 the loss is half of cross entropy.
        ce_weight: How much cross entropy to add; a number or a 0-d tensor.
        logit_scale: A positive factor on the logits.
        softcap: A positive bound on the scaled logits.
        z_loss: The weight of a penalty on the softmax's normaliser.
        sample_weight: A factor on each position's loss.
        normalizer: Replaces the denominator of ``"mean"``.
        return_stats: ``True`` also returns `RJMStats`, and ``"all"`` `RJMFullStats`.
        inplace_backward: Let backward write the gradient over the input where that is safe.
        backend: ``"auto"``, ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"torch"``.
        process_group: The ranks over which the classes are sharded.
        class_range: This rank's first class, and the number of all classes.

    Shape:
        - Input: ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        - Target: the input's shape without ``C`` for class indices, or with it for probabilities.
        - Output: a scalar, or the input's shape without ``C`` for ``reduction="none"``.

    Example:
        >>> criterion = RJMLoss()
        >>> logits = torch.randn(8, 1000, requires_grad=True)
        >>> criterion(logits, torch.randint(1000, (8,))).backward()
    """

    _defaults = defaults("logits")
    inplace_backward: bool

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
        logit_scale: float = 1.0,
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
        super().__init__(weight, size_average, reduce, reduction)
        self._keep(locals())

    def forward(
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
        return rjm_loss(input, target, **self._options(normalizer, sample_weight))


class LinearRJMLoss(_LossModule[Returned]):
    """A linear layer and the RJM loss of its logits, which are never held whole.

    The layer is ``self.linear``, an ``nn.Linear``: call it for logits, or tie its weight. The
    options are attributes that may be changed between calls, and `linear_rjm_loss` describes them
    in full.

    Args:
        in_features: The width of the hidden states.
        num_classes: The number of classes; with ``process_group``, those of this rank.
        bias: Whether the layer has one.
        device: Where to make the layer.
        dtype: That of the layer.
        max_scratch_bytes: The memory for a chunk of rows.
        skip_ignored: Whether to leave ignored rows out of the products, for a host sync on a GPU.
        weight: One weight a class, shape ``(C)``.
        ignore_index: The target that is ignored and not counted. ``None`` means -100.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: In [0, 1].
        q: In [0, 1]; a number or a 0-d tensor. At 0 the loss is half of cross entropy.
        ce_weight: How much cross entropy to add; a number or a 0-d tensor.
        logit_scale: A positive factor on the logits.
        softcap: A positive bound on the scaled logits.
        z_loss: The weight of a penalty on the softmax's normaliser.
        sample_weight: A factor on each position's loss.
        normalizer: Replaces the denominator of ``"mean"``.
        return_stats: ``True`` also returns `RJMStats`, and ``"all"`` `RJMFullStats`.
        backend: ``"auto"``, ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"torch"``.
        process_group: The ranks over which the classes are sharded.
        class_range: This rank's first class, and the number of all classes.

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

    _defaults = defaults("head")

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
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        q: float | Tensor = 0.5,
        ce_weight: float | Tensor = 0.0,
        logit_scale: float = 1.0,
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
        if weight is not None:
            checks.check_tensor("weight", weight)
            checks.check_weight(weight, num_classes, weight)
        self._keep(locals())
        self.in_features, self.num_classes = in_features, num_classes
        self.linear = nn.Linear(in_features, num_classes, bias=bias, device=device, dtype=dtype)

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        normalizer: float | Tensor | None = None,
        sample_weight: Tensor | None = None,
    ) -> Returned:
        """Return the loss, or ``(loss, stats)``.

        Args:
            input: The hidden states.
            target: Class indices or probabilities.
            normalizer: Replaces the module's for this call.
            sample_weight: Replaces the module's for this call.
        """
        if other := module_access.skipped_work(self.linear):
            raise TypeError(
                f"linear must be a plain nn.Linear, got {other}, whose own work (an adapter's, "
                "say) would be skipped; use rjm_loss on its logits"
            )
        options = self._options(normalizer, sample_weight)

        def compute(hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Any:
            return linear_rjm_loss(hidden, matrix, target, linear_bias=bias, **options)

        return module_access.with_parameters(self.linear, input, compute)
