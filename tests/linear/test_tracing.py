"""The head's operator under torch.compile and torch.export."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from rjm_fast import linear_rjm_loss
from rjm_fast._functional.calls import LINEAR_RJM

from ..reference import assert_close
from ..samples import OPTIONS
from .cases import assert_as_good_as_unfused, default_call, fused, make_head, unfused


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_right(loss, case):
    exact_loss, exact_grads, *_ = unfused(case, 0.3)
    grads = torch.autograd.grad((loss * 0.3).sum(), case.inputs)
    for actual, exact in zip((loss, *grads), (exact_loss, *exact_grads), strict=True):
        assert_close(actual, exact)


@pytest.mark.parametrize("name", ["everything", "none", "weighted_tokens"])
def test_one_compiled_graph_serves_every_large_batch(backend, name):
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for positions in ((3, 7), (4, 5)):
            case = make_head(positions, options=OPTIONS[name], device=backend.device)
            loss, stats = compiled(case, backend.name, return_stats=True)
            assert_close(stats.nll, unfused(case)[2])
            assert_right(loss, case)


def test_a_compiled_head_of_few_rows_defers_its_products(products):
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, in_forward in ((5, 1), (6, 1), (40, 3)):
        case = make_head((rows,), 16, 50)
        products.clear()
        loss = compiled(case, max_scratch_bytes=None)
        assert len(products) == in_forward
        assert_right(loss, case)
        assert len(products) == 3


def test_an_exported_head_serves_every_batch_size():
    class Program(torch.nn.Module):
        def forward(self, hidden, matrix, bias, target):
            return linear_rjm_loss(hidden, matrix, target, linear_bias=bias)

    rows = {0: torch.export.Dim("rows")}
    example = make_head((5,), 16, 50)[:4]
    program = torch.export.export(Program(), example, dynamic_shapes=(rows, None, None, rows))
    for case in (make_head((3,), 16, 50), make_head((40,), 16, 50)):
        assert_right(program.module()(*case[:4]), case)


def test_compiled_under_autocast():
    case = make_head((64,), 16, 300)
    with torch.autocast("cpu", torch.bfloat16):
        loss = torch.compile(fused, backend="aot_eager", fullgraph=True)(case)
    grads = torch.autograd.grad(loss * 3, case.inputs)
    assert_as_good_as_unfused(grads, case, 3.0, torch.bfloat16)


@pytest.mark.parametrize("keep", ["input linear_weight linear_bias", "logits"])
def test_opcheck(keep):
    names = "input", "linear_weight", "linear_bias", "target"
    tensors, operator = (
        dict(zip(names, make_head((6,)), strict=False)),
        LINEAR_RJM.operators.forward,
    )
    own = {"stats": True, "entropy": True, "row_loss": True, "backend": "auto"}
    named = operator.schema.arguments(tensors, default_call(keep=keep).options, own)
    assert set(torch.library.opcheck(operator.plain, (), named).values()) == {"SUCCESS"}


@pytest.mark.parametrize("skip_ignored", [None, False, True])
def test_only_a_head_that_syncs_is_kept_out_of_cuda_graphs(skip_ignored):
    def step(hidden, matrix, target):
        loss = linear_rjm_loss(hidden, matrix, target, skip_ignored=skip_ignored)
        return torch.autograd.grad(loss, (hidden, matrix))

    hidden, matrix = (torch.empty(n, 16, device="meta", requires_grad=True) for n in (5, 50))
    graph = make_fx(step)(hidden, matrix, torch.empty(5, dtype=torch.int64, device="meta")).graph
    ours = [node.target for node in graph.nodes if "rjm_fast" in str(node.target)]
    assert [torch.Tag.cudagraph_unsafe in each.tags for each in ours] == [bool(skip_ignored)] * 2
