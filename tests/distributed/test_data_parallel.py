"""The head trains under DDP and FSDP2 as it does in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rjm_fast import LinearRJMLoss, linear_rjm_loss

from ..pages import examples
from ..reference import assert_close, loss_and_nll


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 8)
        self.head = LinearRJMLoss(8, 30, bias=True, ce_weight=0.1, max_scratch_bytes=500)

    def forward(self, features, target):
        hidden = self.body(features).tanh()
        names = {"dist": torch.distributed, "head": self.head, "hidden": hidden, "target": target}
        (recipe,) = examples("docs/distributed.md")
        exec(recipe, names)
        return names["loss"]


def _train(rank, wrapping):
    model = Model().double()
    alone = copy.deepcopy(model)
    if wrapping == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (4,))
        for module in {"root": [], "head": [model.head], "layer": [model.head.linear]}[wrapping]:
            fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)

    optimizers = [torch.optim.SGD(each.parameters(), lr=2.0) for each in (model, alone)]
    for _ in range(3):
        features, target = torch.randn(4, 5, 6).double(), torch.randint(30, (4, 5))
        target[1], target[2, :3] = -100, -100  # one rank has nothing to learn from
        model(features[rank], target[rank]).backward()
        logits = alone.head.linear(alone.body(features).tanh())
        loss_and_nll(logits.flatten(0, 1), target.flatten(), ce_weight=0.1)[0].backward()
        for ours, exact in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(ours.grad if wrapping == "ddp" else ours.grad.full_tensor(), exact.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("wrapping", ["ddp", "root", "head", "layer"])
def test_training(ranks, wrapping):
    ranks.run(_train, wrapping)


def _outside_its_owner(rank):
    layer = fully_shard(nn.Linear(8, 30), mesh=init_device_mesh("cpu", (4,)))
    with pytest.raises(ValueError, match="inside its module's forward"):
        linear_rjm_loss(torch.randn(5, 8), layer.weight, torch.arange(5) + rank)


def test_a_weight_that_fsdp_has_not_gathered_is_refused(ranks):
    ranks.run(_outside_its_owner)
