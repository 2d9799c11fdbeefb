"""Gradients against autograd through plain PyTorch, on the direct path and through the operator."""

import contextlib
import weakref

import plain_moe
import pytest
import torch
from plain_moe import assert_same_with_gradients
from torch.utils._python_dispatch import TorchDispatchMode

import moed
from moed import Layout, Quantization, Router

TOKENS, EXPERTS, TOP_K, WIDTH = 13, 8, 3, 20


class PassThrough(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.namespaces.add(op.namespace)
        return op(*args, **(kwargs or {}))


@pytest.fixture(autouse=True, params=["direct", "operator"])
def path(request):
    with PassThrough() if request.param == "operator" else contextlib.nullcontext() as mode:
        yield
    assert mode is None or "moed" in mode.namespaces or not mode.namespaces


@pytest.fixture
def leaf(device):
    return lambda *shape, dtype=None: torch.randn(shape, dtype=dtype).to(device).requires_grad_()


def test_route_with_groups_bias_and_expert_scales(leaf):
    logits, bias, scales = leaf(TOKENS, EXPERTS), leaf(EXPERTS), leaf(EXPERTS)
    router = Router(TOP_K, score="sigmoid", groups=4, top_groups=2, renormalize=True, scale=2.5)
    want = ["weights", "dense_weights", "ids"]
    got = moed.route(logits, router, bias=bias, expert_scales=scales, want=want)
    ids = got.ids.long()
    weights = logits.sigmoid().gather(1, ids)
    weights = 2.5 * weights / weights.sum(1, keepdim=True) * scales[ids]
    dense = torch.zeros_like(logits).scatter(1, ids, weights)
    assert_same_with_gradients(
        [got.weights, got.dense_weights], [weights, dense], [logits, bias, scales]
    )


def test_route_with_zero_experts_and_padding_tokens(leaf, device):
    logits = leaf(TOKENS, EXPERTS)
    active = torch.tensor([TOKENS - 2], device=device)
    got = moed.route(logits, Router(TOP_K, zero_experts=3), active_tokens=active)
    top = logits.softmax(1).topk(TOP_K)
    weights = top.values * (torch.arange(TOKENS, device=device) < active)[:, None]
    residual = (weights * (top.indices >= EXPERTS - 3)).sum(1)
    assert_same_with_gradients([got.weights, got.residual_weights], [weights, residual], [logits])


def test_route_with_replicas_and_shared_experts(leaf, device):
    logits, scales = leaf(TOKENS, EXPERTS), leaf(EXPERTS)
    replicas = torch.arange(2 * EXPERTS + 2, device=device).flip(0).view(-1, 2)
    router = Router(TOP_K, shared_experts=1)
    got = moed.route(logits, router, replicas=replicas, expert_scales=scales, want="weights")
    top = logits.softmax(1).topk(TOP_K)
    weights = torch.nn.functional.pad(top.values * scales[top.indices], (0, 1), value=1)
    assert_same_with_gradients([got.weights], [weights], [logits, scales])


@pytest.mark.parametrize("weigh_input", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_permute_and_dispatch(weigh_input, fused, leaf):
    x, logits = leaf(TOKENS, WIDTH), leaf(TOKENS, EXPERTS)
    options = {"weigh_input": weigh_input, "want": ["y", "row_weights"] + ["weights"] * fused}
    if fused:
        chosen = rows = moed.dispatch(x, logits, Router(TOP_K), **options)
    else:
        chosen = moed.route(logits, Router(TOP_K))
        rows = moed.permute(x, chosen.ids, Layout(EXPERTS), weights=chosen.weights, **options)
    top = logits.softmax(1).topk(TOP_K)
    slots = plain_moe.row_slots(top.indices)
    row_weights = top.values.flatten()[slots]
    y = x[slots // TOP_K] * (row_weights[:, None] if weigh_input else 1)
    assert_same_with_gradients(
        [rows.y, rows.row_weights, chosen.weights], [y, row_weights, top.values], [x, logits]
    )


def test_permute_weighed_by_packed_choices(leaf, device):
    x = leaf(TOKENS, WIDTH)
    want = ["packed", "ids", "weights"]
    chosen = moed.route(torch.randn(TOKENS, EXPERTS, device=device), Router(TOP_K), want=want)
    got = moed.permute(x, None, Layout(EXPERTS), packed=chosen.packed, weigh_input=True).y
    slots = plain_moe.row_slots(chosen.ids)
    y = x[slots // TOP_K] * chosen.weights.bfloat16().flatten()[slots, None]
    assert_same_with_gradients([got], [y], [x])


def test_quantized_rows_refuse_a_gradient_but_their_weights_have_one(leaf):
    x, logits = leaf(TOKENS, WIDTH), leaf(TOKENS, EXPERTS)
    options = {"router": Router(TOP_K), "quantization": Quantization()}
    for name, call in [
        ("x", lambda: moed.quantize(x)),
        ("x", lambda: moed.dispatch(x, logits, **options)),
        ("logits", lambda: moed.dispatch(x.detach(), logits, weigh_input=True, **options)),
        ("x_scales", lambda: moed.dispatch(x, logits, Router(TOP_K), x_scales=leaf(TOKENS, 1))),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: requires grad, but quantized rows"):
            call()
        with torch.no_grad():
            call()
    rows = moed.dispatch(x.detach(), logits, **options)
    top = logits.softmax(1).topk(TOP_K)
    row_weights = top.values.flatten()[plain_moe.row_slots(top.indices)]
    assert_same_with_gradients([rows.row_weights], [row_weights], [x, logits])


@pytest.mark.parametrize(
    ("y_dtype", "residual_dtype", "x_dtype"),
    [
        (torch.float32, torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("trains_weights", [False, True])
def test_unpermute(y_dtype, residual_dtype, x_dtype, trains_weights, leaf, device):
    layout = Layout(EXPERTS, align=4, expert_capacity=4)
    plan = moed.plan(plain_moe.random_ids(TOKENS, EXPERTS, TOP_K, device), layout)
    y = leaf(len(plan.row_tokens), WIDTH, dtype=y_dtype)
    residual, residual_weights = leaf(TOKENS, WIDTH, dtype=residual_dtype), leaf(TOKENS)
    weights = leaf(TOKENS, TOP_K).requires_grad_(trains_weights)
    got = moed.unpermute(
        y,
        plan.slot_rows,
        weights,
        residual=residual,
        residual_weights=residual_weights,
        x_dtype=x_dtype,
    ).x
    kept = weights * (plan.slot_rows >= 0)
    want = (y.float()[plan.slot_rows] * kept[..., None]).sum(1)
    want = (want + residual.float() * residual_weights[:, None]).to(x_dtype)
    inputs = [y, residual, residual_weights] + ([weights] if trains_weights else [])
    assert_same_with_gradients([got], [want], inputs)


def test_sort_chunks(leaf, device):
    x, weights = leaf(6, WIDTH), leaf(6)
    sizes, order = torch.tensor([[1, 0, 3, 2], [3, 1, 0, 2]], device=device)
    got = moed.sort_chunks(x, sizes, order, weights)
    rows = [4, 5, 0, 1, 2, 3]
    assert_same_with_gradients([got.y, got.row_weights], [x[rows], weights[rows]], [x, weights])


def test_keeps_no_rows_that_the_gradient_does_not_read():
    x = torch.randn(4, 8, requires_grad=True) * 1
    rows = moed.permute(x, torch.zeros(4, 1, dtype=torch.int32), Layout(1))
    out = moed.unpermute(rows.y, rows.slot_rows).x
    references = [weakref.ref(x), weakref.ref(rows.y)]
    del x, rows
    assert [reference() for reference in references] == [None, None]
    out.sum().backward()


def test_refuses_what_it_cannot_differentiate():
    logits = torch.randn(2, 4, requires_grad=True)
    with pytest.raises(ValueError, match="out: cannot go with gradients"):
        moed.route(logits, Router(1), out={"weights": torch.empty(2, 1)})
    weights = moed.route(logits, Router(1)).weights
    (grad,) = torch.autograd.grad(weights.sum(), logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad.sum().backward()
