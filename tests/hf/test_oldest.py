"""What differs in the oldest Transformers that we allow, with which `make test-oldest` runs."""

import pytest
import torch
import transformers

from rjm_fast.hf import patch, patch_trainer

from .trainers import make_case, make_trainer, weights

pytestmark = pytest.mark.skipif(
    hasattr(transformers.Trainer, "loss_is_scaled_for_ga"), reason="needs `make test-oldest`"
)


def test_a_patched_model_refuses_trainers_count_which_has_the_first_labels(tmp_path):
    model, reference, batch = make_case()
    trainer = make_trainer(patch(model, q=0.3), batch, tmp_path)
    with pytest.raises(RuntimeError, match=r"before Transformers 5\.19.*patch_trainer\(trainer\)"):
        trainer.train()
    assert torch.equal(weights(model), reference.start)
    reference.assert_step(patch_trainer(trainer), batch, q=0.3)


def test_a_subclass_for_later_versions_takes_the_right_step(tmp_path):
    class Unscaled(transformers.Trainer):
        loss_is_scaled_for_ga = False

    model, reference, batch = make_case()
    trainer = patch_trainer(make_trainer(model, batch, tmp_path, Unscaled), q=0.3)
    reference.assert_step(trainer, batch, q=0.3)


def test_tensor_parallelism_is_refused(tmp_path):
    model, _, batch = make_case()
    trainer = make_trainer(model, batch, tmp_path)
    model._tp_size = 2  # as from_pretrained leaves it
    with pytest.raises(TypeError, match=r"5\.19 or later for tensor"):
        patch_trainer(trainer, q=0.3)
