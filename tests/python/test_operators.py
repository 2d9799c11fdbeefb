"""torch.ops.moed: opcheck, fake shapes and torch.compile."""

import plain_moe
import pytest
import torch
from plain_moe import assert_same_with_gradients
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import moed
import moed.torch
from moed import Layout, Quantization, Router

EXPERTS, TOP_K, WIDTH = 8, 3, 64
ROUTER = Router(TOP_K, score="sigmoid", renormalize=True, scale=2.5)
TRANSPOSED = Quantization(group_size=32, scale_layout="transposed")
ALL_TABLES = list(moed.PlanResult.__annotations__)


def batch(tokens, device="cpu"):
    ids = plain_moe.random_ids(tokens, EXPERTS, TOP_K, device)
    return {
        "x": torch.randn(tokens, WIDTH, device=device),
        "logits": torch.randn(tokens, EXPERTS, device=device),
        "ids": ids,
        "mask": plain_moe.mask_of(ids, EXPERTS),
        "weights": torch.rand(tokens, TOP_K, device=device),
        "scales": torch.rand(EXPERTS, device=device) + 1,
        "sizes": torch.tensor([2, tokens - 2], device=device),
        "order": torch.tensor([1, 0], device=device),
    }


def unpermute(b):
    rows = moed.permute(b["x"], b["ids"], Layout(EXPERTS, align=4))
    return moed.unpermute(rows.y, rows.slot_rows, b["weights"], residual=b["x"])


def by_earlier_plan(b):
    plan = moed.plan(b["ids"], Layout(EXPERTS, align=4))
    return moed.permute(b["x"], slot_rows=plan.slot_rows, row_tokens=plan.row_tokens)


CALLS = {
    "route": lambda b: moed.route(b["logits"], Router(TOP_K, zero_experts=1), ids_dtype="int64"),
    "route and plan": lambda b: moed.route(b["logits"], ROUTER, Layout(align=4), bias=b["scales"]),
    "dense route": lambda b: moed.route(
        b["logits"], ROUTER, want=["dense_weights", "mask", "packed", "expert_load"]
    ),
    "plan": lambda b: moed.plan(b["ids"], Layout(EXPERTS, align=4, ranks=2), want=ALL_TABLES),
    "plan by mask": lambda b: moed.plan(
        None, Layout(EXPERTS, align=4, max_choices=b["ids"].numel()), mask=b["mask"]
    ),
    "permute": lambda b: moed.permute(
        b["x"], b["ids"], Layout(EXPERTS, local_experts=3, align=4), weights=b["weights"]
    ),
    "permute to capacity": lambda b: moed.permute(
        b["x"], b["ids"], Layout(EXPERTS, expert_capacity=2, pad_to_capacity=True)
    ),
    "permute for a masked GEMM": lambda b: moed.permute(
        b["x"].detach(),
        b["ids"],
        Layout(EXPERTS, expert_capacity=4, pad_to_capacity=True),
        quantization=moed.Quantization(group_size=4, scale_layout="transposed", rows_per_expert=4),
    ),
    "permute scales": lambda b: moed.permute(
        b["x"], b["ids"], Layout(EXPERTS), x_scales=b["weights"].detach(), transpose_scales=True
    ),
    "permute by a plan": by_earlier_plan,
    "unpermute": unpermute,
    "quantize": lambda b: moed.quantize(b["x"].detach(), Quantization("int8")),
    "quantize transposed": lambda b: moed.quantize(b["x"], TRANSPOSED),
    "quantize by counts": lambda b: moed.quantize(b["x"].detach(), counts=b["order"][:1]),
    "quantize per expert": lambda b: moed.quantize(
        b["x"], Quantization(scaling="per_expert"), scales=b["scales"], ids=b["ids"]
    ),
    "dispatch": lambda b: moed.dispatch(b["x"], b["logits"], ROUTER, weigh_input=True),
    "dispatch and quantize": lambda b: moed.dispatch(
        b["x"], b["logits"], ROUTER, Layout(align=4), quantization=TRANSPOSED
    ),
    "sort chunks": lambda b: moed.sort_chunks(b["x"], b["sizes"], b["order"], b["x"][:, 0]),
}
CPU_CALLS = {
    **CALLS,
    "nvfp4 per expert": lambda b: moed.quantize(
        b["x"], Quantization.nvfp4(scale_layout="swizzled"), scales=b["scales"], ids=b["ids"]
    ),
    "dispatch as mxfp4": lambda b: moed.dispatch(
        b["x"], b["logits"], ROUTER, quantization=Quantization.mxfp4(activation="gelu")
    ),
    "losses": lambda b: moed.route(
        b["logits"], ROUTER, losses=moed.Losses(), padding_mask=b["mask"][:, 0]
    ),
}


def layouts(result):
    return {name: (t.dtype, tuple(t.shape)) for name, t in result.as_dict().items()}


@pytest.mark.parametrize("name", CPU_CALLS)
def test_meta_tensors_get_the_real_outputs_layouts(name):
    real = batch(11)
    meta = {key: tensor.to("meta") for key, tensor in real.items()}
    assert layouts(CPU_CALLS[name](meta)) == layouts(CPU_CALLS[name](real))


