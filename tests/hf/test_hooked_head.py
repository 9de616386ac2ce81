"""A head's hooks and wrappers always run. It stays fused unless they use the logits."""

import contextlib
import copy
import functools
import gc

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from trl.models.activation_offloading import get_act_offloading_ctx_manager

from rjm_fast._base import compat
from rjm_fast.hf import patch, patch_trainer

from ..reference import assert_close
from ..simulated_gpu.tensors import label
from .memory import HEAD_BYTES, step_bytes
from .models import assert_same_training, assert_trains_right, loss_of, make_batch, make_pair
from .test_patch_trainer import watch_head
from .test_peft import lora
from .test_trl_heads import TRAINERS, make, train, train_on_our_head
from .test_trl_heads import assert_same_training as assert_same_step
from .trainers import RATE, WEIGHTED, Reference, make_case, make_sft_trainer, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


class Shifted(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden - hidden.mean())  # which depends on every position


class PassOn(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z.detach())
    backward = staticmethod(lambda ctx, grad: grad)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def after(hook):
    return lambda head: head.register_forward_hook(lambda _, __, z: hook(z))


def fake_quantised(head):
    from torchao.quantization import qat

    head.__class__ = qat.FakeQuantizedLinear
    config = qat.IntxFakeQuantizeConfig(torch.int4, group_size=8)
    head.activation_fake_quantizer = None
    head.weight_fake_quantizer = qat.FakeQuantizerBase.from_config(config)


FUSED = {
    "idle hook": after(lambda z: None),
    "hook that passes them on": after(lambda z: PassOn.apply(z.view_as(z).to(z.device))),
    "pre-hook": lambda head: head.register_forward_pre_hook(lambda _, x: x[0].sin()),
    "subclass": lambda head: setattr(head, "__class__", Shifted),
    "forward": lambda head: setattr(head, "forward", lambda x: F.linear(x.sin(), head.weight)),
    "fake quantisation": fake_quantised,
}
UNFUSED = {
    "changes them": after(lambda z: z.sin()),
    "in place": after(lambda z: z.mul_(2)),
    "in place on a part": after(lambda z: (z[..., 3].mul_(2), None)[1]),
    "narrows them": after(lambda z: z.float().double()),
    "reads them": after(lambda z: (z.max().item(), None)[1]),
    "custom Function": after(Doubled.apply),
    "backward hook": lambda head: head.register_full_backward_hook(lambda _, g, __: (g[0] * 2,)),
    "no F.linear": lambda head: setattr(head, "forward", lambda x: x @ head.weight.T),
}


@pytest.mark.parametrize("name", [*FUSED, *UNFUSED])
def test_a_head_that_is_more_than_a_product(name):
    model, stock = make_pair("phi")
    assert_trains_right(patch(model), stock)
    if name == "fake quantisation":  # which has no float64
        model, stock = model.float(), stock.float()
    for each in (model, stock):
        (FUSED | UNFUSED)[name](each.lm_head)
    if name in FUSED:
        assert_trains_right(model, stock)
    else:
        with pytest.warns(UserWarning, match="builds this model's logits, because .*the head"):
            assert_trains_right(model, stock, fused=False)


def test_a_hook_on_every_module():
    def hook(module, _, output):
        return output.sin() if isinstance(module, nn.Linear) else None

    model, stock = make_pair()
    hooked = nn.modules.module.register_module_forward_hook(hook)
    with hooked, pytest.warns(UserWarning, match="the head does more"):
        assert_trains_right(patch(model), stock, fused=False)


@pytest.mark.parametrize("detached", [False, True])
def test_a_hook_that_keeps_the_logits_gets_them_once_with_their_gradient(detached):
    (model, stock), (tokens, labels), kept = make_pair(), make_batch(), []
    after(lambda z: kept.append(z.detach() if detached else z))(model.lm_head)
    with pytest.warns(UserWarning, match="keeps them"):
        loss = patch(model)(tokens, labels=labels).loss
    (ours,), logits = kept, stock(tokens).logits
    expected = loss_of(logits, labels) + (logits.detach() if detached else logits).square().mean()
    assert_same_training(model, loss + ours.square().mean(), stock, expected)


def test_a_hook_on_the_logits_gradient_raises_and_its_advice_works():
    model, stock = make_pair()
    for each in (model, stock):
        after(lambda z: (z.register_hook(lambda grad: grad * 2), None)[1])(each.lm_head)
    with pytest.raises(RuntimeError, match=r"reads the logits' gradient.*keep_logits=True"):
        assert_trains_right(patch(model), stock)
    assert_trains_right(patch(model, keep_logits=True), stock, fused=False)


