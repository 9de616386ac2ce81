"""What is timed: a job on a shape, with some options, by a list of contenders."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from ..harness.turns import Schedule

# Jobs.
LOSS, BINARY, HEAD, LOG_PROB = "", "binary loss", "head", "log-probability head"
DISTILLATION, DISTILLATION_HEAD, DPO = "distillation", "distillation head", "DPO step"

# Contenders. In a run, our name is followed by the backend's. After a comma, a contender may have
# an option of its own.
OURS, EAGER, COMPILED, CHUNKED = "rjm_fast", "eager", "compiled", "chunked"
FORMULA, COMPILED_FORMULA = "RJM", "compiled RJM"
TRL, LIGER, QUACK, CUT = "TRL", "Liger", "quack", "Cut Cross Entropy"
TRL_DROPPING = "TRL dropping masked rows"
COPY, PRODUCTS = "copy", "bare products"  # the work that any loss, or any head, must do

# Options.
SMOOTHING, PROBABILITIES, SOFTCAP = "smoothing 0.1", "probability targets", "softcap"
WEIGHT, SAMPLE_WEIGHT, HALF_IGNORED = "weight", "sample_weight", "half ignored"
UNREDUCED, NO_GRAD, QUARTER, AUTOCAST = "unreduced", "no_grad", "loss / 4", "bfloat16 autocast"
NORMALIZER, ROWS = "a changing normalizer", "a changing row count"
EVERY_OTHER, PADDED = "every other class", "padded rows"
TRANSPOSED, CHANNELS_LAST = "transposed", "channels last"
CROSS_ENTROPY, IN_PLACE, STATS, CUSTOM = "cross_entropy", "in place", "statistics", "CustomLoss"
KL, JM, JSD = "KL", "Jeffries-Matusita", "Jensen-Shannon"
BUSY, IDLE = "among other allocations", "after 4 s idle"
SUMMED, MORE_CLASSES, TRACED = "the sum of 20, forward", "40 times the classes", "torch.compile"


@dataclass(frozen=True)
class Case:
    job: str
    shape: tuple[int, ...]  # of the logits
    contenders: tuple[str, ...] = (OURS, EAGER)
    options: tuple[str, ...] = ()
    dtype: str = "float32"
    features: tuple[int, ...] = ()  # of a head, and of its teacher
    schedule: Schedule = Schedule()  # noqa: RUF009 (a tuple)

    @property
    def label(self) -> str:
        sizes = [self.shape[0], "+".join(map(str, self.features)), *self.shape[1:]]
        words = [self.job, " x ".join(map(str, filter(None, sizes)))]
        return ", ".join(filter(None, [*words, self.dtype.replace("float32", ""), *self.options]))

    def seen_by(self, contender: str) -> Case:
        """Return the case with that contender's own option."""
        option, (rows, classes, *plane) = contender.partition(", ")[2], self.shape
        shape = (rows, classes * (40 if option == MORE_CLASSES else 1), *plane)
        return dataclasses.replace(self, shape=shape, options=(*self.options, option))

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
_WARM, _SMALL = Schedule(warm=True, budget=3), Schedule(rounds=15, span=0.015, apart=False)
_PAGE_FAULTS = Schedule(budget=1.5)  # the peers spend it on three turns


def _warm(shape: tuple[int, ...], contenders: tuple[str, ...], *options: str) -> Case:
    return Case(LOSS, shape, contenders, options, schedule=_WARM)


