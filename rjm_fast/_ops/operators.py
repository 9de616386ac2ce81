"""A form's two passes as registered operators, which tracers can record.

Eager calls skip these: a Python operator costs more than a small loss does.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import compat, storage
from .._base.checks import Tensors
from .._losses.loss import Extras, Result
from .form import Backward, Call, Form, Gradients, Kept
from .options import TABLE, read_tensors, tensors_among
from .schema import Schema, names_in

_SWITCHED_ON = 0.5  # a valid value for each option that is off by default


class _RoundTheGraph(NamedTuple):
    """What forward has for backward, and a compiled graph cannot carry.

    The compiler would copy a buffer that backward corrects in place. So this is filed under the
    storage of the state, and dies with that. Without it the gradient is the same.
    """

    kept: Kept
    versions: storage.Versions


_filed: weakref.WeakKeyDictionary[torch.UntypedStorage, _RoundTheGraph]
_filed = weakref.WeakKeyDictionary()


class _Operator:
    """One pass, under two names.

    A CUDA graph cannot hold a call that reads a tensor on the host. A tag tells Inductor so, but it
    holds for every call of an operator: hence the second, which such calls take.
    """

    def __init__(
        self, name: str, schema: Schema, real: Callable[..., Any], fake: Callable[..., Any]
    ) -> None:
        self.schema = schema

        def define(name: str, *tags: torch.Tag) -> Any:
            operator = torch.library.custom_op(
                f"rjm_fast::{name}",
                lambda *arguments: real(*schema.parse(arguments)),
                mutates_args=(),
                schema=schema.text,
                tags=tags,
            )
            operator.register_fake(lambda *arguments: fake(*schema.parse(arguments)))
            return operator

        self.plain = define(name)
        self.syncing = define(f"syncing_{name}", torch.Tag.cudagraph_unsafe)

    def __call__(self, form: Form, call: Call, tensors: Tensors, **own: Any) -> Any:
        reads_on_host = form.syncs(call) or bool(_read_on_host(call))
        operator = self.syncing if reads_on_host and not tensors["input"].is_cpu else self.plain
        own["backend"] = call.backend
        return operator(**self.schema.arguments(tensors, call.options, own))


class Operators:
    """Forward returns a `Result` and the kept tensors, and backward the inputs' gradients.

    Whatever is absent is an empty tensor.
    """

    def __init__(self, form: Form) -> None:
        self._form, self._settings, options = form, names_in(form.settings), form.loss.options
        forward_name, backward_name = form.operator_names
        own = f"bool stats, bool entropy, bool row_loss, {form.settings}, str backend"
        results = len(Result._fields) + len(form.kept_tensors)
        schema = Schema(form.tensors, own, options, results)
        self.forward = _Operator(forward_name, schema, self._forward, self._fake_forward)

        own = "Tensor state, Tensor? pivots, Tensor grad_output, str backend"
        if form.loss.entropy_has_gradient:
            own += ", Tensor? entropy_grad_output"
        if form.kept_tensors:
            kept = ", ".join(f"Tensor? kept_{name}" for name in form.kept_tensors)
            own += f", {form.settings}, {kept}, str wanted"
        schema = Schema(form.tensors, own, options, len(form.inputs))
        self.backward = _Operator(backward_name, schema, self._backward, self._fake_backward)

    def call_forward(self, call: Call, tensors: Tensors) -> Result:
        if torch.compiler.is_dynamo_compiling():  # which would wrap the operator's own error
            self._form.problem(call, tensors)
        stats, entropy, row_loss = call.extras
        outputs = self.forward(
            self._form, call, tensors, stats=stats, entropy=entropy, row_loss=row_loss
        )
        return Result(*outputs[: len(Result._fields)])

    def call_backward(self, call: Call, tensors: Tensors, backward: Backward) -> Gradients:
        form, state = self._form, backward.state
        outputs = self.backward(
            form,
            call,
            tensors,
            state=backward.grad_output.new_empty(0) if state is None else state,
            pivots=backward.pivots,
            grad_output=backward.grad_output,
            entropy_grad_output=backward.grad_entropy,
            wanted=" ".join(backward.wanted),
            **{f"kept_{name}": backward.kept.get(name) for name in form.kept_tensors},
        )
        found = dict(zip(form.inputs, outputs if len(form.inputs) > 1 else [outputs], strict=True))
        return {name: found[name] for name in backward.wanted}

    def call_of(self, options: dict[str, Any], own: dict[str, Any]) -> Call:
        """Return the call that an operator's parsed arguments describe."""
        settings = {name: own[name] for name in self._settings if name in own}
        extras = Extras(*(own.get(name, False) for name in Extras._fields))
        return Call(options | settings, own["backend"], extras)

    def _forward(self, tensors: Tensors, options: Any, own: Any) -> tuple[Tensor, ...]:
        form, traced = self._form, self.call_of(options, own)
        storage.require_readable(tensors)
        call = self.call_of(read_tensors(options, tensors["input"].device), own)
        result, kept = form.forward(call, tensors, by_operator=True)
        state = result.state
        assert state is not None
        if _read_on_host(traced):  # the trace has promised a size before it knew those options
            promised = form.fake_forward(_with_stand_ins(traced), tensors)[0].state
            assert promised is not None
            state = state if promised.shape == state.shape else promised.zero_()
        in_graph = [kept.pop(name, None) for name in form.kept_tensors]
        watched = {**tensors, **tensors_among(options)} if compat.has_saved_tensor_hooks() else {}
        _filed[state.untyped_storage()] = _RoundTheGraph(kept, storage.track_versions(watched))
        return _filled((*result._replace(state=state), *in_graph), state)

    def _fake_forward(self, tensors: Tensors, options: Any, own: Any) -> tuple[Tensor, ...]:
        result, kept = self._form.fake_forward(_with_stand_ins(self.call_of(options, own)), tensors)
        assert result.state is not None
        return _filled((*result, *map(kept.get, self._form.kept_tensors)), result.state)

    def _backward(self, tensors: Tensors, options: Any, own: Any) -> Any:
        form, state, grad_output = self._form, own["state"], own["grad_output"]
        storage.require_readable({**tensors, "grad_output": grad_output})
        kept, versions = _filed.get(state.untyped_storage(), _RoundTheGraph({}, {}))
        storage.check_versions(versions)
        given = {name: own[f"kept_{name}"] for name in form.kept_tensors}
        kept = kept | {name: tensor for name, tensor in given.items() if tensor is not None}
        grad_entropy = own.get("entropy_grad_output")
        backward = Backward(
            self._wanted(own), grad_output, grad_entropy, state, own["pivots"], kept
        )
        call = self.call_of(read_tensors(options, tensors["input"].device), own)
        return self._gradients(form.backward(call, tensors, backward, by_operator=True), state)

    def _fake_backward(self, tensors: Tensors, options: Any, own: Any) -> Any:
        call = _with_stand_ins(self.call_of(options, own))
        found = self._form.fake_backward(call, tensors, self._wanted(own))
        return self._gradients(found, own["state"])

    def _wanted(self, own: dict[str, Any]) -> Sequence[str]:
        return own["wanted"].split() if "wanted" in own else self._form.inputs

    def _gradients(self, found: Gradients, like: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = _filled(map(found.get, self._form.inputs), like)
        return outputs if len(outputs) > 1 else outputs[0]


def _read_on_host(call: Call) -> list[str]:
    """Return the options that are tensors, and that kernels take as numbers."""
    return [name for name in tensors_among(call.options) if not TABLE[name].on_device]


def _with_stand_ins(call: Call) -> Call:
    """Replace what a fake call cannot read by numbers that ask for the most memory."""
    stand_ins = {name: TABLE[name].default or _SWITCHED_ON for name in _read_on_host(call)}
    return Call(call.options | stand_ins, call.backend, call.extras)


def _filled(values: Iterable[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if value is None else value for value in values)
