"""Makes sure that a training step trains on our loss, before any weight changes."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ._attributes import assigned

Base: Any = object  # of the classes that we give a trainer: the real base is chosen for each


def inner_model(trainer: Any, model: Any) -> Any:
    """Return the model without the wrappers of DDP, FSDP, DeepSpeed, torch.compile and PEFT."""
    from transformers.trainer_utils import unwrap_peft_model  # it imports PEFT, which is slow

    return unwrap_peft_model(trainer.accelerator.unwrap_model(model, keep_torch_compile=False))


def own_loss(cause: str) -> TypeError:
    return TypeError(
        f"patch_trainer replaces a plain cross entropy, but {cause}. To keep that loss, leave the "
        "trainer unpatched. There rjm_fast.linear_cross_entropy(..., reduction='none') gives each "
        "token's -log p without building the logits"
    )


def _updates_in_backward(trainer: Any) -> bool:
    optimizer = str(trainer.args.optim).lower()
    return trainer.is_deepspeed_enabled or "lomo" in optimizer or "layerwise" in optimizer


def _depends_on(loss: Tensor, parts: list[Tensor]) -> bool:
    wanted, seen, nodes = {part.grad_fn for part in parts}, set(), deque([loss.grad_fn])
    while nodes:
        node = nodes.popleft()
        if node is not None and node not in seen:
            if node in wanted:
                return True
            seen.add(node)
            nodes.extend(earlier for earlier, _ in node.next_functions)
    return False


class Step:
    """The losses that we have computed in one call of ``training_step``."""

    def __init__(self, refusal: Exception) -> None:
        self.refusal, self.trained = refusal, False
        self.losses: list[Tensor] = []
        self.checks: list[Callable[[], None]] = []  # put off, because they wait for the device

    def add(self, loss: Tensor) -> None:
        if loss.requires_grad:
            self.losses.append(loss)
            loss.register_hook(lambda _: setattr(self, "trained", True))

    def verify(self, trains: bool) -> None:
        while self.checks:
            self.checks.pop()()
        if not trains:
            raise self.refusal

    def backward(self, stock: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.verify(self.trained or _depends_on(loss, self.losses))
        return stock(loss, *args, **kwargs)


@contextlib.contextmanager
def guarded_step(trainer: Any, model: Any, refusal: Exception) -> Iterator[Step]:
    """Raise unless a backward pass within it goes through a loss that was added to the step."""
    step = Step(refusal)
    owners = [trainer.accelerator, model] if _updates_in_backward(trainer) else []
    owners = [owner for owner in owners if hasattr(owner, "backward")]
    try:
        with assigned(
            *((x, {"backward": functools.partial(step.backward, x.backward)}) for x in owners)
        ):
            yield step
        step.verify(step.trained)
    finally:
        step.losses.clear()  # their hooks refer to the step
