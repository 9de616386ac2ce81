"""Without a private API of torch, the package takes the safe route."""

import importlib.util
import operator
import re
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu

import rjm_fast
from rjm_fast._base import compat

from ..reference import assert_close, expect
from ..samples import make_case
from ..subjects.subject import assert_same


def test_this_torch_has_them():
    missing = {path for path, present in compat.PRESENT.items() if not present}
    since = {"cpu.get_capabilities": "2.11"}
    too_new = {path for path, version in since.items() if torch.__version__ < version}
    assert {path for path in missing if not re.search("cuda|mkldnn", path)} <= too_new


@pytest.fixture(params=[*compat.PRESENT, "all"])
def missing(request, monkeypatch):
    """Gives the package the module as it would be without one API, or without any."""
    find = operator.attrgetter
    spec = importlib.util.find_spec(compat.__name__)
    module = importlib.util.module_from_spec(spec)

    def hide(path):
        return find("no_such_name" if request.param in (path, "all") else path)

    with mock.patch.object(operator, "attrgetter", hide):
        spec.loader.exec_module(module)
    assert not all(module.PRESENT.values())
    for name, value in vars(module).items():
        if not name.startswith("_"):
            monkeypatch.setattr(compat, name, value)


@pytest.mark.usefixtures("missing")
def test_a_missing_api_selects_the_safe_route():
    leaf, target, _ = make_case((8, 20))
    exact = expect(leaf.requires_grad_(), target).grad

    def loss(logits):
        return rjm_fast.rjm_loss(logits, target, inplace_backward=True)

    assert_close(torch.func.grad(loss)(leaf), exact)
    with forward_ad.dual_level():
        dual = loss(forward_ad.make_dual(leaf.detach(), exact.float()))
        assert_close(forward_ad.unpack_dual(dual).tangent, exact.square().sum())

    logits = leaf * 1
    value = loss(logits)
    for _ in range(2):
        assert_close(torch.autograd.grad(value, leaf, retain_graph=True)[0], exact)
    with save_on_cpu():
        logits = leaf * 1
        other = logits.square().sum()
    assert_close(torch.autograd.grad(loss(logits) + other, leaf)[0], exact + 2 * leaf)
    assert_same(logits, leaf)

    with save_on_cpu():
        logits = leaf * 1
        value = loss(logits)
    logits.div_(2)
    try:
        assert_close(torch.autograd.grad(value, leaf)[0], exact)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)  # noqa: PT017
