"""A contender's forward and backward pass through autograd, on the data of a case."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import math
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import rjm_fast
from rjm_fast._backends import PREFERRED
from rjm_fast._cli.measurement import Trial, processor
from rjm_fast._linear.products import write_logits

from ..harness import turns
from ..harness.results import Run
from . import cases as c
from . import sampling_error
from .contenders import loss_of, on_logits

# Every process draws the same data. Repeating a long block makes that quick, and a prime length
# keeps the rows different.
_RANDOM_BLOCK = 100_003
_SUMMED_LOSSES = 20
_CHECKED_ROWS = 128  # of a sampled head, in float64


@functools.cache  # for the contenders that share a process
def _normal(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int, scale: float
) -> Tensor:
    size, generator = math.prod(shape), torch.Generator().manual_seed(seed)
    block = scale * torch.randn(min(size, _RANDOM_BLOCK), generator=generator)
    return block.to(device, dtype).repeat(-(-size // len(block))).resize_(shape)


def _peaked(hidden: Tensor, weight: Tensor) -> list[Tensor]:
    """Like a trained model's: a few classes carry a row, and some classes are far more frequent."""
    hidden, weight = 3 * hidden, weight.clone()
    hidden[:, 0], weight[:, 0] = 1, -1.5 * torch.arange(1, len(weight) + 1).log()
    return [hidden, weight]


