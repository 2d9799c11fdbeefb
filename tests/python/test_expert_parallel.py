"""Ranks together give the output and gradients of one process's layer."""

import datetime

import plain_moe
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import moed.torch

EXPERTS, TOP_K, WIDTH = 8, 3, 16


def even(tokens):
    return plain_moe.random_ids(tokens, EXPERTS, TOP_K)


def none_for_the_last_ranks(tokens):
    return plain_moe.random_ids(tokens, 4, TOP_K)


def with_gaps_and_repeats(tokens):
    return torch.randint(-2, EXPERTS + 2, (tokens, TOP_K))


def check_layer(choose, tokens_per_rank, align, device, trains_inputs=True, experts=EXPERTS):
    """Every rank makes the whole batch, and compares its share."""
    torch.manual_seed(0)
    rank, held = dist.get_rank(), torch.arange(experts).tensor_split(dist.get_world_size())
    tokens = sum(tokens_per_rank)
    ids = choose(tokens).to(device)
    x, weights, grad = (torch.randn(tokens, size).to(device) for size in (WIDTH, TOP_K, WIDTH))
    matrices = (torch.randn(experts, WIDTH, WIDTH) / 4).to(device)
    whole = [tensor.requires_grad_() for tensor in (x, weights, matrices)]
    want = plain_moe.layer(x, ids, weights, matrices)
    want.backward(grad)

    mine = slice(sum(tokens_per_rank[:rank]), sum(tokens_per_rank[: rank + 1]))
    shares = [mine, mine, held[rank]]
    parts = [tensor[share].detach() for tensor, share in zip(whole, shares, strict=True)]
    for part in parts if trains_inputs else parts[2:]:
        part.requires_grad_()
    rows = moed.torch.dispatch_to_ranks(parts[0], ids[mine], parts[1], experts, align=align)
    if len(rows.y):
        blocks = rows.y.split(rows.offsets.diff().tolist())
        y = torch.cat([torch.tanh(b @ matrix) for b, matrix in zip(blocks, parts[2], strict=True)])
    else:
        y = torch.empty(0, WIDTH, device=device)  # cut off from the graph, as an idle rank's may be
    got = moed.torch.combine_from_ranks(y, rows)
    got.backward(grad[mine])

    torch.testing.assert_close(got, want[mine])
    for tensor, share, part in zip(whole, shares, parts, strict=True):
        if part.requires_grad:
            part_grad = torch.zeros_like(part) if part.grad is None else part.grad
            torch.testing.assert_close(part_grad, tensor.grad[share], rtol=1e-4, atol=1e-5)
    assert rows.sent == [torch.isin(ids[mine].cpu(), each).any(1).sum().item() for each in held]
    assert rows.counts == [(ids == expert).sum().item() for expert in held[rank].tolist()]
    assert not (rows.offsets % align).any()
    return rows


def join(backend, folder, rank, ranks):
    dist.init_process_group(
        backend,
        f"file://{folder}/store",
        timeout=datetime.timedelta(seconds=60),
        rank=rank,
        world_size=ranks,
    )


def check_disagreements(odd):
    """Every rank raises, and none is left waiting."""
    usual = {"x": torch.zeros(1, 4), "ids": even(1), "weights": torch.zeros(1, TOP_K)}
    usual["num_experts"] = EXPERTS
    for name, change in {
        "num_experts": {"num_experts": 16},
        "the width of x": {"x": torch.zeros(1, 8)},
        "the dtype of x": {"x": torch.zeros(1, 4).half()},
        "torch.is_grad_enabled": {},
    }.items():
        refusal = pytest.raises(ValueError, match=f"ranks 0 and 2 differ in {name}")
        with refusal, torch.set_grad_enabled(bool(change) or not odd):
            moed.torch.dispatch_to_ranks(**usual | (change if odd else {}))


def check_sharded_logits():
    torch.manual_seed(0)
    logits, bias = torch.randn(8, EXPERTS, requires_grad=True), torch.rand(EXPERTS)
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    sharded = distribute_tensor(logits.detach(), mesh, [Shard(0)]).requires_grad_()
    load = torch.zeros(EXPERTS, dtype=torch.int64)
    got = moed.route(sharded, moed.Router(2), bias=bias, out={"expert_load": load})
    want = moed.route(logits, moed.Router(2), bias=bias)
    got.weights.full_tensor().sum().backward()
    want.weights.sum().backward()
    assert torch.equal(got.ids.full_tensor(), want.ids)
    assert torch.equal(sharded.grad.full_tensor(), logits.grad)
    assert torch.equal(load, want.ids.flatten().bincount(minlength=EXPERTS))


def gloo_rank(rank, folder):
    torch.set_num_threads(1)
    join("gloo", folder, rank, 4)
    check_layer(even, [9, 20, 1, 7], 1, "cpu")
    check_layer(with_gaps_and_repeats, [9, 0, 12, 7], 4, "cpu")
    check_layer(even, [0, 0, 0, 0], 4, "cpu")
    for trains_inputs in (True, False):
        rows = check_layer(none_for_the_last_ranks, [5, 6, 7, 0], 4, "cpu", trains_inputs)
        assert (sum(rows.received) == 0) == (rank >= 2)
    check_layer(with_gaps_and_repeats, [9, 3, 12, 7], 4, "cpu", experts=7)
    check_layer(even, [9, 20, 1, 7], 1, "cpu", trains_inputs=rank == 1)
    check_disagreements(odd=rank == 2)
    check_sharded_logits()
    dist.destroy_process_group()


def test_four_gloo_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # The ranks fork from one clean process, which imports PyTorch once for all four.
    torch.multiprocessing.set_forkserver_preload(["moed.torch", "pytest"])
    torch.multiprocessing.start_processes(gloo_rank, (tmp_path,), 4, start_method="forkserver")


def test_one_nccl_rank(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    join("nccl", tmp_path, 0, 1)
    try:
        check_layer(even, [33], 1, cuda)
        check_layer(with_gaps_and_repeats, [33], 4, cuda)
        check_layer(even, [0], 4, cuda)
    finally:
        dist.destroy_process_group()
