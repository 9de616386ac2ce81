import pytest
import torch

from rjm_fast._linear import form, visit


@pytest.fixture
def products(monkeypatch):
    """The multiply-adds of every matrix product, as a list that grows."""
    seen = []

    def count(owner, name, first):
        original = getattr(owner, name)

        def counted(*arguments, **keywords):
            left, right = arguments[first : first + 2]
            seen.append(left.numel() * right.shape[1])
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    count(torch, "mm", 0)
    count(torch, "addmm", 1)
    count(torch.Tensor, "addmm_", 1)
    return seen


@pytest.fixture(params=[True, False], ids=["skipping", "not skipping"])
def skips(request, monkeypatch):
    """Makes a CPU leave out the ignored rows of any head, or of none."""
    monkeypatch.setattr(form, "_may_skip", lambda *_: request.param)
    monkeypatch.setattr(visit, "_NARROW_CLASSES", 0)
    monkeypatch.setattr(visit, "_SMALL_MULTIPLY_ADDS", 0)
    return request.param