@pytest.mark.parametrize("name", CPU_CALLS)
def test_symbolic_shapes_hold_for_other_batches(name):
    def sizes(b):
        outputs = CPU_CALLS[name](b).as_dict()
        return {key: [b["x"].new_empty(size) for size in t.shape] for key, t in outputs.items()}

    graph = make_fx(sizes, tracing_mode="symbolic")(batch(11))
    for tokens in (2, 37):
        got = {key: tuple(map(len, axes)) for key, axes in graph(batch(tokens)).items()}
        real = layouts(CPU_CALLS[name](batch(tokens)))
        assert got == {key: shape for key, (_, shape) in real.items()}


def test_a_bad_call_fails_before_it_has_data():
    with pytest.raises(ValueError, match=r"router\.top_k: is 9, but logits has only 8"):
        moed.route(torch.empty(4, 8, device="meta"), Router(9))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "moed":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


def transformer_engine_layer(b):
    probs = moed.torch.route(b["logits"], ROUTER, want=["dense_weights", "mask"])
    rows = b["x"].shape[0] * TOP_K
    y, row_probs, row_map = moed.torch.moe_permute_with_probs(
        b["x"], probs.dense_weights, probs.mask, rows
    )
    sizes = b["sizes"] * TOP_K
    y, row_probs = moed.torch.moe_sort_chunks_by_index_with_probs(y, row_probs, sizes, b["order"])
    y = moed.torch.moe_sort_chunks_by_index(y.sin() * row_probs[:, None], sizes.flip(0), b["order"])
    first = moed.torch.moe_unpermute(y, row_map, restore_shape=b["x"].shape)
    y, row_map = moed.torch.moe_permute(first, b["ids"], rows - 1, map_type="index")
    return moed.torch.moe_unpermute(y.cos(), row_map, b["weights"], map_type="index")


def padded_layer(b):
    y, row_probs, row_map, pad_offsets, _ = moed.torch.moe_permute_and_pad_with_probs(
        b["x"], b["logits"], b["mask"], b["mask"].sum(0), 4
    )
    y = y * row_probs[:, None]
    first = moed.torch.moe_unpermute(y, row_map, b["logits"], pad_offsets=pad_offsets)
    y, row_map = moed.torch.moe_permute(first, b["mask"])
    return moed.torch.moe_unpermute(y, row_map, b["logits"])


def trained(b):
    return [b[name].requires_grad_() for name in ("x", "logits", "weights")]


OPS = ["route", "plan", "permute", "unpermute", "quantize", "dispatch", "sort_chunks"]
GRADIENT_OPS = ["route_gradient", "permute_gradient", "unpermute_gradient"]


@pytest.mark.parametrize("name", OPS + GRADIENT_OPS)
def test_opcheck(name, device):
    b = batch(11, device)
    trained(b)
    with Recorder() as recorder:
        for call in ("plan", "quantize", "dispatch"):
            CALLS[call](b)
        transformer_engine_layer(b).sum().backward()
    op = getattr(torch.ops.moed, name).default
    arguments = [
        value.detach().requires_grad_(name in OPS and value.is_floating_point())
        if isinstance(value, torch.Tensor)
        else value
        for value in recorder.calls[op]
    ]
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_exports():
    class Layer(torch.nn.Module):
        def forward(self, b):
            return transformer_engine_layer(b)

    exported, b = torch.export.export(Layer(), (batch(11),)).module(), batch(11)
    assert torch.equal(exported(b), transformer_engine_layer(b))


def test_an_operator_takes_keywords():
    (weights,) = torch.ops.moed.route(torch.zeros(1, 4), want="weights", router_top_k=2)
    assert weights.tolist() == [[0.25, 0.25]]
    with pytest.raises(ValueError, match="want: "):
        torch.ops.moed.route(torch.zeros(1, 4), router_top_k=2)


@pytest.mark.parametrize("layer", [transformer_engine_layer, padded_layer])
def test_compiles_as_one_graph_for_any_batch(layer, device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"  # C++ would take half a minute
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens, stance in [(11, "default"), (29, "fail_on_recompile")]:
        b = batch(tokens, device)
        for name in ("x", "logits", "ids", "mask", "weights"):
            torch._dynamo.mark_dynamic(b[name], 0)
        inputs = trained(b)
        with torch.compiler.set_stance(stance):
            got = compiled(b)
        assert_same_with_gradients([got], [layer(b)], inputs, rtol=1e-4, atol=1e-4)


def test_every_call_compiles(device):
    calls = CPU_CALLS if device.type == "cpu" else CALLS

    def everything(b):
        return [list(call(b).as_dict().values()) for call in calls.values()]

    torch.compiler.reset()
    b = batch(11, device)
    got = torch.compile(everything, fullgraph=True, backend="aot_eager", dynamic=True)(b)
    for name, outputs in zip(calls, got, strict=True):
        want = calls[name](b).as_dict()
        with Recorder():
            names = list(calls[name](b).as_dict())
        for key, output in zip(names, outputs, strict=True):
            assert torch.equal(output.view(torch.uint8), want[key].view(torch.uint8)), (name, key)
