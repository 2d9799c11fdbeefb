#!/usr/bin/env python3
"""Writes tests/cases/losses.safetensors from Megatron-Core's own router, run on two gloo ranks.

A case holds each rank's seeded logits [sequence length, batch, experts] and padding mask, the loss
that the router logs, and the gradient that the loss gives the logits. Its options are in the
file's metadata. Needs torch, safetensors, triton and megatron-core 0.21, but no GPU.
"""

import itertools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import router as routers
from megatron.core.transformer.transformer_config import TransformerConfig
from safetensors.torch import save_file
from torch import Tensor

RANKS, LENGTH, BATCH, EXPERTS, TOP_K = 2, 4, 3, 12, 3
OUTPUT = Path(__file__).parents[1] / "tests/cases/losses.safetensors"


def list_cases() -> list[dict[str, Any]]:
    """With `summed`, the ranks hold parts of the same sequences, or share a global loss."""
    kinds = [
        ("z_loss", False),
        ("aux_loss", False),
        ("seq_aux_loss", False),
        ("seq_aux_loss", True),
        ("global_aux_loss", True),
    ]
    scores = ["softmax", "sigmoid", "sqrtsoftplus"]
    return [
        {"loss": loss, "summed": summed, "score": score, "padded": padded, "top_k": TOP_K}
        for (loss, summed), score, padded in itertools.product(kinds, scores, [False, True])
    ]


def make_router(case: dict[str, Any], group: Any) -> Any:
    is_z, grouped = case["loss"] == "z_loss", case["score"] == "sigmoid"
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=1,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOP_K,
        moe_router_score_function=case["score"],
        moe_router_num_groups=4 if grouped else None,
        moe_router_group_topk=2 if grouped else None,
        moe_router_load_balancing_type="none" if is_z else case["loss"],
        moe_aux_loss_coeff=0.0 if is_z else 1.0,
        moe_z_loss_coeff=1.0 if is_z else None,
        use_cpu_initialization=True,
    )
    groups = SimpleNamespace(**dict.fromkeys(["tp", "expt_tp", "cp", "tp_cp", "tp_dp_cp"], group))
    with mock.patch("torch.cuda.current_device", return_value="cpu"):
        router = routers.TopKRouter(config, groups)
    router.set_layer_number(1)
    return router


def run_case(case: dict[str, Any], group: Any) -> dict[str, Tensor]:
    logits = (2 * torch.randn(LENGTH, BATCH, EXPERTS)).requires_grad_()
    padding = torch.rand(LENGTH, BATCH) < (0.3 if case["padded"] else 0)
    router = make_router(case, group)
    with mock.patch.object(routers, "get_moe_metrics_tracker") as tracker:
        weights, _ = router.routing(logits, padding if case["padded"] else None)
    # The router has hung its loss on the weights, which themselves add nothing here.
    weights.backward(torch.zeros_like(weights))
    loss = tracker().record.call_args.args[1].detach()
    assert logits.grad is not None
    return {"logits": logits.detach(), "padding": padding, "loss": loss, "gradient": logits.grad}


def run_rank(rank: int, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    alone = [dist.new_group([each]) for each in range(RANKS)][rank]
    torch.manual_seed(rank)
    cases = list_cases()
    own = [run_case(case, dist.group.WORLD if case["summed"] else alone) for case in cases]
    tensors = {}
    for name in own[0]:
        mine = torch.stack([result[name] for result in own])
        parts = [torch.empty_like(mine) for _ in range(RANKS)]
        dist.all_gather(parts, mine)
        tensors[name] = torch.stack(parts, 1)  # [case, rank, ...]
    if rank == 0:
        save_file(tensors, OUTPUT, {"cases": json.dumps(cases)})
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (f"{folder}/store",), RANKS)  # type: ignore[attr-defined,no-untyped-call]