def draw(case: c.Case, device: torch.device, rows: int) -> tuple[list[Tensor], dict[str, Any]]:
    """Return the loss's tensors, those that get a gradient first, and its keywords."""
    (_, classes, *plane), options, seeds = case.shape, case.options, itertools.count()
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, case.dtype)

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return _normal(shape, dtype, device, next(seeds), scale).detach()

    def logits() -> Tensor:
        if c.EVERY_OTHER in options:
            return normal(rows, 2 * classes, *plane)[:, ::2]
        if c.PADDED in options:
            return normal(rows, classes + 3, *plane)[:, :classes]
        if c.TRANSPOSED in options:
            return normal(classes, rows, *plane).transpose(0, 1)
        if c.CHANNELS_LAST in options:
            return normal(rows, *plane, classes).movedim(-1, 1)
        return normal(rows, classes, *plane)

    def some_classes() -> Tensor:
        """Distinct ones for each row."""
        count = min(c.CLASSES_A_ROW, classes // 2)
        first = torch.randint(classes // count, (rows, 1), generator=generator)
        return (first + torch.arange(count) * (classes // count)).to(device)

    target = torch.randint(classes, (rows, *plane), generator=generator)
    if case.models:
        from . import real  # which needs Transformers

        found = [real.head(model, case.shape[0], case.data) for model in case.models]
        heads = [[x[:rows].to(device, dtype), w.to(device, dtype)] for x, w, _ in found]
        target = found[0][2][:rows]
    else:
        heads = [[normal(n, f, scale=f**-0.25) for n in (rows, classes)] for f in case.features]
        heads = [_peaked(*head) for head in heads] if c.PEAKED in options else heads
    tensors = [each.requires_grad_() for each in (heads[0] if heads else [logits()])]
    if c.FROZEN in options:
        tensors[1].requires_grad_(False)
    if case.job == c.TOPK:
        return tensors, {"k": min(c.CLASSES_A_ROW, classes)}
    if case.job == c.CONTRASTIVE:
        scale = torch.tensor(2.0, device=device, requires_grad=True)
        tensors += [scale, torch.arange(rows, device=device)]
    elif c.TOPK_TEACHER in options:
        ids = some_classes()
        tensors += [normal(rows, ids.shape[1] + 1).log_softmax(1)[:, 1:], ids]
    elif case.job in (c.DISTILLATION, c.DISTILLATION_HEAD):
        tensors += heads[1] if heads else [logits()]
    elif case.job == c.BINARY:
        tensors.append((logits() > 1).to(tensors[0]))
    elif c.PROBABILITIES in options:
        tensors.append(logits().softmax(1))
    else:
        if c.HALF_IGNORED in options:
            target.view(-1)[1::2] = -100
        tensors.append(target.to(device))
    keywords: dict[str, tuple[str, Callable[[], Any]]] = {
        c.SMOOTHING: ("label_smoothing", lambda: 0.1),
        c.SOFTCAP: ("softcap", lambda: 30.0),
        c.UNREDUCED: ("reduction", lambda: "none"),
        c.TOKEN_WEIGHTS: ("reduction", lambda: "none"),
        c.OFFSETS: ("logit_offsets", lambda: (ids := some_classes(), normal(*ids.shape))),
        c.JM: ("q", lambda: 0.5),
        c.JSD: ("jsd_beta", lambda: 0.5),
        c.WEIGHT: ("weight", lambda: normal(classes).exp()),
        c.SAMPLE_WEIGHT: ("sample_weight", lambda: normal(rows, *plane).exp()),
    }
    return tensors, {name: value() for x, (name, value) in keywords.items() if x in options}


def _batches(case: c.Case, device: torch.device) -> Iterator[tuple[list[Tensor], dict[str, Any]]]:
    rows = case.shape[0]
    counts = list(range(1, 2 * rows)) if c.ROWS in case.options else [rows]
    random.Random(0).shuffle(counts)
    batches = itertools.cycle([draw(case, device, count) for count in counts])
    for step, (tensors, keywords) in enumerate(batches):
        if c.NORMALIZER in case.options:
            keywords = keywords | {"normalizer": torch.tensor(rows + step, device=device)}
        if c.BUSY in case.options:  # as a model's activations, which take the pages just freed
            [torch.ones_like(part) for part in tensors[0].chunk(4)]
        yield tensors, keywords


def _least_work(floor: str, case: c.Case, tensors: list[Tensor]) -> Callable[[], object]:
    """A copy of the logits or a head's products, into memory that is already there."""
    tensors = [each.detach() for each in tensors]
    if not case.features:
        return functools.partial(torch.zeros_like(tensors[0]).copy_, tensors[0])
    x, w, *teacher = tensors[: 2 * len(case.features)]
    x, w = (x.bfloat16(), w.bfloat16()) if c.AUTOCAST in case.options else (x, w)
    z = x.new_zeros(len(x), len(w))
    if floor == c.FORWARD_PRODUCTS:
        heads = [[x, w], teacher] if teacher else [[x, w]]
        writes = [functools.partial(write_logits, z, x, w, None) for x, w in heads]
        return lambda: [write() for write in writes]
    products = [(teacher[0], teacher[1].t(), z)] if teacher else []
    products += [(x, w.t(), z), (z, w, torch.zeros_like(x)), (z.t(), x, torch.zeros_like(w))]
    return lambda: [torch.mm(left, right, out=out) for left, right, out in products]


def _scalar(value: Tensor, options: tuple[str, ...]) -> Tensor:
    if c.TOKEN_WEIGHTS in options:
        value = value * torch.linspace(0.5, 1.5, len(value), device=value.device)
    value = value.mean() if value.dim() else value
    return value / 4 if c.QUARTER in options else value


def _step(contender: str, case: c.Case, device: torch.device) -> Callable[..., object]:
    loss, options = loss_of(contender, case), case.options
    if c.AUTOCAST in options:
        loss = torch.autocast(device.type, torch.bfloat16)(loss)
    if c.NO_GRAD in options or case.job == c.TOPK:
        return torch.no_grad()(lambda _, tensors, keywords: loss(*tensors, **keywords))
    if c.SUMMED in options:  # forward alone, so that what stays is what backward would find
        return lambda _, tensors, __: sum(loss(*tensors) for _ in range(_SUMMED_LOSSES))
    return lambda leaves, tensors, keywords: torch.autograd.grad(
        _scalar(loss(*tensors, **keywords), options), leaves
    )


def _check_sampling(step: Callable[..., Any], case: c.Case, device: torch.device) -> None:
    tensors, keywords = draw(case, device, min(case.shape[0], _CHECKED_ROWS))
    grads = step([each for each in tensors if each.requires_grad], tensors, keywords)
    hidden, weight, *rest = tensors
    loss = on_logits(case, rest)
    sampling_error.check(grads, hidden, weight, lambda z: _scalar(loss(z), case.options))


def trial_for(contender: str, case: c.Case, device: torch.device) -> Trial:
    case = case.seen_by(contender)
    if case.job in (c.SFT, c.DPO):
        from . import trainers  # which needs TRL

        return trainers.trial_for(contender, case, device)
    batches = _batches(case, device)
    batches = itertools.chain([next(batches)], batches)  # missing data is reported here
    if contender in c.FLOORS:
        work = _least_work(contender, case, next(batches)[0])
        return lambda: work
    step = _step(contender, case, device)
    if c.SAMPLED in case.options:
        _check_sampling(step, case, device)
    overwrites = c.IN_PLACE in case.options or (contender == c.LIGER and case.job == c.LOSS)

    def prepare() -> Callable[[], object]:
        tensors, keywords = next(batches)
        leaves = [each for each in tensors if each.requires_grad]
        if overwrites:  # the clone stands for a model's output
            tensors = [tensors[0].clone(), *tensors[1:]]
        return functools.partial(step, leaves, tensors, keywords)

    return prepare


def suite_of(options: argparse.Namespace) -> str:
    return options.suite or ("cpu" if options.device.type == "cpu" else "gpu")


def default_groups(options: argparse.Namespace) -> list[str]:
    has_bfloat16 = options.quick or "bf16" in processor("(?:flags|Features)")
    return [x for x in c.SUITES[suite_of(options)] if has_bfloat16 or x not in c.NEED_BFLOAT16]


def cases_of(group: str, options: argparse.Namespace) -> list[c.Case]:
    cases = [dataclasses.replace(x, data=options.data) for x in c.SUITES[suite_of(options)][group]]
    return [case.quick() for case in cases] if options.quick else cases


def contenders_in(case: c.Case, device: torch.device) -> list[str]:
    """Name ours once for each of the device's kernels, or for the fallback if it has none."""
    kernels = [x for x in PREFERRED.get(device.type, ()) if x in rjm_fast.available_backends()]
    if case.job in (c.BINARY, c.DISTILLATION, c.DISTILLATION_HEAD):  # these have no CUDA kernel
        kernels = [name for name in kernels if name != "cuda"]
    ours = [f"{c.OURS} {backend}" for backend in kernels or ["torch"]]
    return list(dict.fromkeys(name.replace(c.OURS, x) for name in case.contenders for x in ours))


def forget() -> None:
    """Drop the data, and the compiled code, of which torch keeps only a few shapes."""
    _normal.cache_clear()
    if "torch._dynamo" in sys.modules:  # importing it takes seconds
        torch.compiler.reset()


def measure(group: str, case: c.Case, device: torch.device, names: list[str]) -> list[Run]:
    makers = {name: functools.partial(trial_for, name, case, device) for name in names}
    found = turns.compare(makers, device, case.schedule)
    forget()
    about = {"group": group, "case": case.label}
    return [
        {**about, "contender": name, "logits": math.prod(case.seen_by(name).shape), **figures}
        for name, figures in found.items()
    ]
