"""What is timed: a job on a shape, with some options, by a list of contenders."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..harness.turns import Schedule

# Jobs.
LOSS, BINARY, HEAD, LOG_PROB = "", "binary loss", "head", "log-probability head"
DISTILLATION, DISTILLATION_HEAD = "distillation", "distillation head"
TOPK, CONTRASTIVE = "linear_topk", "contrastive loss"
SFT, DPO = "SFT step", "DPO step"

# Contenders. In a run, our name is followed by the backend's. After a comma, a contender may have
# an option of its own.
OURS, EAGER, COMPILED, CHUNKED = "rjm_fast", "eager", "compiled", "chunked"
FORMULA, COMPILED_FORMULA = "RJM", "compiled RJM"
TRL, LIGER, QUACK, CUT = "TRL", "Liger", "quack", "Cut Cross Entropy"
TRL_DROPPING, TRAINER = "TRL dropping masked rows", "Trainer"
# No peers, but the work that any loss, any exact head and any head at all must do.
COPY, PRODUCTS, FORWARD_PRODUCTS = FLOORS = "copy", "bare products", "forward products"

# Options.
SMOOTHING, PROBABILITIES, SOFTCAP = "smoothing 0.1", "probability targets", "softcap"
WEIGHT, SAMPLE_WEIGHT, HALF_IGNORED = "weight", "sample_weight", "half ignored"
UNREDUCED, NO_GRAD, QUARTER, AUTOCAST = "unreduced", "no_grad", "loss / 4", "bfloat16 autocast"
NORMALIZER, ROWS = "a changing normalizer", "a changing row count"
EVERY_OTHER, PADDED = "every other class", "padded rows"
TRANSPOSED, CHANNELS_LAST = "transposed", "channels last"
CROSS_ENTROPY, IN_PLACE, STATS, CUSTOM = "cross_entropy", "in place", "statistics", "CustomLoss"
KL, JM, JSD = "KL", "Jeffries-Matusita", "Jensen-Shannon"
BUSY, SUMMED, TRACED = "among other allocations", "the sum of 20, forward", "torch.compile"
MORE_TOKENS, MORE_CLASSES = "10 times the tokens", "10 times the classes"
SAMPLED, PEAKED = "sampled", "peaked rows"
FROZEN, TOKEN_WEIGHTS = "frozen weight", "a weight for each token"
OFFSETS, TOPK_TEACHER, LITTLE_SCRATCH = "64 offsets", "a top-64 teacher", "16 MiB of scratch"

GRAD_SAMPLES = 2048
CLASSES_A_ROW = 64  # of `linear_topk`, the offsets and the teacher


def backend_of(contender: str) -> str:
    return contender.partition(", ")[0].removeprefix(f"{OURS} ")


@dataclass(frozen=True)
class Case:
    job: str
    shape: tuple[int, ...]  # of the logits; a trainer's rows are its batch
    contenders: tuple[str, ...] = (OURS, EAGER)
    options: tuple[str, ...] = ()
    dtype: str = "float32"
    features: tuple[int, ...] = ()  # of a head, and of its teacher
    schedule: Schedule = Schedule()  # noqa: RUF009 (a tuple)
    models: tuple[str, ...] = ()  # real ones, in place of random numbers
    data: Path | None = None  # where their text is

    @property
    def label(self) -> str:
        sizes = [self.shape[0], "+".join(map(str, self.features)), *self.shape[1:]]
        sizes = [f"batch {sizes[0]}"] if self.job in (SFT, DPO) else sizes
        words = [self.job, " x ".join(map(str, filter(None, sizes))), " from ".join(self.models)]
        return ", ".join(filter(None, [*words, self.dtype.replace("float32", ""), *self.options]))

    def seen_by(self, contender: str) -> Case:
        """Return the case with that contender's own option."""
        option, (rows, classes, *plane) = contender.partition(", ")[2], self.shape
        rows *= 10 if option == MORE_TOKENS else 1
        classes *= 10 if option == MORE_CLASSES else 1
        options = (*self.options, option)
        return dataclasses.replace(self, shape=(rows, classes, *plane), options=options)

    def quick(self) -> Case:
        """Return a tiny form, with nothing to compile or to wait for."""
        rounds = self.schedule.rounds  # a case with at most one is there for its memory
        return dataclasses.replace(
            self,
            shape=tuple(math.ceil(size**0.4) + 1 for size in self.shape),
            contenders=tuple(name for name in self.contenders if "compile" not in name),
            features=tuple(size // 32 + 1 for size in self.features),
            schedule=Schedule(min(rounds, 1), span=0, apart=False, weighed=rounds <= 1),
        )


def _each(contenders: tuple[str, ...], *options: str) -> tuple[str, ...]:
    return tuple(f"{name}, {option}" for option in options for name in contenders)


_BF16, _WIDE, _TINY, _FEW_CLASSES = "bfloat16", (1024, 50257), (64, 6), (1048576, 10)
_EAGER = (OURS, COPY, EAGER)
_TORCH = (*_EAGER, COMPILED)
_HEADS = (OURS, PRODUCTS, EAGER)
_BOTH = (OURS, f"{OURS}, {SAMPLED}")
_SMALL = Schedule(rounds=15, span=0.015, apart=False)
_PAGE_FAULTS = Schedule(budget=1.5, warm=False)
_VOCABULARY, _STUDENT, _TEACHER = (1024, 49152), "SmolLM2-135M", "SmolLM2-360M"


def _head(contenders: tuple[str, ...], *options: str, job: str = HEAD) -> Case:
    """At the sizes of SmolLM2-135M. Random numbers give flat rows, as an untrained model has."""
    features = (576, 960) if job == DISTILLATION_HEAD else (576,)
    return Case(job, _VOCABULARY, contenders, options, features=features)


def _real(case: Case, **changes: Any) -> Case:
    models = (_STUDENT, _TEACHER)[: len(case.features)]
    return dataclasses.replace(case, **{"models": models, **changes})


_OPTIONS = _each((OURS,), CROSS_ENTROPY, IN_PLACE, QUARTER, SAMPLE_WEIGHT, STATS, TRACED, CUSTOM)
_SAMPLING = (*_BOTH, FORWARD_PRODUCTS)
_GROWING = (OURS, *_each((OURS,), MORE_TOKENS, MORE_CLASSES))
# The headline's groups come first, so that a run which is cut short has them.
CPU = {
    "warm": [
        Case(LOSS, _WIDE, (*_TORCH, FORMULA, COMPILED_FORMULA, *_OPTIONS)),
        Case(LOSS, _WIDE, _TORCH, dtype=_BF16),
        Case(LOSS, _WIDE, _EAGER, (SMOOTHING,)),
        Case(LOSS, (1024, 21841), _EAGER, (PROBABILITIES,)),
        Case(LOSS, (256, 1000), _EAGER),
        Case(LOSS, (65536, 100), _EAGER),
        Case(LOSS, _FEW_CLASSES, _TORCH),
        Case(LOSS, (16, 21, 256, 256), _EAGER),
    ],
    "small": [
        Case(LOSS, _TINY, schedule=_SMALL),
        *(Case(LOSS, _TINY, options=(x,), schedule=_SMALL) for x in (NORMALIZER, SAMPLE_WEIGHT)),
        Case(LOSS, _TINY, options=(ROWS,), schedule=_SMALL),
        Case(LOSS, (4, 6, 4, 4), schedule=_SMALL),
        Case(HEAD, _TINY, features=(32,), schedule=_SMALL),
    ],
    "head": [_real(_head((*_SAMPLING, PRODUCTS, EAGER, COMPILED, CHUNKED)))],
    "sft": [
        Case(SFT, (4, 49152), (*_BOTH, TRL, TRL_DROPPING, TRAINER), (AUTOCAST,), models=(_STUDENT,))
    ],
    "sampled-head": [
        _real(_head(_SAMPLING, TOKEN_WEIGHTS)),
        _real(_head(_SAMPLING, FROZEN)),
        _real(_head(_SAMPLING), features=(960,), models=(_TEACHER,)),
        _real(_head(_SAMPLING, KL, job=DISTILLATION_HEAD)),
        _head(_SAMPLING),
    ],
    "bfloat16-head": [
        _real(_head((*_SAMPLING, EAGER)), dtype=_BF16),
        _head((OURS, EAGER), AUTOCAST),
    ],
    "several-classes": [
        _head(_each((OURS,), CROSS_ENTROPY, OFFSETS, TOPK_TEACHER)),
        _head((OURS, FORWARD_PRODUCTS, EAGER), job=TOPK),
        Case(TOPK, (1024, 1_000_000), features=(128,)),
        Case(
            CONTRASTIVE, (8192, 8192), (OURS, f"{OURS}, {LITTLE_SCRATCH}", EAGER), features=(512,)
        ),
    ],
    "dpo": [Case(DPO, (2, 49152), (*_BOTH, TRL, TRL_DROPPING), (AUTOCAST,), models=(_STUDENT,))],
    "logits": [
        Case(LOSS, _WIDE, (*_TORCH, f"{OURS}, {BUSY}"), schedule=_PAGE_FAULTS),
        Case(LOSS, _FEW_CLASSES, _TORCH, schedule=_PAGE_FAULTS),
    ],
    "strides": [
        Case(LOSS, (256, 32768), options=(EVERY_OTHER,)),
        Case(LOSS, (4, 2**21), options=(TRANSPOSED,)),
    ],
    "binary": [Case(BINARY, (4096, 10000), _TORCH)],
    "distillation": [Case(DISTILLATION, _VOCABULARY, _TORCH, (KL,))],
    "distillation-head": [
        _head((*_each((OURS,), KL, JM, JSD), f"{EAGER}, {KL}"), job=DISTILLATION_HEAD),
        dataclasses.replace(_head((OURS,), KL, job=DISTILLATION_HEAD), dtype=_BF16),
    ],
    "scaling": [
        Case(HEAD, (512, 49152), _GROWING, options, features=(576,)) for options in ((), (SAMPLED,))
    ],
    "summed": [
        Case(LOSS, (128, 32000), options=(SUMMED,), schedule=Schedule(rounds=1)),
        Case(HEAD, (16, 32000), options=(SUMMED,), features=(512,), schedule=Schedule(rounds=1)),
    ],
}
NEED_BFLOAT16 = ("sft", "dpo", "bfloat16-head")  # emulated, they take many minutes

# The README's rows: a group, the place of a case in it, and our contender's option.
HEADLINE = {
    "Logits, 1024 x 50257": ("warm", 0, ""),
    "The same in bfloat16": ("warm", 1, ""),
    "Exact head, 1024 x 576 x 49152": ("head", 0, ""),
    "The same with a **sampled** gradient": ("head", 0, SAMPLED),
    "A whole fine-tuning step of SmolLM2-135M": ("sft", 0, ""),
    "The same step with a **sampled** gradient": ("sft", 0, SAMPLED),
    "A tiny batch, 64 x 6": ("small", 0, ""),
}

_LLAMA, _FUSED = (4096, 128256), (*_TORCH, LIGER, QUACK)
_FUSED_HEADS = (*_HEADS, COMPILED, TRL, LIGER)
GPU = {
    "logits": [
        Case(LOSS, (8192, 128256), (*_FUSED, *_each((OURS, QUACK), IN_PLACE)), dtype=_BF16),
        Case(LOSS, (16384, 32000), _FUSED, dtype=_BF16),
        Case(LOSS, (8192, 50257), _FUSED),
        Case(LOSS, (256, 32000), _FUSED, dtype=_BF16),
        Case(LOSS, _TINY, _FUSED),
    ],
    "head": [
        Case(HEAD, shape, (*_BOTH, *_FUSED_HEADS[1:], QUACK, CUT), options, _BF16, (features,))
        for shape, features, options in (
            (_LLAMA, 4096, (PEAKED,)),
            ((8192, 50257), 768, (PEAKED,)),  # an odd vocabulary
            (_LLAMA, 4096, ()),
            (_LLAMA, 4096, (PEAKED, HALF_IGNORED)),
            (_LLAMA, 768, (PEAKED,)),
        )
    ],
    "log-probability-head": [Case(LOG_PROB, _LLAMA, _FUSED_HEADS, (), _BF16, (2048,))],
    "distillation-head": [
        Case(
            DISTILLATION_HEAD,
            _LLAMA,
            (PRODUCTS, *_each((OURS, EAGER, TRL, LIGER), KL, JSD), *_each((OURS, EAGER), JM)),
            dtype=_BF16,
            features=(2048, 4096),
        )
    ],
    "shapes": [
        Case(LOSS, _LLAMA, (*_TORCH, LIGER), (SMOOTHING,), _BF16),
        Case(LOSS, _LLAMA, (*_TORCH, LIGER), (SOFTCAP,), _BF16),
        Case(LOSS, (262144, 1000), _FUSED),
        *(Case(LOSS, x, _TORCH) for x in ((8, 4194304), (16777216, 10), (32, 21, 512, 512))),
        Case(BINARY, (16384, 10000), _TORCH),
        *(Case(DISTILLATION, _LLAMA, _TORCH, (x,), _BF16) for x in (KL, JM, JSD)),
    ],
}
SUITES = {"cpu": CPU, "gpu": GPU}
