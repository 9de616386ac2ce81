"""The training loop that the papers' experiments share."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn
from tqdm import trange

import rjm_fast
from rjm_fast._cli.measurement import clock

from . import losses, summary

CRITERIA: dict[str, nn.Module] = {"ce": nn.CrossEntropyLoss(), "rjm": rjm_fast.RJMLoss()}
OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}

Scores = dict[str, dict[str, Any]]  # by split, then by measure


class _Scheduled(rjm_fast.RJMLoss):
    """Has the schedule's last power when called, so that all epochs are judged on one scale."""

    def __init__(self, loss: losses.Loss) -> None:
        super().__init__(q=losses.q_at(loss))
        self._schedule = loss

    def during(self, done: float) -> nn.Module:
        return rjm_fast.RJMLoss(q=losses.q_at(self._schedule, done))


def criterion_of(loss: losses.Loss) -> nn.Module:
    if "q_start" in loss:
        return _Scheduled(loss)
    return rjm_fast.RJMLoss(q=loss["q"]) if "q" in loss else CRITERIA[loss["loss"]]


class Split(NamedTuple):
    labels: Tensor  # on the device
    inputs: Callable[[Tensor], Tensor]  # from indices on the CPU to the model's input


class Task(NamedTuple):
    splits: Mapping[str, Split]  # train, validation and test
    # From indices and the epoch, in place of the training split's own inputs.
    augmented: Callable[[Tensor, int], Tensor] | None = None
    scoring_batch: int = 250


class Recipe(NamedTuple):
    rates: Sequence[float]  # one for each epoch
    batch: int
    optimizer: str = "adam"
    weight_decay: float = 0.0
    clip: float | None = None
    penalty: float = 0.0  # on what the last layer of an nn.Sequential takes in
    tracked: Sequence[str] = ("train", "validation")  # the splits that get curves
    track_every: int = 1


def fit(
    model: Any,
    task: Task,
    recipe: Recipe,
    criterion: nn.Module,
    seed: int,
    judge: Callable[[Scores], float] | None = None,
) -> dict[str, Any]:
    """Train, and return the outcome as a result file holds it.

    The model is left with the weights of the last epoch, or of the one to which ``judge`` gives the
    lowest value. It is called after each epoch, with the tracked splits' scores if they were taken.
    """
    device = task.splits["train"].labels.device
    optimizer = OPTIMIZERS[recipe.optimizer](
        model.parameters(), weight_decay=recipe.weight_decay, fused=device.type in ("cpu", "cuda")
    )
    order = torch.Generator().manual_seed(seed)  # apart from dropout's, so that pairs stay paired
    curves: dict[str, Any] = {"epoch": [], **{name: {} for name in recipe.tracked}}
    epochs, seconds = len(recipe.rates), 0.0
    lowest, best_epoch, best_state = math.inf, epochs, None
    for epoch in trange(1, epochs + 1, unit="epoch", leave=False, delay=1, disable=None):
        start = clock(device)
        _train_epoch(model, task, recipe, criterion, optimizer, order, epoch)
        seconds += clock(device) - start

        scores: Scores = {}
        if recipe.tracked and (epoch % recipe.track_every == 0 or epoch in (1, epochs)):
            scores = _score(model, task, recipe.tracked)
            curves["epoch"].append(epoch)
            for name, measures in scores.items():
                for measure, value in measures.items():
                    curves[name].setdefault(measure, []).append(float(f"{value:.4g}"))
        if judge and (verdict := judge(scores)) < lowest:
            lowest, best_epoch, best_state = verdict, epoch, copy.deepcopy(model.state_dict())

    kept = last = _score(model, task, list(task.splits), in_full=True)
    if best_epoch != epochs:
        model.load_state_dict(best_state)
        kept = _score(model, task, list(task.splits), in_full=True)
    return {
        **headline(kept, best_epoch),
        **({"last_scores": last, "verdict": lowest} if judge else {}),
        "seconds": seconds,
        "curves": curves,
    }


def headline(scores: Scores, epoch: int) -> dict[str, Any]:
    return {
        "test_accuracy": scores["test"]["accuracy"],
        "test_macro_f1": scores["test"]["macro_f1"],
        "best_epoch": epoch,
        "scores": scores,
    }


def _train_epoch(
    model: Any,
    task: Task,
    recipe: Recipe,
    criterion: nn.Module,
    optimizer: torch.optim.Optimizer,
    order: torch.Generator,
    epoch: int,
) -> None:
    train = task.splits["train"]
    if isinstance(criterion, _Scheduled):
        criterion = criterion.during((epoch - 1) / max(len(recipe.rates) - 1, 1))
    model.train()
    for group in optimizer.param_groups:
        group["lr"] = recipe.rates[epoch - 1]
    for indices in torch.randperm(len(train.labels), generator=order).split(recipe.batch):
        inputs = task.augmented(indices, epoch) if task.augmented else train.inputs(indices)
        if recipe.penalty:
            features = model[:-1](inputs)
            loss = criterion(model[-1](features), train.labels[indices])
            loss = loss + rjm_fast.coherence_penalty(features, recipe.penalty)
        else:
            loss = criterion(model(inputs), train.labels[indices])
        optimizer.zero_grad()
        loss.backward()
        if recipe.clip:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimizer.step()


@torch.no_grad()
def outputs(model: nn.Module, split: Split, batch: int) -> Tensor:
    model.eval()
    batches = torch.arange(len(split.labels)).split(batch)
    return torch.cat([model(split.inputs(indices)) for indices in batches])


def _score(model: nn.Module, task: Task, names: Sequence[str], in_full: bool = False) -> Scores:
    """Take both losses whichever one trains, so that two models can be set on one scale."""
    scores: Scores = {}
    for name in names:
        logits = outputs(model, task.splits[name], task.scoring_batch)
        labels = task.splits[name].labels
        truth, predicted = labels.cpu(), logits.argmax(1).cpu()
        scores[name] = {loss: float(each(logits, labels)) for loss, each in CRITERIA.items()}
        scores[name]["accuracy"] = 100 * int((predicted == truth).sum()) / len(truth)
        if in_full:  # over the true classes: a model may have more logits than those
            f1 = f1_score(truth, predicted, labels=truth.unique(), average="macro")
            scores[name]["macro_f1"] = 100 * float(f1)
            if name == "test":
                scores[name]["hits"] = summary.pack((predicted == truth).numpy())
    return scores