def test_logits_that_a_hook_has_read_have_a_second_derivative():
    (model, stock), (tokens, labels), seconds = make_pair("qwen2"), make_batch(), []
    for each in (patch(model), stock):
        each.eval().set_attn_implementation("eager")
        after(torch.sin)(each.lm_head)
        with (
            pytest.warns(UserWarning, match="builds") if each is model else contextlib.nullcontext()
        ):
            output = each(tokens, labels=labels)
        loss = output.loss if each is model else loss_of(output.logits, labels)
        (grad,) = torch.autograd.grad(loss, each.lm_head.weight, create_graph=True)
        seconds += torch.autograd.grad(grad.square().sum(), each.model.norm.weight)
    assert_close(*seconds)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection():
    model, stock = make_pair()
    after(PassOn.apply)(model.lm_head)
    with torch.autograd.detect_anomaly():
        assert_trains_right(patch(model), stock)


@pytest.mark.parametrize("name", ["patch", "DPO"])
def test_a_weight_that_a_hook_releases_is_not_kept_until_backward(name, tmp_path):
    model = patch(make_pair()[0]) if name == "patch" else patch_trainer(make(name, tmp_path)).model
    (tokens, labels), weight = make_batch(), model.lm_head.weight
    memory = StorageWeakRef(weight.untyped_storage())
    after(lambda _: setattr(weight, "data", weight.new_empty(0)))(model.lm_head)  # as ZeRO-3 does
    gc.disable()
    try:
        output = model(tokens, labels=labels, **({"fused_lm_head": True} if name == "DPO" else {}))
        assert output.loss.requires_grad and memory.expired()
    finally:
        gc.enable()


def test_a_retained_graph_gives_the_same_gradient_again():
    (model, _), (tokens, labels) = make_pair(), make_batch()
    after(PassOn.apply)(model.lm_head)
    loss, weight = patch(model)(tokens, labels=labels).loss, model.lm_head.weight
    (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert_close(torch.autograd.grad(3 * loss, weight)[0], 3 * first)


def offloaded(model, folder):
    """Its head is loaded for each call, as with a device_map that has too little room."""
    model.lm_head.requires_grad_(False)
    places = {"model": "cpu", "lm_head": "disk"}
    accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=folder / str(id(model)))
    assert model.lm_head.weight.is_meta
    return model


def dispatched(model):
    """It has the hooks of a device_map, as if its parts were on several devices."""
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert "forward" in vars(model.lm_head)
    return model


def offload_activations(trainer):
    """TRL's option needs a GPU's streams. This is the same call without them."""
    trainer.maybe_activation_offload_context = get_act_offloading_ctx_manager(
        trainer.model, use_pin_memory=False, use_streams=False
    )


@pytest.mark.parametrize("maker", [make_trainer, make_sft_trainer])
@pytest.mark.parametrize("case", ["hooks", "offloaded", "lora"])
def test_a_device_map(case, maker, tmp_path):
    model, reference, batch = make_case("phi")
    if case == "offloaded":
        reference.model.lm_head.requires_grad_(False)
        reference = Reference(reference.model, shifts=True, part="model")
    model = offloaded(model, tmp_path) if case == "offloaded" else dispatched(model)
    if case == "lora":  # TRL refuses an adapter on the head
        head = {"modules_to_save" if maker is make_sft_trainer else "target_modules": ["lm_head"]}
        model, stock = (
            (torch.manual_seed(1), peft.get_peft_model(each, lora(**head)).double())[1]
            for each in (model, reference.model)
        )
        reference = Reference(stock, shifts=True)
    built = watch_head(model)
    reference.assert_step(patch_trainer(maker(model, batch, tmp_path), q=0.3), batch, q=0.3)
    assert not built


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_activation_offloading(saved, tmp_path):
    model, _, batch = make_case()
    model = peft.get_peft_model(model, lora(modules_to_save=saved)).double()
    reference, built = Reference(copy.deepcopy(model), shifts=True), watch_head(model)
    offload_activations(trainer := make_sft_trainer(model, batch, tmp_path))
    reference.assert_step(patch_trainer(trainer, q=0.3), batch, q=0.3)
    assert not built


