"""Puts our loss into a trainer."""

import inspect
import sys
from typing import Any, TypeVar

from packaging.version import Version
from torch import Tensor

from . import _supervised, _trl_heads
from ._head import head_of
from ._loss import DEFAULTS, given_options, language_model_defaults
from ._patch import patch_of
from ._sample_weight import check_not_packed_away

AnyTrainer = TypeVar("AnyTrainer")

OLDEST = {"transformers": Version("5.19"), "trl": Version("1.20")}


def patch_trainer(
    trainer: AnyTrainer,
    *,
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
) -> AnyTrainer:
    """Make a trainer train and evaluate with this loss in place of its cross entropy.

    A step's gradient is the mean over all of its targets, over accumulated batches and ranks. A
    language model's head is fused with the loss. A ``sample_weight`` column weighs the targets.
    The model is not changed, and patching again replaces the options.

    The options are those of `linear_rjm_loss`. One that is ``None`` comes from the
    model's own `patch` if it has one, and otherwise has its default. A multi-label
    classifier trains `BinaryRJMLoss`, and takes only ``weight`` and ``backend``.

    TRL's ``DPOTrainer``, ``KTOTrainer``, ``GRPOTrainer``, ``RLOOTrainer`` and
    ``DistillationTrainer`` keep their own loss and logs, and get only the fused head. They take
    ``backend``, ``max_scratch_bytes`` and ``skip_ignored``. For distillation, ``q`` selects that of
    `linear_distillation_loss` in place of the trainer's ``beta``.

    Args:
        trainer: A ``Trainer``, a ``Seq2SeqTrainer``, TRL's ``SFTTrainer``, one of those five, or a
            subclass that keeps or calls their ``compute_loss``. It is changed in place.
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

    Returns:
        ``trainer``.

    Raises:
        TypeError: The trainer has a loss of its own, its library's version is not supported, or
            the model's loss lacks an option.
        ValueError: An option is out of its range, or packing has removed a ``sample_weight``.

    Example:
        >>> import tempfile
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12))
        >>> arguments = TrainingArguments(tempfile.mkdtemp(), use_cpu=True)
        >>> trainer = patch_trainer(Trainer(model, arguments), q=0.1)
    """
    given = given_options(locals())
    from transformers import Trainer  # slow to import, and whoever has a trainer has done it

    if not isinstance(trainer, Trainer):
        got = f"the class {trainer.__name__}" if inspect.isclass(trainer) else repr(type(trainer))
        raise TypeError(f"trainer must be a Trainer that has been constructed, got {got}")
    kind = vars(type(trainer)).get("_rjm_fast_unpatched", type(trainer))
    of_trl = any(base.__module__.startswith("trl.") for base in kind.__mro__)
    for library in ("transformers", "trl")[: 1 + of_trl]:
        _check_version(library)
    if stock := _trl_heads.stock_class(trainer):
        given |= {"keep_logits": True} if keep_logits else {}
        if bases := _trl_heads.install(trainer, kind, stock, given):
            change_class(trainer, kind, *bases)
        return trainer
    sft = _supervised.sft_class(trainer)
    if of_trl and not sft:
        raise _supervised.own_loss(f"{kind.__name__} has a loss of its own")
    _patch_supervised(trainer, kind, sft or Trainer, given, keep_logits)
    return trainer


def _check_version(library: str) -> None:
    text, oldest = sys.modules[library].__version__, OLDEST[library]
    version = Version(Version(text).base_version)
    if version < oldest or version.major != oldest.major:
        raise TypeError(
            f"patch_trainer knows {library} from {oldest} to before {oldest.major + 1}.0, but this "
            f"is version {text}"
        )


def change_class(trainer: Any, kind: type, *bases: type) -> None:
    """Give the trainer a subclass of its unpatched class, ``kind``, with these bases.

    Unlike methods that are set on the instance, that makes no reference cycle.
    """
    members = {"__module__": kind.__module__, "_rjm_fast_unpatched": kind}
    trainer.__class__ = type(kind.__name__, bases, members)


def _patch_supervised(trainer: Any, kind: type, stock: Any, given: Any, keep_logits: bool) -> None:
    code = getattr(stock.compute_loss, "__code__", None)
    if code is None or code.co_filename != inspect.getfile(stock):
        raise _supervised.own_loss(f"another library has replaced {stock.__name__}.compute_loss")
    model = _supervised.inner_model(trainer, trainer.model)
    chooses_q = head_of(model) is not None and patch_of(model) is None
    defaults = language_model_defaults(given) if chooses_q else DEFAULTS
    state = _supervised.State(defaults, given, keep_logits)
    state.options(trainer, model)
    if _supervised.sft_class(trainer):
        check_not_packed_away(trainer, kind)

    inner = type(stock.__name__, (_supervised.StockLoss, stock), {})
    own = () if kind is stock else (kind,)
    change_class(trainer, kind, _supervised.PatchedTrainer, *own, inner)
    trainer._rjm_fast, trainer.label_smoother = state, None
    _supervised.adjust_arguments(trainer)
