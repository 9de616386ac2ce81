"""Puts our loss into a trainer."""

import inspect
import sys
from typing import Any, TypeVar

from packaging.version import Version
from torch import Tensor

from . import _supervised, _trl_heads
from ._loss import given_options

AnyTrainer = TypeVar("AnyTrainer")

OLDEST = {"transformers": Version("5.6"), "trl": Version("1.20")}


def patch_trainer(
    trainer: AnyTrainer,
    *,
    sample_weight: str | None = None,
    keep_logits: bool = False,
    q: float | Tensor | None = None,
    ce_weight: float | Tensor | None = None,
    label_smoothing: float | None = None,
    z_loss: float | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    logit_scale: float | None = None,
    softcap: float | None = None,
    backend: str | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    grad_samples: int | None = None,
) -> AnyTrainer:
    """Make a trainer train and evaluate with this loss in place of its cross entropy.

    A step's gradient is the mean over all of its targets, over accumulated batches and ranks. A
    language model's head is fused with the loss. Patching again replaces the options.

    The options are those of `linear_rjm_loss`. One that is ``None`` comes from the
    model's own `patch` if it has one, and otherwise has its default. A multi-label
    classifier trains `BinaryRJMLoss`, and takes only ``weight``, ``label_smoothing`` and
    ``backend``.

    TRL's ``DPOTrainer``, ``KTOTrainer``, ``GRPOTrainer``, ``RLOOTrainer`` and
    ``DistillationTrainer`` keep their own loss and logs, and get only the fused head. They take
    ``backend``, ``max_scratch_bytes``, ``skip_ignored`` and ``grad_samples``. For distillation,
    ``q`` selects that of `linear_distillation_loss` in place of the trainer's ``beta``.

    Args:
        trainer: A ``Trainer``, a ``Seq2SeqTrainer``, TRL's ``SFTTrainer``, one of those five, or a
            subclass that keeps or calls their ``compute_loss``. It is changed in place.
        sample_weight: The name of a column that weighs the targets. For each example it holds one
            number, or a list aligned like ``labels``.
        keep_logits: Always build the logits, for a model whose head cannot be fused.
        q: The power of the target's probability. If ``ce_weight`` is not given either, it is 0.1
            for a language model, and 0.5 for a classifier.
        ce_weight: The weight of an added cross entropy.
        label_smoothing: The share of each target that is spread over all classes.
        z_loss: The weight of the squared log-sum-exp.
        weight: A weight for each class.
        ignore_index: A label that is ignored, as -100 always is.
        logit_scale: A factor on the logits, after the model's own scale and softcap.
        softcap: A soft limit on the logits, after ``logit_scale``.
        backend: The kernels to use.
        max_scratch_bytes: The size of a chunk of logits.
        skip_ignored: Whether ignored positions are left out of the head's products.
        grad_samples: Allows a random, unbiased estimate of the gradient; see `linear_rjm_loss`.

    Returns:
        ``trainer``.

    Raises:
        TypeError: The trainer has a loss of its own, its library's version is not supported, or
            the model's loss lacks an option.
        ValueError: An option is out of its range, the weights' column is missing or packing
            removes it, or a ``sample_weight`` column was not named.

    Example:
        >>> import tempfile
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12))
        >>> arguments = TrainingArguments(tempfile.mkdtemp(), use_cpu=True)
        >>> trainer = patch_trainer(Trainer(model, arguments), q=0.1)
    """
    given = given_options(locals())
    if not isinstance(sample_weight, (str, type(None))):
        raise TypeError(f"sample_weight must be a column's name, got a {type(sample_weight)}")
    from transformers import Trainer  # slow to import, and whoever has a trainer has done it

    if not isinstance(trainer, Trainer):
        got = f"the class {trainer.__name__}" if inspect.isclass(trainer) else repr(type(trainer))
        raise TypeError(f"trainer must be a Trainer that has been constructed, got {got}")
    kind = vars(type(trainer)).get("_rjm_fast_unpatched", type(trainer))
    of_trl = [base for base in kind.__mro__ if base.__module__.startswith("trl.")]
    for library in ("transformers", "trl") if of_trl else ("transformers",):
        _check_version(library)
    stock = _stock_class(of_trl) if of_trl else Trainer
    if stock.__name__ in _trl_heads.SERVED:
        given |= {"keep_logits": True} if keep_logits else {}
        given |= {} if sample_weight is None else {"sample_weight": sample_weight}
        classes = _trl_heads.install(trainer, stock, given)
    else:
        classes = _supervised.install(trainer, stock, given, keep_logits, sample_weight)
    if classes is not None:
        # One goes in front, so that no subclass can go round its checks, and one behind the
        # subclasses, so that their super() reaches it. Methods on the instance would make a cycle.
        front, behind = classes
        bases = (
            front,
            *([] if kind is stock else [kind]),
            type(stock.__name__, (behind, stock), {}),
        )
        members = {"__module__": kind.__module__, "_rjm_fast_unpatched": kind}
        trainer.__class__ = type(kind.__name__, bases, members)
    return trainer


def _stock_class(of_trl: list[type]) -> Any:
    """Return the served class among a trainer's bases from TRL, or say why there is none."""
    names = [base.__name__ for base in of_trl]
    served = [base for base in of_trl if base.__name__ in ("SFTTrainer", *_trl_heads.SERVED)]
    if served:
        stock = served[-1]  # an experimental subclass may have its name
        replaced = any("compute_loss" in vars(base) for base in of_trl[: of_trl.index(stock)])
        if not replaced or stock.__name__ not in ("SFTTrainer", "DistillationTrainer"):
            return stock
    if "RewardTrainer" in names:
        raise TypeError(
            "RewardTrainer compares one score for each text, so it has neither a cross entropy nor "
            "a head over the vocabulary. Train it without patch_trainer"
        )
    raise TypeError(
        f"{names[0]} has a loss and a head of its own, which patch_trainer cannot reach. Train it "
        "without patch_trainer, or use one of TRL's DistillationTrainer, SFTTrainer, DPOTrainer, "
        "KTOTrainer, GRPOTrainer and RLOOTrainer"
    )


def _check_version(library: str) -> None:
    text, oldest = sys.modules[library].__version__, OLDEST[library]
    version = Version(Version(text).base_version)
    if version < oldest or version.major != oldest.major:
        raise TypeError(
            f"patch_trainer knows {library} from {oldest} to before {oldest.major + 1}.0, but this "
            f"is version {text}"
        )
