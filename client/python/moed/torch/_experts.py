"""`experts_implementation="moed"`: the fused op, or for training Permute and Unpermute."""

import inspect
from typing import Any

import torch
from torch import Tensor

from moed._ops import experts as fused_experts
from moed._ops import permute, unpermute
from moed.torch._permutation import cached_layout

try:
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _grouped_linear

    from moed.torch._fused import fused_arguments
except ImportError:  # not installed, or from before the experts interface
    ALL_EXPERTS_FUNCTIONS = None


def register_experts() -> None:
    if ALL_EXPERTS_FUNCTIONS is not None:
        ALL_EXPERTS_FUNCTIONS.register("moed", experts_forward)
        ALL_FP8_EXPERTS_FUNCTIONS.register("moed", experts_forward)


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """An id past the last expert, which marks another rank's, adds nothing."""
    # A norm between an expert and the weighted sum fits neither of our paths.
    if not getattr(experts, "has_post_expert_norm", False):
        if (arguments := fused_arguments(experts, hidden_states, top_k_weights)) is not None:
            return fused_experts(hidden_states, top_k_index, top_k_weights, **arguments).x
        if _fits_grouped_mm(experts.down_proj):
            return _around_grouped_mm(experts, hidden_states, top_k_index, top_k_weights)
    # transformers' decorator wraps the class's own loop over the experts.
    own_forward = inspect.unwrap(type(experts).forward)
    answer: Tensor = own_forward(experts, hidden_states, top_k_index, top_k_weights)
    return answer


def _fits_grouped_mm(down: Tensor) -> bool:
    """It takes no quantized matrices, and only rows of whole 16-byte units."""
    floats = (torch.bfloat16, torch.float16, torch.float32)
    return down.dtype in floats and all(size * down.itemsize % 16 == 0 for size in down.shape[1:])


def _around_grouped_mm(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    want = ("y", "slot_rows", "ends") + (("row_experts",) if experts.has_bias else ())
    layout = cached_layout(experts.num_experts)
    rows = permute(hidden_states, top_k_index, layout, unused_rows="unwritten", want=want)

    def project(inputs: Tensor, name: str) -> Tensor:
        bias = None
        if experts.has_bias:
            # Unused rows hold anything. Their expert, -1, finds a spare bias that is thrown away
            # with its gradient.
            biases = torch.nn.functional.pad(getattr(experts, f"{name}_bias"), (0, 0, 0, 1))
            bias = biases[rows.row_experts]
        outputs: Tensor = _grouped_linear(
            inputs, getattr(experts, name), rows.ends, bias, experts.is_transposed
        )
        return outputs

    if experts.has_gate:
        inner = experts._apply_gate(project(rows.y, "gate_up_proj"))
    else:
        inner = experts.act_fn(project(rows.y, "up_proj"))
    combined = unpermute(project(inner, "down_proj"), rows.slot_rows, top_k_weights).x
    return combined.to(hidden_states.dtype)
