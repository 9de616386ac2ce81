"""Any loss on hidden states: the head's two passes, as autograd asks for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.interface import Backend
from .._base import compat
from .._base.checks import Tensors
from .._base.layout import in_dtype
from .._losses.loss import Extras, Loss, Result
from .._losses.problem import Problem
from .._ops.form import Backward, Call, Form, Gradients, Kept, reshaped
from .._ops.routes import KERNEL, OPERATOR, Route
from . import chunks, gradients, kept, offsets, sampled
from .head import Chunk, Head
from .layer import STUDENT, Names
from .visit import plan_visit, sampled_chunk_rows


def _declare(names: Names) -> str:
    return "Tensor {}, Tensor {}, Tensor? {}".format(*names)


class OnHiddenStates(Form):
    """Its results are flat until `in_shape`, and its state is the divisor."""

    caller = "head"
    inputs = (*STUDENT, offsets.VALUES)
    settings = (
        "ScalarType? autocast_dtype, int? max_scratch_bytes, bool skip_ignored, "
        "bool predict_ignored, int? grad_samples, str keep"
    )
    kept_tensors = kept.KEPT

    def __init__(self, loss: type[Loss]) -> None:
        super().__init__(loss)
        self.operator_names = f"{loss.name}_head", f"{loss.name}_head_gradient"
        of_offsets = f"Tensor? {offsets.IDS}, Tensor? {offsets.VALUES}"
        self.tensors = ", ".join(
            filter(None, (_declare(STUDENT), of_offsets, loss.tensors, "Tensor? draws"))
        )
        for name, names in loss.other_logits.items():
            self.tensors = self.tensors.replace(f"Tensor {name}", _declare(names))

    def settle(self, call: Call, tensors: dict[str, Tensor], route: Route) -> None:
        options, input = call.options, tensors["input"]
        options["autocast_dtype"] = _autocast_dtype(input)
        options["skip_ignored"] = _may_skip(options["skip_ignored"], input, route)
        options.setdefault("predict_ignored", False)
        if options.setdefault("grad_samples", None) and not compat.is_transformed(tensors.values()):
            tensors["draws"] = sampled.draw(input)
        if route == OPERATOR:  # whose results have their shapes before any row is looked at
            options["keep"] = " ".join(_choose_in_trace(self.head(call, tensors)))

    def syncs(self, call: Call) -> bool:
        return call.options["skip_ignored"]

    def head(self, call: Call, tensors: Tensors) -> Head:
        head = Head.of(self.loss, call, tensors)
        if call.shard is not None:
            layer = head.layer
            named = None if head.offsets is None else head.offsets.slots.ids
            agreed = call.options | {
                "the number of features": layer.weight.shape[1],
                "the dtype of input or linear_weight": (layer.hidden.dtype, layer.weight.dtype),
                "the dtype of target": [values.dtype for values in head.large],
                "the shape of logit_offsets": head.offsets and head.offsets.values.shape,
                "which gradients are needed": call.wanted,
                "checkpointing": compat.has_saved_tensor_hooks(),
            }
            call.shard.join(
                head.problem, self.pick(call, layer.hidden.device), agreed, call.extras, named
            )
        return head

    def problem(self, call: Call, tensors: Tensors) -> Problem:
        return self.head(call, tensors).problem

    def formula(self, call: Call, tensors: Tensors) -> Result:
        head = self.head(call, tensors)
        problem, layer = head.problem, head.layer
        if (silent := problem.silent(problem.active())) is None:
            logits = layer.all_logits()
        else:  # their zero gradient times their NaN would still be NaN in the weight's gradient
            is_broken = (silent & ~layer.hidden.isfinite().all(1)).unsqueeze(1)
            layer = layer._replace(hidden=layer.hidden.masked_fill(is_broken, 0.0))
            logits = layer.all_logits().masked_fill(is_broken, torch.nan)
        if head.offsets is not None:
            head.offsets.check_range(problem.counted())
            logits = head.offsets.add_to(logits, in_place=False)
        others = {name: other.all_logits() for name, other in head.others.items()}
        whole = Chunk(None, head.rows, logits.dtype)
        return head.problem_of(whole, logits, others).evaluate(call.extras)

    def forward(self, call: Call, tensors: Tensors, by_operator: bool) -> tuple[Result, Kept]:
        head, hooked = self.head(call, tensors), compat.has_saved_tensor_hooks()
        if head.offsets is not None:
            head.offsets.check_range(head.problem.counted())
        if not by_operator:
            sampled.drop_unless_faster(head)
        backend, visit = self.pick(call, tensors["input"].device), plan_visit(head)
        if by_operator:
            found = kept.allocate(head, call.options["keep"].split(), head.rows, backend)
        else:  # hooks mean that the user wants forward to keep little
            names = [] if hooked else kept.choose(head, visit.total)
            found = kept.allocate(head, names, visit.total, backend)
            call.options["keep"] = " ".join(names)
        result = chunks.score(_cast(head, backend), backend, visit, found)
        if result.prediction is not None and not call.extras.stats:
            result = result._replace(prediction=None)
        if hooked or by_operator:
            result = result._replace(state=head.problem.divisor_tensor())
        return result, found if by_operator or not found else {**found, "visit": visit}

    def backward(
        self, call: Call, tensors: Tensors, backward: Backward, by_operator: bool
    ) -> Gradients:
        head, backend = self.head(call, tensors), self.pick(call, tensors["input"].device)
        backward.check(head.problem, (head.rows,))
        held = _take(backward)
        # The last backward pass may change what it was handed. An operator owns nothing.
        in_place = not (by_operator or compat.is_graph_retained())
        if in_place:
            backward.kept.clear()
        visit = held.pop("visit", None)
        scale = kept.Scale(head, visit, backward.grad_output, eager=True) if held else None
        found = {}
        if scale is not None:
            own = {name: held[name] for name in backward.wanted if name in held}
            own = own if in_place else {name: x.clone() for name, x in own.items()}
            found = kept.scale_inputs(head, own, scale, in_place=True)

        if rest := [name for name in backward.wanted if name not in found]:
            from_logits, from_samples = "logits" in held, "sample_values" in held
            visit = (
                visit if visit is not None and (from_logits or from_samples) else plan_visit(head)
            )
            if from_samples:
                visit = visit._replace(most=sampled_chunk_rows(head, visit.total))
            is_final = from_logits or visit.total <= visit.most
            into = gradients.new_gradients(head, rest, backend, is_final)
            if scale is not None and from_logits:
                kept.from_logits(head, backend, visit, held["logits"], scale, into, in_place)
            elif scale is not None and from_samples:
                samples = sampled.samples_of(head, held["sample_ids"], held["sample_values"])
                kept.from_samples(head, visit, samples, scale, into, in_place)
            else:
                extras = _with_grad_outputs(head, backward)
                chunks.run_chunks(_cast(head, backend), backend, visit, extras, into)
            found |= into
        return _like_inputs(found, tensors)

    def finish_in_graph(self, call: Call, tensors: Tensors, backward: Backward) -> Gradients:
        held = _take(backward)
        if not (own := {name: held[name] for name in backward.wanted if name in held}):
            return {}
        head = self.head(call, tensors)
        scale = kept.Scale(head, None, backward.grad_output, eager=False)
        return _like_inputs(kept.scale_inputs(head, own, scale, in_place=False), tensors)

    def fake_forward(self, call: Call, tensors: Tensors) -> tuple[Result, Kept]:
        head = self.head(call, tensors)
        result = head.problem.new_result(call.extras, (head.rows,), with_state=False)
        result = result._replace(
            state=head.problem.divisor_tensor(),
            prediction=result.prediction if call.extras.stats else None,
        )
        return result, kept.allocate(head, call.options["keep"].split(), head.rows, None)

    def fake_backward(self, call: Call, tensors: Tensors, wanted: Sequence[str]) -> Gradients:
        return _like_inputs(
            gradients.new_gradients(self.head(call, tensors), wanted, None), tensors
        )

    def in_shape(self, result: Result, call: Call, tensors: Tensors) -> Result:
        input, extras = tensors["input"], call.extras
        if input.dim() == 2:
            return result
        asked = Result(result.loss, entropy=result.entropy if extras.entropy else None)
        if extras.stats:
            asked = asked._replace(nll=result.nll, prediction=result.prediction)
        return reshaped(asked, 1, input.shape[:-1])


def _autocast_dtype(input: Tensor) -> torch.dtype | None:
    device = "cpu" if input.is_cpu else input.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _may_skip(asked: bool | None, input: Tensor, route: Route) -> bool:
    """Whether to look which rows count. Off the CPU that is a sync, which a graph cannot hold."""
    if asked is not None:
        return asked or input.is_cpu
    return input.is_cpu or (route == KERNEL and not compat.is_capturing(input))


def _choose_in_trace(head: Head) -> list[str]:
    from torch.fx.experimental import symbolic_shapes  # slow to import, and tracers have done it

    # The compiler can guard on a size. An exported program must serve all of them.
    exports = compat.is_exporting()
    holds = symbolic_shapes.statically_known_true if exports else symbolic_shapes.guard_or_false
    sampled.drop_unless_faster(head, holds)
    return [] if compat.has_saved_tensor_hooks() else kept.choose(head, head.rows, holds)


def _cast(head: Head, backend: Backend) -> Head:
    if head.call.options["autocast_dtype"] is None:  # nothing else lets a layer's dtypes differ
        return head
    others = {name: other.cast(backend) for name, other in head.others.items()}
    return dataclasses.replace(head, layer=head.layer.cast(backend), others=others)


def _take(backward: Backward) -> Kept:
    """Return what forward kept, unless the entropy has a gradient: it is for the loss alone."""
    return dict(backward.kept) if backward.grad_entropy is None else {}


def _with_grad_outputs(head: Head, backward: Backward) -> Extras:
    """Ready the problem for running the chunks again, and return the extras that this needs."""
    problem = head.problem
    problem.weighting.grad_output = backward.grad_output.contiguous()
    if backward.grad_entropy is None:  # an entropy that went unused costs nothing
        problem.loss = problem.loss.without_entropy_gradient()
    else:
        problem.weighting.grad_entropy = backward.grad_entropy.contiguous()
    return Extras(entropy=backward.grad_entropy is not None)


def _like_inputs(found: Gradients, tensors: Tensors) -> Gradients:
    like = {}
    for name, gradient in found.items():
        gradient, shape = in_dtype(gradient, tensors[name].dtype), tensors[name].shape
        like[name] = gradient if gradient.dim() == len(shape) else gradient.view(shape)
    return like