_VOCABULARY, _MODELS = (1024, 49152), (576, 960)
_OPTIONS = _each((OURS,), CROSS_ENTROPY, IN_PLACE, QUARTER, SAMPLE_WEIGHT, STATS, TRACED, CUSTOM)
CPU = {
    "logits": [
        Case(LOSS, _WIDE, _TORCH, schedule=_PAGE_FAULTS),
        Case(LOSS, _WIDE, _TORCH, dtype=_BF16, schedule=_PAGE_FAULTS),
        Case(LOSS, (512, 128256), _TORCH, schedule=_PAGE_FAULTS),
        Case(LOSS, (65536, 1000), _TORCH, schedule=_PAGE_FAULTS),
        Case(LOSS, _FEW_CLASSES, _TORCH, schedule=_PAGE_FAULTS),
    ],
    "warm": [
        _warm(_WIDE, (*_TORCH, FORMULA, COMPILED_FORMULA, *_OPTIONS)),
        Case(LOSS, _WIDE, _TORCH, dtype=_BF16, schedule=_WARM),
        _warm(_WIDE, _EAGER, SMOOTHING),
        _warm((1024, 21841), _EAGER, PROBABILITIES),
        _warm((256, 1000), _EAGER),
        _warm((256, 1000), _EAGER, PROBABILITIES),
        _warm((65536, 100), _EAGER),
        _warm(_FEW_CLASSES, _TORCH),
        _warm((16, 21, 256, 256), _EAGER),
    ],
    "reuse": [
        Case(LOSS, _WIDE, (OURS, COPY), schedule=Schedule(rounds=9)),
        Case(LOSS, _WIDE, (OURS, COPY), (BUSY,), schedule=Schedule(rounds=9, span=0)),
        Case(LOSS, _WIDE, (OURS, COPY), (IDLE,), schedule=Schedule(rounds=3, span=0, pause=4)),
    ],
    "small": [
        Case(LOSS, _TINY, schedule=_SMALL),
        *(Case(LOSS, _TINY, options=(x,), schedule=_SMALL) for x in (NORMALIZER, SAMPLE_WEIGHT)),
        Case(LOSS, _TINY, options=(ROWS,), schedule=_SMALL),
        Case(LOSS, (4, 6, 4, 4), schedule=_SMALL),
        Case(HEAD, _TINY, features=(32,), schedule=_SMALL),
    ],
    "strides": [
        Case(LOSS, (256, 32768), options=(EVERY_OTHER,)),
        Case(LOSS, (4, 2**21), options=(TRANSPOSED,)),
    ],
    "binary": [Case(BINARY, (4096, 10000), _TORCH, schedule=_PAGE_FAULTS)],
    "head": [Case(HEAD, _VOCABULARY, (*_HEADS, COMPILED, CHUNKED), features=(576,))],
    "bfloat16-head": [
        Case(HEAD, _VOCABULARY, (*_HEADS, CHUNKED), dtype=_BF16, features=(576,)),
        Case(HEAD, _VOCABULARY, (*_HEADS, CHUNKED), (AUTOCAST,), features=(576,)),
    ],
    "classes": [
        Case(HEAD, (256, 50000), (OURS, f"{OURS}, {MORE_CLASSES}", EAGER), features=(128,))
    ],
    "summed": [
        Case(LOSS, (128, 32000), options=(SUMMED,), schedule=Schedule(rounds=1)),
        Case(HEAD, (16, 32000), options=(SUMMED,), features=(512,), schedule=Schedule(rounds=1)),
    ],
    "distillation": [Case(DISTILLATION, _VOCABULARY, _TORCH, (KL,), schedule=Schedule(budget=2))],
    "distillation-head": [
        Case(
            DISTILLATION_HEAD,
            _VOCABULARY,
            (PRODUCTS, *_each((OURS, EAGER), KL, JM, JSD)),
            features=_MODELS,
        ),
        Case(
            DISTILLATION_HEAD,
            (10240, 49152),
            (f"{OURS}, {KL}",),
            features=_MODELS,
            schedule=Schedule(rounds=0),
        ),
    ],
    "dpo-head": [Case(DPO, _VOCABULARY, (OURS, TRL, TRL_DROPPING), features=(576,))],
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
        Case(HEAD, _LLAMA, (*_FUSED_HEADS, QUACK, CUT), options, _BF16, (features,))
        for features, options in ((4096, ()), (4096, (HALF_IGNORED,)), (768, ()))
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
        Case(DISTILLATION, _LLAMA, _TORCH, (KL,), _BF16),
    ],
}
SUITES = {"cpu": CPU, "gpu": GPU}