@pytest.mark.slow
@pytest.mark.parametrize("case", ["device_map", "activation offloading"])
@pytest.mark.parametrize("name", TRAINERS)
def test_trls_other_trainers(name, case, tmp_path):
    expected = train(make(name, tmp_path))
    trainer = make(name, tmp_path, change=dispatched if case == "device_map" else None)
    if case != "device_map":
        offload_activations(trainer)
    assert_same_step(train_on_our_head(trainer), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_steps_memory_is_that_of_the_plain_fused_step(name, tmp_path):
    plain, on_disk = step_bytes(name, tmp_path), functools.partial(offloaded, folder=tmp_path)
    assert step_bytes(name, tmp_path, dispatched) <= 1.2 * plain
    assert step_bytes(name, tmp_path, on_disk) <= 1.2 * plain + HEAD_BYTES
    assert step_bytes(name, tmp_path, prepare=offload_activations) <= 1.2 * plain


def in_int8(head):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(nn.Sequential(head), Int8WeightOnlyConfig())


def in_float8(head):
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    made = Float8Linear.from_float(head, Float8LinearConfig(emulate=True))
    head.__class__, head.__dict__ = Float8Linear, made.__dict__


@pytest.mark.parametrize("alter", [fake_quantised, in_float8, in_int8, UNFUSED["changes them"]])
def test_dpo_honours_what_the_head_computes(alter, tmp_path):
    model, (tokens, labels) = patch_trainer(make("DPO", tmp_path, "phi")).model, make_batch()
    plain = model(tokens, labels=labels, fused_lm_head=True).log_probs
    alter(model.lm_head)
    logits = model(tokens).logits[:, :-1]
    expected = -F.cross_entropy(logits.mT, labels[:, 1:], reduction="none")
    assert (plain - expected).abs().max() > 1e-3
    built = pytest.warns(UserWarning, match="builds this model's logits")
    with contextlib.nullcontext() if alter is fake_quantised else built:
        output = model(tokens, labels=labels, fused_lm_head=True)
    counted = labels[:, 1:] != -100
    assert_close(output.mean_logits, (logits.mean(-1) * counted).double())
    assert torch.equal(output.is_top1, logits.argmax(-1) == labels[:, 1:])
    assert_close(output.log_probs, expected.double())
    trained, factors = model.model.embed_tokens.weight, torch.randn(3, 8)
    ours, theirs = (torch.autograd.grad(x, trained, factors) for x in (output.log_probs, expected))
    assert_close(ours[0], theirs[0].double())


@pytest.mark.parametrize("altered", ["student", "teacher"])
def test_distillation_honours_what_a_head_computes(altered, tmp_path):
    def doubling(part):
        made = make("Distillation", tmp_path, "gemma2")
        model = made.model if altered == "student" else made.teacher_models[None]
        after(lambda x: 2 * x)(model.get_submodule(part))
        return made

    expected, doubled = train(doubling("model.norm")), doubling("lm_head")
    with pytest.warns(UserWarning, match="builds this model's logits"):
        assert_same_step(train(patch_trainer(doubled, max_scratch_bytes=4000)), expected)


def test_trls_rare_outputs_refuse_a_head_that_is_no_product(tmp_path):
    trainer = patch_trainer(make("DPO", tmp_path, use_weighting=True))
    UNFUSED["changes them"](trainer.model.lm_head)
    with pytest.raises(TypeError, match=r"use_weighting.* need a plain head"):
        trainer.train()


@pytest.fixture
def split(second_gpu, monkeypatch):
    """Return a function that puts a model's backbone on one GPU, and its head on another."""
    if torch.ones(1, device="cuda").untyped_storage().device.type == "cpu":
        make = compat.tensor_without_storage  # which the simulation does not see

        def simulated(kind, shape, dtype, device):
            with torch._C.DisableTorchFunction():
                label(result := make(kind, shape, dtype, "cpu"), device)
            return result

        monkeypatch.setattr(compat, "tensor_without_storage", simulated)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "simulated")
        # Torch groups the gradients by device in C++.
        monkeypatch.setattr(accelerate.Accelerator, "clip_grad_norm_", lambda *_: 0.0)
    return lambda model: accelerate.dispatch_model(model, {"model": 0, "lm_head": second_gpu.index})


@pytest.mark.gpu
@pytest.mark.parametrize("maker", [make_trainer, make_sft_trainer])
def test_a_trainer_with_the_head_on_another_gpu(split, maker, tmp_path):
    model, reference, batch = make_case("phi")
    batch["sample_weight"], built = torch.rand(4, 12), watch_head(model)
    settings = {"use_cpu": False, "dataloader_pin_memory": False}
    AcceleratorState._reset_state(True)
    try:
        optimizer = torch.optim.SGD(split(model).parameters(), RATE, foreach=False)
        trainer = maker(model, batch, tmp_path, settings=settings, optimizers=(optimizer, None))
        reference.assert_step(patch_trainer(trainer, **WEIGHTED, q=0.3), batch, q=0.3)
        assert trainer.args.device.type == "cuda" and model.lm_head.weight.device.index == 1
    finally:
        AcceleratorState._reset_state(True)
    assert not built


@pytest.mark.gpu
@pytest.mark.parametrize("count", [None, 20, "tensor"])
@pytest.mark.parametrize("keep", [False, True])
def test_a_head_on_another_gpu(split, keep, count):
    (model, stock), (tokens, labels) = make_pair("phi"), make_batch()
    split(model)
    weight, factors = torch.rand(67, dtype=torch.float64), torch.rand(3, 9, dtype=torch.float64)
    items = torch.tensor(20, device="cuda") if count == "tensor" else count
    options = {} if count else {"weight": weight}
    output = patch(model, keep_logits=keep, **options)(
        tokens.cuda(), labels=labels.cuda(), sample_weight=factors.cuda(), num_items_in_batch=items
    )
    assert output.loss.device.index == 0 and (output.logits is not None) == keep
    options |= {"sample_weight": factors[:, 1:].flatten(), "normalizer": count and 20}
    expected = loss_of(stock(tokens).logits, labels, **options)
    assert_same_training(model, output.loss, stock, expected)
