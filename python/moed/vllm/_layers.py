"""Matches vLLM's MoE layers and the checkpoint's tensors with the servers' layers."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from moed.torch._served import ServedLayer

# What follows an MoE block's name in the name of a routed expert's matrix, scales or bias. It names
# the matrices, because some checkpoints keep the router's bias under `experts` too.
_EXPERT_TENSOR = (
    r"\.(experts\.)?(\d+\.|mlp\.)?"
    r"((gate_up|gate|up|down)_proj|w[123]|v1|fc[12]|(in|out)put_linear)([._].*)?"
)
_OTHER_STACK = re.compile("vision|visual|audio")


def expert_tensors(layers: Iterable[ServedLayer]) -> re.Pattern[str]:
    """Matches the whole of each name that only the servers need to load."""
    blocks = "|".join(re.escape(layer.described["prefix"]) for layer in layers)
    return re.compile(f"({blocks}){_EXPERT_TENSOR}")


def find_layer(experts: Any, layers: Mapping[int, ServedLayer]) -> ServedLayer | None:
    """The layer that stands in for one of vLLM's RoutedExperts. An encoder's stay in vLLM."""
    name, config = experts.layer_name, experts.moe_config
    if _OTHER_STACK.search(name):
        return None
    numbers = [int(part) for part in name.split(".") if part.isdigit()]
    if len(numbers) != 1 or numbers[0] not in layers:
        raise ValueError(f"{name}: is none of the servers' MoE layers, {sorted(layers)}")
    if experts.expert_map_manager.num_fused_shared_experts:
        raise ValueError(
            f"{name}: has its shared expert fused with the routed ones, which cannot go with "
            "MOED_SERVERS; unset VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"
        )
    layer = layers[numbers[0]]
    for size, ours in [
        ("num_experts", config.num_experts),
        ("hidden_size", config.hidden_dim),
        ("inner_size", config.intermediate_size),
    ]:
        if ours != layer.described[size]:
            raise ValueError(
                f"{name}: has {size} {ours} in vLLM, but {layer.described[size]} on the servers"
            )
    return layer


def check_all_replaced(model: object, replaced: list[int], expected: Collection[int]) -> None:
    if sorted(replaced) != sorted(expected):
        raise ValueError(
            f"MOED_SERVERS: {type(model).__name__} has vLLM's RoutedExperts in the layers "
            f"{replaced}, but the servers run {sorted(expected)}, so they cannot stand in for it"
        )


def run_share(
    layer: ServedLayer, x: Tensor, ids: Tensor, weights: Tensor, rank: int, ranks: int
) -> Tensor:
    """One tensor-parallel rank's term of the routed experts' answer.

    All ranks have all tokens, and vLLM adds up their terms. So each sends its own run of the
    tokens, and gives zeros for the rest.
    """
    if ranks == 1:
        whole: Tensor = layer({"x": x, "ids": ids, "weights": weights}, routed_only=True)["x"]
        return whole
    answer = torch.zeros_like(x, memory_format=torch.contiguous_format)
    start, end = len(x) * rank // ranks, len(x) * (rank + 1) // ranks
    if start < end:
        answer[start:end] = run_share(layer, x[start:end], ids[start:end], weights[start:end], 0, 1)
    return answer
