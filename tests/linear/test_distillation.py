"""linear_distillation_loss, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from rjm_fast import linear_distillation_loss
from rjm_fast._functional.distillation import distill

from ..losses import reference
from ..losses.conftest import backend  # noqa: F401 (those that have this loss)
from ..reference import assert_close, relative_error

TRAINED = ("input", "linear_weight", "linear_bias")
DIVERGENCES = {
    "forward KL": {},
    "Jeffries-Matusita": {"q": 0.5, "reduction": "none"},
    "reverse KL": {"q": 1.0, "normalizer": 3.0, "logit_scale": 0.7, "teacher_softcap": 2.0},
    "Jensen-Shannon": {"jsd_beta": 0.3, "temperature": 2.0, "reduction": "sum"},
    "everything": {"q": torch.tensor(0.2), "softcap": 3.0, "teacher_logit_scale": 1.5},
}


def make_models(positions=(3, 7), features=8, classes=50, masked=True):
    generator = torch.Generator().manual_seed(2)
    shapes = {
        "input": (*positions, features),
        "linear_weight": (classes, features),
        "linear_bias": (classes,),
        "teacher_input": (*positions, 12),
        "teacher_weight": (classes, 12),
        "teacher_bias": (classes,),
    }
    tensors = {name: torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}
    if masked:
        tensors["mask"] = torch.rand(positions, generator=generator) > 0.3
        tensors["sample_weight"] = torch.randn(positions, generator=generator).relu()
    return {name: x.requires_grad_(x.is_floating_point()) for name, x in tensors.items()}


def logits_of(tensors, dtype=torch.float64):
    values = [x.to(dtype) for x in list(tensors.values())[:6]]
    return F.linear(*values[:3]), F.linear(*values[3:]).detach()


def unfused(tensors, options, dtype=torch.float64):
    by_row = {name: tensors[name] for name in ("mask", "sample_weight") if name in tensors}
    logits = [x.double() for x in logits_of(tensors, dtype)]
    return reference.distillation(*logits, dim=-1, **by_row, **options)


def gradients(loss, tensors):
    scale = torch.linspace(0.3, 2, loss.numel(), device=loss.device).view(loss.shape)
    names = [name for name in (*TRAINED, "sample_weight") if name in tensors]
    return torch.autograd.grad((loss * scale).sum(), [tensors[name] for name in names])


def assert_right(loss, tensors, options):
    exact = unfused(tensors, options)
    assert_close(loss, exact, "loss")
    for pair in zip(gradients(loss, tensors), gradients(exact, tensors), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("options", DIVERGENCES.values(), ids=DIVERGENCES)
@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_values(skips, name, options):
    for features, scratch, masked in ((8, 3000, True), (8, None, False), (32, None, True)):
        tensors = make_models(features=features, masked=masked)
        more = {"max_scratch_bytes": scratch, "backend": name}
        assert_right(linear_distillation_loss(**tensors, **options, **more), tensors, options)


def test_four_products_for_the_rows_that_count_and_no_gradient_for_the_teacher(products):
    tensors = make_models((40,))
    tensors["sample_weight"].requires_grad_(False)
    active = tensors["mask"] & (tensors["sample_weight"] != 0)
    for name in ("input", "teacher_input"):
        tensors[name].detach()[~active] = torch.nan
    linear_distillation_loss(**tensors, max_scratch_bytes=3000).backward()
    assert sum(products) == int(active.sum()) * 50 * (3 * 8 + 12)
    assert all(tensors[name].grad.isfinite().all() for name in TRAINED)
    assert all(x.grad is None for name, x in tensors.items() if name.startswith("teacher"))


@pytest.mark.parametrize("positions", [(), (0,), (5,)], ids=str)
def test_nothing_counted_gives_zero_gradients(skips, positions):
    tensors = make_models(positions)
    tensors["mask"].zero_()
    loss = linear_distillation_loss(**tensors)
    assert loss.isnan() and not any(x.any() for x in gradients(loss * torch.inf, tensors))


def test_the_entropy_for_trainers(skips):
    tensors, options = make_models(), {"temperature": 2.0, "softcap": 3.0}
    log_p = reference.log_probabilities(logits_of(tensors)[0].detach(), -1, 2.0, softcap=3.0)
    exact = -(log_p.exp() * log_p).sum(-1) * tensors["mask"]

    def run(input):
        return distill(
            **tensors | {"input": input}, with_entropy=True, **options, max_scratch_bytes=3000
        )

    loss, entropy = run(tensors["input"])
    assert not entropy.requires_grad
    assert_close(entropy, exact)
    assert_right(loss, tensors, options)
    grad, by_formula = torch.func.grad(run, has_aux=True)(tensors["input"])
    assert_close(by_formula, exact)
    assert_close(grad * 0.3, gradients(unfused(tensors, options), tensors)[0])


@pytest.mark.parametrize("wide", ["student", "teacher"])
@pytest.mark.parametrize("scratch", [None, 3000])
def test_the_models_may_differ_in_dtype(backend, wide, scratch):  # noqa: F811
    tensors = make_models()
    del tensors["sample_weight"]
    tensors["mask"] = torch.ones_like(tensors["mask"])  # so that it is counted, and not skipped
    for name in list(tensors)[3:6] if wide == "teacher" else TRAINED:
        tensors[name] = tensors[name].double()
    tensors = {name: x.to(backend.device) for name, x in tensors.items()}
    loss = linear_distillation_loss(**tensors, max_scratch_bytes=scratch, backend=backend.name)
    exact = unfused(tensors, {})
    assert_close(loss.float(), exact)
    for ours, expected in zip(gradients(loss, tensors), gradients(exact, tensors), strict=True):
        assert_close(ours.float(), expected)


def test_autocast_is_as_good_as_unfused():
    tensors = make_models((64,), 16, 300)
    with torch.autocast("cpu", torch.bfloat16):
        loss = linear_distillation_loss(**tensors, max_scratch_bytes=30_000)
    others = (unfused(tensors, {}, dtype) for dtype in (torch.bfloat16, torch.float64))
    for ours, plain, exact in zip(*(gradients(x, tensors) for x in (loss, *others)), strict=True):
        assert 1e-5 < relative_error(ours, exact) <= 2 * relative_error(plain, exact)


def test_checkpointing_and_a_teacher_in_inference_mode():
    tensors = make_models()
    with torch.inference_mode():
        inferred = {"teacher_input": tensors["teacher_input"] * 1}

    def run(**replaced):
        return checkpoint(
            lambda: linear_distillation_loss(**tensors | replaced), use_reentrant=False
        )

    assert_right(run(**inferred), tensors, {})
    loss = run()
    tensors["teacher_weight"].detach().zero_()
    with pytest.raises(RuntimeError, match="teacher_weight was modified"):
        loss.backward()


@pytest.mark.parametrize("name", ["Jeffries-Matusita", "Jensen-Shannon", "everything"])
def test_compiled(name):
    torch.compiler.reset()
    tensors, options = make_models(), DIVERGENCES[name]
    compiled = torch.compile(linear_distillation_loss, backend="aot_eager", fullgraph=True)
    assert_right(compiled(**tensors, **options), tensors, options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"teacher_weight": torch.ones(49, 12), "teacher_bias": None},
            ValueError,
            "50 classes, got 49",
        ),
        ({"teacher_weight": torch.ones(50, 8)}, ValueError, r"teacher_weight \(C, H\)"),
        ({"teacher_input": torch.ones(21, 12)}, ValueError, "teacher_input must have input's pos"),
        ({"teacher_input": None}, TypeError, "teacher_input must be a tensor"),
        ({"teacher_bias": torch.ones(50).double()}, TypeError, "teacher_bias must have one dtype"),
        ({"mask": torch.ones(3, 7)}, TypeError, "mask must be boolean"),
        ({"q": 0.5, "jsd_beta": 0.5}, ValueError, "q and jsd_beta"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"teacher_softcap": 0}, ValueError, "teacher_softcap must be positive"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        linear_distillation_loss(**make_models() | changes)
