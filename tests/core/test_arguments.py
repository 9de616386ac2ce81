"""What a call accepts does not depend on the calls before it."""

import itertools

import pytest
import torch

from rjm_fast import linear_rjm_loss, rjm_loss
from rjm_fast._base import storage
from rjm_fast._ops import guess

from ..samples import LAYOUTS, make_case


@pytest.mark.parametrize(
    ("valid", "equal"),
    [({"ignore_index": -100}, -100.0), ({"ignore_index": 1}, True), ({"z_loss": 1}, True)],
    ids=str,
)
def test_a_value_is_refused_even_if_it_equals_a_valid_one(valid, equal):
    logits, target = torch.randn(8, 20), torch.arange(8)
    (name,) = valid
    for function in (rjm_loss, lambda x, t, **given: linear_rjm_loss(x, logits, t, **given)):
        for _ in range(2):
            with pytest.raises(TypeError, match=f"{name} must be"):
                function(logits, target, **{name: equal})
            function(logits, target, **valid)


def test_calls_that_differ_in_one_thing(backend):
    logits, target, _ = make_case((6, 6), device=backend.device)
    variants = [{}, {"q": 0.25}, {"ce_weight": 0.25}, {"reduction": "sum"}, {"normalizer": 3}]
    for _, options, layout in itertools.product(range(2), variants, ("contiguous", "reversed")):
        backend.check(LAYOUTS[layout](logits), target, **options)
    backend.check(logits.double(), target)
    backend.check(logits, target.int())


def test_the_guesses_histories_stay_few():
    for classes in range(2, 400):
        rjm_loss(torch.ones(1, classes, requires_grad=True), torch.tensor([0]))
    assert 0 < len(guess.histories) <= 256


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_which_tensors_a_kernel_can_read():
    shrunk, freed_view = torch.ones(8), torch.ones(4, 4)[1:, ::2]
    shrunk.untyped_storage().resize_(28)
    freed_view.untyped_storage().resize_(56)
    for value in (shrunk, freed_view):
        with pytest.raises(RuntimeError, match="freed or shrunk"):
            storage.is_readable("input", value)
    negated = torch.ones(2, dtype=torch.cfloat).conj().imag
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    for value in (negated, nested, torch.ones(2).to_sparse(), torch.ones(2, device="meta"), [1.0]):
        assert not storage.is_readable("input", value)
    for value in (torch.ones(4, 4)[1:, ::2], torch.ones(0), torch.nn.Parameter(torch.ones(()))):
        assert storage.is_readable("input", value)
