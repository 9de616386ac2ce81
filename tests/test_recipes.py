"""The code of docs/recipes.md, against the same losses written out in float64."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .pages import examples

ROWS, FEATURES, CLASSES = 24, 16, 300


def recipe(name):
    """Run the page's imports and the block that defines this name, and return what it names."""
    imports, *blocks = examples("docs/recipes.md")
    (block,) = (x for x in blocks if re.search(rf"^(def |class )?{name}\b", x, re.MULTILINE))
    names = {}
    exec(imports + block, names)
    return names[name]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_near(found, expected):
    assert (found.double() - expected).norm() <= 1e-5 * expected.norm()


def assert_same_loss(ours, reference, *inputs):
    narrow = [x.clone().requires_grad_() for x in inputs]
    wide = [x.double().requires_grad_() for x in inputs]
    loss, expected = ours(*narrow), reference(*wide)
    found = (loss, *torch.autograd.grad(loss, narrow))
    for pair in zip(found, (expected, *torch.autograd.grad(expected, wide)), strict=True):
        assert_near(*pair)


def test_a_recommender_trains_and_ranks_without_the_seen_items():
    users, items = torch.randn(ROWS, FEATURES), torch.randn(CLASSES, FEATURES)
    favourites = (users @ items.T).topk(6).indices  # so that hiding them matters
    seen, bought = F.pad(favourites[:, :5], (0, 2), value=-1), favourites[:, 5]

    def scores(users, items):
        return (users @ items.T).scatter(1, favourites[:, :5], -torch.inf)

    assert_same_loss(
        lambda *x: recipe("next_item_loss")(*x, bought, seen),
        lambda *x: F.cross_entropy(scores(*x), bought),
        users,
        items,
    )
    expected = scores(users.double(), items.double()).topk(10).indices
    assert torch.equal(recipe("recommend")(users, items, seen), expected)


def test_contrastive_training_learns_both_sides_and_the_scale():
    def reference(images, texts, log_scale):
        logits = log_scale.exp() * F.cosine_similarity(images[:, None], texts[None], dim=2)
        return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2

    images, texts = torch.randn(2, ROWS, FEATURES)
    assert_same_loss(recipe("clip_loss"), reference, images, texts, torch.tensor(2.5))


def test_arcface_adds_its_margin_to_the_targets_angle():
    identity = torch.randint(CLASSES, (ROWS,))

    def reference(features, centres):
        angles = F.cosine_similarity(features[:, None], centres[None], dim=2).acos()
        return F.cross_entropy(64 * (angles + 0.5 * F.one_hot(identity, CLASSES)).cos(), identity)

    features, centres = torch.randn(ROWS, FEATURES), torch.randn(CLASSES, FEATURES)
    assert_same_loss(lambda *x: recipe("arcface_loss")(*x, identity), reference, features, centres)


def test_mixup_mixes_the_two_labels_losses():
    labels, partner = torch.randint(CLASSES, (ROWS,)), torch.arange(ROWS) - 1

    def ours(images, weight):
        return recipe("mixup_loss")(lambda mixed: mixed @ weight.T, images, labels, 0.7)

    def reference(images, weight):
        logits = (0.7 * images + 0.3 * images[partner]) @ weight.T
        return 0.7 * F.cross_entropy(logits, labels) + 0.3 * F.cross_entropy(
            logits, labels[partner]
        )

    assert_same_loss(ours, reference, torch.randn(ROWS, FEATURES), torch.randn(CLASSES, FEATURES))


def rjm(logits, labels, q):
    return ((1 - (-q * F.cross_entropy(logits, labels, reduction="none")).exp()) / (2 * q)).mean()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_segmentation_ignores_unlabelled_pixels(layout):
    masks = torch.randint(21, (2, 9, 11), dtype=torch.uint8)
    masks[:, :3] = 255
    assert_same_loss(
        lambda logits: recipe("pixel_loss")(logits, masks),
        lambda logits: rjm(logits[:, :, 3:], masks[:, 3:].long(), q=0.2),
        torch.randn(2, 21, 9, 11).contiguous(memory_format=layout),
    )


@pytest.mark.slow  # importing Lightning takes several seconds
@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_trains_logs_and_saves_the_head(tmp_path):
    import lightning

    model = recipe("Classifier")(nn.Linear(8, FEATURES), FEATURES, CLASSES)
    expected = copy.deepcopy(nn.Sequential(model.encoder, model.head.linear)).double()
    inputs, labels = torch.randn(ROWS, 8), torch.randint(CLASSES, (ROWS,))
    logits = expected(inputs.double())
    labels[-3:] = logits[-3:].argmax(1)
    rjm(logits, labels, q=0.1).backward()

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=1,
        accumulate_grad_batches=2,
        default_root_dir=tmp_path,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(list(zip(inputs, labels, strict=True)), 12))

    saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
    for name, layer in ("encoder", expected[0]), ("head.linear", expected[1]):
        assert_near(layer.weight - saved[f"{name}.weight"], 0.5 * layer.weight.grad)
    accuracy = (logits.argmax(1) == labels)[12:].double().mean()
    assert_near(trainer.callback_metrics["accuracy"], accuracy)
