"""Streams, graphs and faults on a GPU. Tests that take `device`, in any file, run there too."""

import subprocess
import sys

import plain_moe
import pytest
import torch
from small_models import small_model

import moed.torch
from moed import Layout, Quantization, Router


def all_ops(x, logits, sizes, order):
    chosen = moed.route(logits, Router(2))
    plan = moed.plan(chosen.ids, Layout(8, align=4))
    y = moed.permute(x, slot_rows=plan.slot_rows, row_tokens=plan.row_tokens).y
    fused = moed.dispatch(x, logits, Router(2), quantization=Quantization())
    return [
        moed.unpermute(y, plan.slot_rows, chosen.weights).x,
        moed.quantize(x).scales,
        moed.sort_chunks(x, sizes, order).y,
        fused.y.view(torch.uint8),
        fused.offsets,
    ]


@pytest.fixture
def inputs(cuda):
    indices = torch.tensor([[40, 24], [1, 0]], device=cuda)
    return torch.randn(64, 256, device=cuda), torch.randn(64, 8, device=cuda), *indices


def test_runs_on_the_current_stream(inputs):
    want = all_ops(*inputs)
    late = [torch.zeros_like(tensor) for tensor in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # on any other stream, the ops would run before the copies
        for target, source in zip(late, inputs, strict=True):
            target.copy_(source)
        got = all_ops(*late)
    torch.cuda.synchronize()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_graph_replays_on_new_values(inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = all_ops(*inputs)
    for _ in range(2):
        inputs[0].normal_()
        inputs[1].normal_()
        graph.replay()
        torch.testing.assert_close(got, all_ops(*inputs), rtol=0, atol=0)


def test_the_first_call_of_a_process_can_be_captured(cuda):
    script = """
import torch, moed
logits, graph = torch.eye(3, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    ids = moed.route(logits, moed.Router(1)).ids
graph.replay()
moed.check_faults()
assert ids.tolist() == [[0], [1], [2]]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_check_faults_raises_the_last_calls_fault(cuda):
    x = moed.unpermute(torch.ones(2, 4, device=cuda), torch.tensor([[0], [2]], device=cuda)).x
    assert x.sum(1).tolist() == [4, 0]
    with pytest.raises(ValueError, match="slot_rows: the value at flat index 1"):
        moed.check_faults()
    moed.check_faults()


def test_a_fault_is_raised_by_the_next_call(cuda):
    x = torch.ones(2, 4, device=cuda)
    moed.unpermute(x, torch.tensor([[0], [2]], device=cuda))
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"slot_rows: .*by an earlier call"):
        moed.quantize(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mask_with_too_few_rows_is_raised_once_by_the_next_call(compiled, cuda):
    x, mask = torch.ones(3, 4, device=cuda), torch.ones(3, 2, dtype=torch.bool, device=cuda)
    quantize = torch.compile(moed.quantize, backend="aot_eager") if compiled else moed.quantize
    quantize(x, Quantization(scaling="per_row"))
    moed.torch.moe_permute(x, mask, 4)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="by an earlier call"):
        quantize(x, Quantization(scaling="per_row"))
    moed.check_faults()


def test_converted_inputs_need_no_wait(cuda):
    logits = torch.tensor([[0.0, -3, -1, -2]], device=cuda, requires_grad=True)
    ids, load = torch.tensor([[1, 2]], device=cuda), torch.ones(4, dtype=torch.int64, device=cuda)
    with plain_moe.never_waiting(cuda):
        chosen = moed.route(
            logits._neg_view(), Router(2), forced_ids=ids.byte(), out={"expert_load": load}
        )
    torch.testing.assert_close(chosen.weights, (-logits).softmax(1).gather(1, ids))
    assert load.tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_a_patched_block_never_waits(dtype, autocast, cuda):
    model = small_model("qwen3_moe").eval().to(cuda, dtype)
    moed.torch.patch_model(model)
    block, x = model.model.layers[0].mlp, torch.randn(1, 9, 64, device=cuda, dtype=dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast, cache_enabled=False):
        block(x)
        with torch.cuda.graph(graph):  # a capture fails on any wait, also on one in native code
            got = block(x)
        x.normal_()
        graph.replay()
        assert torch.equal(got, block(x))


def test_refuses_tensors_on_two_devices(cuda):
    with pytest.raises(ValueError, match="bias: is on cpu, but logits is on cuda:0"):
        moed.route(torch.zeros(1, 4, device=cuda), Router(1), bias=torch.zeros(4))


def test_compiles_into_cuda_graphs(inputs):
    compiled = torch.compile(all_ops, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warms up, records, replays
        inputs[1].normal_()
        torch.testing.assert_close(compiled(*inputs), all_ops(*inputs), rtol=0, atol=0)
