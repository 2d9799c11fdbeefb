"""moed.experts, against plain PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from layer_cases import relative_error
from torch.nn import functional

import moed
import moed.torch

EXPERTS, WIDTH, INNER = 6, 128, 128
GATES = {
    "silu": lambda g, u: functional.silu(g.clamp(max=0.5)) * u,
    "swiglu_oai": lambda g, u: g.clamp(max=0.5) * (3 * g.clamp(max=0.5)).sigmoid() * (u + 1),
    "capped_silu": lambda g, u: functional.silu(g).clamp(max=0.5) * u,
    "gelu": lambda g, u: functional.gelu(g.clamp(max=0.5)) * u,
    "gelu_tanh": lambda g, u: functional.gelu(g.clamp(max=0.5), approximate="tanh") * u,
}


def batch(tokens=9, device="cpu", dtype=torch.bfloat16):
    return {
        "x": torch.randn(tokens, WIDTH).to(device, dtype),
        "ids": torch.randint(EXPERTS, (tokens, 3)).to(device),
        "weights": torch.rand(tokens, 3).to(device),
        "gate_up": (torch.randn(EXPERTS, 2 * INNER, WIDTH) / WIDTH**0.5).to(device, dtype),
        "down": (torch.randn(EXPERTS, WIDTH, INNER) / INNER**0.5).to(device, dtype),
    }


def swiglu(both):
    return functional.silu(both[..., :INNER]) * both[..., INNER:]


def plain(x, ids, weights, gate_up, down, gate=swiglu, gate_up_bias=None, down_bias=None):
    both = torch.einsum("th,tkih->tki", x.double(), gate_up.double()[ids])
    inner = gate(both if gate_up_bias is None else both + gate_up_bias[ids])
    y = torch.einsum("tki,tkhi->tkh", inner, down.double()[ids])
    return (weights[..., None] * (y if down_bias is None else y + down_bias[ids])).sum(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_answers_in_the_dtype_of_x(dtype, device):
    given = batch(device=device, dtype=dtype)
    got = moed.experts(**given).x
    assert (got.dtype, got.device) == (dtype, given["x"].device)
    assert relative_error(got, plain(**given)) < 1e-2
    assert moed.experts(**given, x_dtype=torch.float32).x.dtype == torch.float32


@pytest.mark.parametrize("activation", GATES)
def test_activations_with_a_limit_and_biases(activation, device):
    given = batch(device=device)
    given["gate_up_bias"] = torch.randn(EXPERTS, 2 * INNER, device=device)
    given["down_bias"] = torch.randn(EXPERTS, WIDTH, device=device) / 10
    got = moed.experts(**given, activation=activation, limit=0.5, alpha=3).x

    def gate(both):
        return GATES[activation](both[..., :INNER], both[..., INNER:].clamp(-0.5, 0.5))

    assert relative_error(got, plain(**given, gate=gate)) < 1e-2


def test_layouts_and_a_share_of_the_experts(device):
    given = batch(device=device)
    x, ids, weights, gate_up, down = given.values()
    alternating = torch.stack(gate_up.chunk(2, dim=1), dim=2).flatten(1, 2)
    matrices = (each[2:].transpose(1, 2).contiguous() for each in (alternating, down))
    options = {"interleaved": True, "transposed": True, "first_expert": 2}
    got = moed.experts(x, ids, weights, *matrices, **options).x
    assert relative_error(got, plain(x, ids, weights * (ids >= 2), gate_up, down)) < 1e-2


def test_weighs_the_input_of_experts_without_a_gate(device):
    x, ids, weights, gate_up, down = batch(device=device).values()
    ids, weights, up = ids[:, :1], weights[:, :1], gate_up[:, :INNER].contiguous()
    got = moed.experts(x, ids, weights, up, down, activation="relu_squared", weigh_input=True).x
    want = plain(x * weights, ids, torch.ones_like(weights), up, down, lambda u: u.relu() ** 2)
    assert relative_error(got, want) < 1e-2


def test_fp8_with_block_scales(device):
    given = batch(device=device)
    wide, scales = dict(given), {}
    for name, blocks in (("gate_up", 2), ("down", 1)):
        given[name] = (given[name] * 16).to(torch.float8_e4m3fn)
        scales[f"{name}_scales"] = each = torch.rand(EXPERTS, blocks, 1, device=device) / 8
        wide[name] = given[name].float() * each.repeat_interleave(128, dim=1)
    assert relative_error(moed.experts(**given, **scales).x, plain(**wide)) < 7e-2


def test_numpy_gives_the_same_bits():
    given = batch()
    arrays = {
        name: t.float().numpy().astype(ml_dtypes.bfloat16) if t.itemsize == 2 else t.numpy()
        for name, t in given.items()
    }
    got = moed.experts(**arrays).x
    assert got.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(got.astype(np.float32), moed.experts(**given).x.float())


def test_refuses_to_copy_weights():
    given = batch()
    with pytest.raises(ValueError, match=r"^down: is not contiguous"):
        moed.experts(**{**given, "down": given["down"].transpose(1, 2)})


def test_names_a_bad_option():
    with pytest.raises(ValueError, match=r"^activation: is 'swish'; expected one of 'silu'"):
        moed.experts(**batch(), activation="swish")


@pytest.mark.parametrize("name", ["x", "weights", "down"])
def test_refuses_to_drop_a_gradient(name):
    given = batch()
    want = moed.experts(**given).x
    given[name].requires_grad_()
    with pytest.raises(ValueError, match=f"^{name}: requires grad"):
        moed.experts(**given)
    with torch.no_grad():
        assert torch.equal(moed.experts(**given).x, want)
    (answer,) = torch.ops.moed.experts(**given, want="x")
    with pytest.raises(NotImplementedError, match="no gradient"):
        answer.sum().backward()


def test_compiles_once_for_any_number_of_tokens(device):
    graphs = []

    def layer(given):
        return moed.experts(**given, activation="swiglu_oai", limit=0.5, x_dtype=torch.float32).x

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in (9, 20):
        given = batch(tokens, device)
        for name in ("x", "ids", "weights"):
            torch._dynamo.mark_dynamic(given[name], 0)
        assert torch.equal(compiled(given), layer(given))
    assert len(graphs) == 1


def test_opcheck(device):
    torch.library.opcheck(torch.ops.moed.experts.default, (), {**batch(9, device), "want": "x"})


def test_a_graph_replays_on_new_choices(cuda):
    given, graph = batch(device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = moed.experts(**given).x
    for _ in range(2):
        given["x"].normal_()
        given["ids"].random_(EXPERTS)
        graph.replay()
        assert torch.equal(got, moed.experts(**given).x)
