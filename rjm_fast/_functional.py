"""The public functions on logits."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._backends import pick
from ._backends.interface import Backend, Extras, Launch, Options, Outputs, Problem, Stage
from ._core import checks, compat, dispatch, memory, schema
from ._core.autograd import SOFTMAX, Join
from ._core.options import (
    MixtureKeywords,
    SharedKeywords,
    TorchKeywords,
    check_number,
    check_options,
    extras_of,
    flag,
    for_kernels,
    read_if_free,
    read_tensors,
    tensors_among,
    to_real_on_device_of,
)
from ._parallel import sharded
from ._stats import WithFullStats, WithStats, with_stats


class CrossEntropyKeywords(SharedKeywords, total=False):
    inplace_backward: bool


class LossKeywords(CrossEntropyKeywords, MixtureKeywords, total=False):
    pass


class _StepKeywords(SharedKeywords, MixtureKeywords, TorchKeywords, total=False):
    grad_scale: float | Tensor
    out: Tensor | None
    ignore_index: int


# fmt: off
@overload
def rjm_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[False] = ...,
    **options: Unpack[LossKeywords],
) -> Tensor: ...
@overload
def rjm_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[True],
    **options: Unpack[LossKeywords],
) -> WithStats: ...
@overload
def rjm_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal["all"],
    **options: Unpack[LossKeywords],
) -> WithFullStats: ...
@overload
def rjm_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: bool | str,
    **options: Unpack[LossKeywords],
) -> Any: ...
# fmt: on
def rjm_loss(
    input: Tensor,
    target: Tensor,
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
) -> Any:
    """Compute the Reduced Jeffries-Matusita loss: a drop-in for ``F.cross_entropy``.

    With the defaults a row's loss is ``1 - sqrt(softmax(input)[target])``. In general::

        x    = logit_scale * input, then softcap * tanh(x / softcap) if softcap is set
        p    = softmax(x)
        y    = (1 - label_smoothing) * (one-hot or given probabilities) + label_smoothing / C
        h(p) = (1 - p**q) / (2 * q) - ce_weight * log(p)
        loss = sample_weight * (sum(weight * y * h(p)) + z_loss * logsumexp(x)**2)

    Args:
        input: Logits of shape ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``, with any strides.
            ``-inf`` masks a class.
        target: Class indices (int64, int32 or uint8) shaped like ``input`` without ``C``, or
            probabilities shaped like ``input``.
        weight: One weight a class, shape ``(C)``.
        size_average: Deprecated, as in torch; see ``reduction``.
        ignore_index: A target with this value gives no loss and no gradient, and is not counted.
        reduce: Deprecated, as in torch; see ``reduction``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean divides by the sum of the counted
            targets' weights, or by the number of positions for probability targets.
        label_smoothing: In [0, 1].
        q: In [0, 1]; a number or a 0-d tensor. At 0 the loss is half of cross entropy.
        ce_weight: How much cross entropy to add; a number or a 0-d tensor.
        logit_scale: A positive factor on the logits.
        softcap: A positive bound on the scaled logits.
        z_loss: The weight of a penalty on the softmax's normaliser.
        sample_weight: A factor of any sign on each position's loss. It does not change the
            denominator of ``"mean"``. A position of weight 0 gives no loss and no gradient.
        normalizer: Replaces the denominator of ``"mean"``; a number or a tensor on any device.
        return_stats: ``True`` also returns `RJMStats`, and ``"all"`` `RJMFullStats`.
        inplace_backward: Let backward write the gradient over ``input`` where that is safe.
        backend: ``"auto"``, ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"torch"``.
        process_group: The ranks over which the classes are sharded, in rank order. Index
            targets are global; ``weight`` and probabilities are this rank's shards. A
            DTensor ``input`` needs none, and gives a DTensor.
        class_range: ``(start, total)``: this rank's first class, and the number of all classes.
            It saves exchanging the sizes.

    Returns:
        The loss, or ``(loss, stats)``. It is float32, or float64 for float64 logits.

    Raises:
        IndexError: A target on the CPU is out of range. On a GPU its row is NaN instead.

    Example:
        >>> logits = torch.tensor([[0.0, 0.0, 0.0, 0.0]], requires_grad=True)
        >>> round(rjm_loss(logits, torch.tensor([2])).item(), 4)
        0.5
    """
    if size_average is not None or reduce is not None:
        reduction = compat.legacy_reduction(size_average, reduce)
    tensors = checks.name_tensors(input, target, weight, sample_weight)
    options = check_options(
        ignore_index, reduction, label_smoothing, q, ce_weight, logit_scale, softcap, z_loss,
        normalizer,
    )  # fmt: skip
    extras, inplace = extras_of(return_stats), flag("inplace_backward", inplace_backward)
    if process_group is not None or class_range is not None or compat.is_dtensor(input):
        given = options._asdict() | {"reduction": reduction, "normalizer": normalizer}
        given |= {"softcap": softcap, "return_stats": return_stats, "backend": backend}
        given["inplace_backward"] = inplace
        return compat.untraced(_across_ranks, tensors, given, process_group, class_range)
    outputs = SOFTMAX.apply(tensors, options, extras, backend, inplace)
    return (
        with_stats(outputs, extras, target, options.ignore_index, 1) if extras.stats else outputs[0]
    )


def _across_ranks(tensors: dict[str, Any], given: dict[str, Any], group: Any, span: Any) -> Any:
    if compat.is_dtensor(tensors["input"]):
        from ._parallel import dtensor

        checks.check_no_group(group, span)
        return dtensor.loss_of_logits(_local_loss, tensors, given)
    shard = _locate(tensors["input"], group, span)
    return _local_loss(
        tensors | {"input": compat.wait_for_collective(tensors["input"])}, given, shard
    )


def _locate(input: Tensor, group: Any, class_range: Any) -> sharded.Shard:
    checks.check_tensor("input", input)
    classes, _ = checks.check_logits_shape(tuple(input.shape))
    return sharded.locate(group, class_range, classes, input.device)


def _on_shard(
    options: Options, extras: Extras, shard: sharded.Shard | None
) -> tuple[Options, Join | None]:
    if shard is None:
        return options, None

    def join(problem: Problem, local: Backend) -> tuple[Problem, Backend]:
        settings = {"return_stats": "all" if extras.entropy else extras.stats}
        agreed, backend, _ = sharded.join(problem, shard, local, settings)
        return problem._replace(options=agreed), backend

    return options._replace(class_start=shard.start, class_total=shard.total), join


def _local_loss(tensors: dict[str, Any], given: dict[str, Any], shard: sharded.Shard | None) -> Any:
    extras, inplace = extras_of(given["return_stats"]), given.get("inplace_backward", False)
    options, join = _on_shard(for_kernels(given), extras, shard)
    outputs = SOFTMAX.apply(tensors, options, extras, given["backend"], inplace, join)
    return with_stats(outputs, extras, tensors["target"], options.ignore_index, 1, shard)


# fmt: off
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[False] = ...,
    **options: Unpack[CrossEntropyKeywords],
) -> Tensor: ...
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[True],
    **options: Unpack[CrossEntropyKeywords],
) -> WithStats: ...
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal["all"],
    **options: Unpack[CrossEntropyKeywords],
) -> WithFullStats: ...
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: bool | str,
    **options: Unpack[CrossEntropyKeywords],
) -> Any: ...
# fmt: on
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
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
) -> Any:
    """Compute ``F.cross_entropy`` with the fused kernels.

    This is `rjm_loss` at ``q=0, ce_weight=0.5``, where each argument is described in full.

    Args:
        input: Logits of shape ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        target: Class indices or probabilities.
        weight: One weight a class.
        size_average: Deprecated, as in torch.
        ignore_index: A target with this value gives no loss and no gradient, and is not counted.
        reduce: Deprecated, as in torch.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``, which gives each target's ``-log p``.
        label_smoothing: In [0, 1].
        logit_scale: A positive factor on the logits.
        softcap: A positive bound on the scaled logits.
        z_loss: The weight of a penalty on the softmax's normaliser.
        sample_weight: A factor on each position's loss.
        normalizer: Replaces the denominator of ``"mean"``.
        return_stats: ``True`` or ``"all"`` also returns statistics.
        inplace_backward: Let backward write the gradient over ``input`` where that is safe.
        backend: ``"auto"``, ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"torch"``.
        process_group: The ranks over which the classes are sharded.
        class_range: This rank's first class, and the number of all classes.

    Returns:
        The loss, or ``(loss, stats)``. It is float32, or float64 for float64 logits.

    Example:
        >>> cross_entropy(torch.zeros(1, 4), torch.tensor([2]))
        tensor(1.3863)
    """
    return rjm_loss(
        input,
        target,
        weight,
        size_average,
        ignore_index,
        reduce,
        reduction,
        label_smoothing,
        q=0.0,
        ce_weight=0.5,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        sample_weight=sample_weight,
        normalizer=normalizer,
        return_stats=return_stats,
        inplace_backward=inplace_backward,
        backend=backend,
        process_group=process_group,
        class_range=class_range,
    )


# fmt: off
@overload
def rjm_loss_and_grad(
    input: Tensor, target: Tensor, *, return_stats: Literal[False] = ...,
    **options: Unpack[_StepKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def rjm_loss_and_grad(
    input: Tensor, target: Tensor, *, return_stats: Literal[True],
    **options: Unpack[_StepKeywords],
) -> tuple[WithStats, Tensor]: ...
@overload
def rjm_loss_and_grad(
    input: Tensor, target: Tensor, *, return_stats: Literal["all"],
    **options: Unpack[_StepKeywords],
) -> tuple[WithFullStats, Tensor]: ...
@overload
def rjm_loss_and_grad(
    input: Tensor, target: Tensor, *, return_stats: bool | str,
    **options: Unpack[_StepKeywords],
) -> tuple[Any, Tensor]: ...
# fmt: on
def rjm_loss_and_grad(
    input: Tensor,
    target: Tensor,
    *,
    grad_scale: float | Tensor = 1.0,
    out: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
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
) -> tuple[Any, Tensor]:
    """Compute the loss and its gradient in one step, without autograd.

    `rjm_loss` has the formula, and describes its options in full.

    Args:
        input: The logits.
        target: Class indices or probabilities.
        grad_scale: A number or 0-d tensor, applied to the gradient before it is rounded.
        out: Where to write the gradient: ``input`` itself, or a separate tensor like it.
        weight: One weight a class, shape ``(C)``.
        ignore_index: A target with this value gives no loss and no gradient, and is not counted.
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

    Returns:
        ``(loss, grad)``, where ``grad`` is ``grad_scale`` times the gradient of ``loss`` (of its
        sum for ``reduction="none"``) with respect to ``input``. The first item is what
        `rjm_loss` returns, so with ``return_stats`` the result is ``((loss, stats), grad)``.

    Example:
        >>> logits = torch.zeros(1, 4)
        >>> loss, grad = rjm_loss_and_grad(logits, torch.tensor([2]), out=logits)
        >>> grad
        tensor([[ 0.0625,  0.0625, -0.1875,  0.0625]])
    """
    tensors = checks.name_tensors(input, target, weight, sample_weight)
    options = check_options(
        ignore_index, reduction, label_smoothing, q, ce_weight, logit_scale, softcap, z_loss,
        normalizer,
    )  # fmt: skip
    if compat.is_dtensor(input):
        raise TypeError(
            "input must not be a DTensor here: pass input.to_local() with its process_group"
        )
    scale = read_if_free("grad_scale", grad_scale)
    if not isinstance(scale, Tensor):
        scale = check_number("grad_scale", scale)
    arguments = tensors, options, extras_of(return_stats), backend, scale, out
    with torch.no_grad():
        if process_group is None and class_range is None:
            return _step(*arguments, None)
        shard = compat.untraced(_locate, input, process_group, class_range)
        return compat.untraced(_step, *arguments, shard)


def _step(
    tensors: dict[str, Any],
    options: Options,
    extras: Extras,
    backend: str,
    scale: float | Tensor,
    out: Tensor | None,
    shard: sharded.Shard | None,
) -> tuple[Any, Tensor]:
    input, (options, join) = tensors["input"], _on_shard(options, extras, shard)
    touched = tensors | tensors_among(options)
    route = dispatch.forward_route("sharded" if join else "step", touched, backend)
    if out is not None:
        checks.check_out(out, tensors)
    scale = to_real_on_device_of(scale, input)
    if route == dispatch.FORMULA:
        outputs, grad = _step_by_formula(tensors, options, extras, scale)
    elif route == dispatch.OPERATOR:
        result = SOFTMAX.by_operator(tensors, options, extras, backend, may_guess=False)
        outputs, saved = result.outputs(), (result.state, result.prediction)
        grad_output = schema.as_tensor(scale, input)
        grad = SOFTMAX.gradient_by_operator(tensors, options, backend, saved, grad_output)
    else:
        outputs, grad = _step_by_kernel(tensors, options, extras, backend, scale, out, join)
    if out is not None and grad is not out:
        grad = out.copy_(grad)
    return with_stats(outputs, extras, tensors["target"], options.ignore_index, 1, shard), grad


def _step_by_kernel(
    tensors: dict[str, Any],
    options: Options,
    extras: Extras,
    backend_name: str,
    scale: float | Tensor,
    out: Tensor | None,
    join: Join | None,
) -> tuple[Outputs, Tensor]:
    input = tensors["input"]
    problem, positions = checks.check_problem(tensors, read_tensors(options, input))
    backend = pick(backend_name, input.device)
    if join:
        problem, backend = join(problem, backend)
    if out is None or not memory.is_readable("out", out):  # a subclass without memory gets a copy
        grad, out = backend.empty_like(problem.logits), None
    else:
        grad = problem.logits if out is input else checks.as_rows(out)
    result = SOFTMAX.loss.new_result(problem, extras, positions, backend.needs_state)
    backend.run(Launch(Stage.STEP, problem, *result, None, grad, scale))
    if out is None or grad.data_ptr() != out.data_ptr():
        return result.outputs(), grad.reshape(input.shape)
    torch.autograd.graph.increment_version(out)  # a kernel wrote behind autograd's back
    return result.outputs(), out


def _step_by_formula(
    tensors: dict[str, Any], options: Options, extras: Extras, scale: float | Tensor
) -> tuple[Outputs, Tensor]:
    def scaled_loss(input: Tensor) -> tuple[Tensor, list[Tensor]]:
        outputs = SOFTMAX.by_formula(tensors | {"input": input}, options, extras)
        return outputs[0].sum() * scale, [each for each in outputs if each is not None]

    checks.check_float("input", tensors["input"])
    with torch.inference_mode(False):  # in which some versions of torch give zeros
        grad, present = torch.func.grad(scaled_loss, has_aux=True)(tensors["input"])
    loss, nll, prediction, entropy = present + [None] * (4 - len(present))
    return (loss, nll, prediction, entropy), grad
