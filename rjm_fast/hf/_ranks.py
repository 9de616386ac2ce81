"""How a supervised trainer's ranks share a step, and which arrangements are refused."""

import sys
from typing import Any

from packaging.version import Version
from torch import Tensor, nn

from .._base import compat
from ._loss import IS_RECENT
from ._sample_weight import LENGTHS
from ._targets import IGNORED, masked


def check_parallelism(trainer: Any) -> None:
    parallelism = trainer.accelerator.parallelism_config
    if parallelism is not None and parallelism.cp_enabled:
        raise TypeError(
            "patch_trainer does not support context parallelism. For long sequences, use "
            "DeepSpeed's Ulysses: sp_size with sp_backend='deepspeed'"
        )
    if not IS_RECENT and trainer.get_tp_size() * sequence_ranks(trainer) > 1:
        raise TypeError(
            "patch_trainer needs Transformers 5.19 or later for tensor or sequence parallelism"
        )
    if sequence_ranks(trainer) > 1:
        version = Version(sys.modules["deepspeed"].__version__)
        if trainer.accelerator.deepspeed_plugin.zero_stage == 3 and version < Version("0.20.2"):
            raise TypeError(
                f"DeepSpeed {version} scales ZeRO-3's gradients wrongly under sequence "
                "parallelism; upgrade to 0.20.2"
            )
    if trainer.args.n_gpu > 1:
        raise TypeError(
            "patch_trainer does not support nn.DataParallel, which Trainer uses when one process "
            "sees several GPUs. Launch with torchrun, load the model with device_map='auto', or "
            "set CUDA_VISIBLE_DEVICES"
        )


def sequence_ranks(trainer: Any) -> int:
    """Return among how many ranks DeepSpeed's Ulysses cuts each sequence in training."""
    return trainer.get_sp_size() if trainer.is_deepspeed_enabled else 1


def count_of_rank(trainer: Any, counts: Any) -> Tensor:
    """Return what this rank divides by, given the count of its own targets."""
    accelerator, parts = trainer.accelerator, sequence_ranks(trainer)
    if not trainer.args.average_tokens_across_devices and parts == 1:
        return counts
    # Gradients are added over the ranks that share sequences, and averaged over those groups.
    by_group = accelerator.gather(counts).view(-1, parts, len(counts)).sum(1)
    if trainer.args.average_tokens_across_devices:
        return by_group.mean(0)
    return by_group[accelerator.process_index // parts]


def check_ranks_share_gradients(trainer: Any, model: Any) -> None:
    """Accelerate wraps no model that it has already prepared for an evaluation."""
    accelerator = trainer.accelerator
    if accelerator.num_processes == 1 or not accelerator.distributed_type.name.startswith("MULTI_"):
        return
    wrapped = any(isinstance(x, nn.parallel.DistributedDataParallel) for x in model.modules())
    if not wrapped and not any(compat.is_wrapper(x) for x in model.parameters()):
        raise RuntimeError(
            "the trainer has not wrapped the model in DistributedDataParallel, so each rank would "
            "train its own copy. That happens when evaluate() or predict() is called before "
            "train(); set eval_on_start=True instead"
        )


def without_repeats(trainer: Any, batch: Any) -> Any:
    """Mask the samples that Accelerate repeats to give every rank a whole last batch."""
    accelerator, loader = trainer.accelerator, trainer.accelerator.gradient_state
    lengths, labels = batch.pop(LENGTHS, None), batch.get("labels")
    last = accelerator.num_processes > 1 and loader.end_of_dataloader and loader.remainder > 0
    if not (last and isinstance(labels, Tensor)):
        return batch
    size = len(labels if lengths is None else lengths)
    real = max(loader.remainder - accelerator.process_index // trainer.get_tp_size() * size, 0)
    repeats = slice(real, None) if lengths is None else (0, slice(int(lengths[:real].sum()), None))
    for name in {"labels", "shift_labels"} & batch.keys():
        batch[name] = masked(batch[name], IGNORED)
        batch[name][repeats] = IGNORED
    return batch
