"""Which of transformers' experts modules compute what `moed.experts` does, and with what options.

Anything that is not recognized here runs in stages, with the module's own gate.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FP8_BLOCK = 128

_GATE_FUNCTIONS = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}

# For each class with an `_apply_gate` of its own: the activation, or None where `act_fn` decides,
# and the attributes that hold the limit and alpha.
CLAMPED_GATES: dict[str, tuple[str | None, str, str | None]] = {
    "DeepseekV4Experts": (None, "limit", None),
    "Glm5NextTextExperts": ("silu", "swiglu_limit", None),
    "HYV4Experts": ("silu", "swiglu_limit", None),
    "HYV4VLExperts": ("silu", "swiglu_limit", None),
    "BailingHybridExperts": ("capped_silu", "limit", None),
    "Step3p7Experts": ("capped_silu", "limit", None),
    "GptOssExperts": ("swiglu_oai", "limit", "alpha"),
    "OpenAIPrivacyFilterExperts": ("swiglu_oai", "limit", "alpha"),
    "MiniMaxM3VLExperts": ("swiglu_oai", "swiglu_limit", "swiglu_alpha"),
}


def fused_arguments(experts: Any, x: Tensor, weights: Tensor) -> dict[str, Any] | None:
    """The matrices and options for `moed.experts`, or None where it cannot stand in."""
    tensors, activation = _tensors(experts), _activation(experts)
    if tensors is None or activation is None or x.dtype not in FLOATS:
        return None
    if getattr(experts, "has_post_expert_norm", False):
        return None
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, weights, *tensors.values())):
        return None
    return {**tensors, **activation, "transposed": experts.is_transposed}


def _tensors(experts: Any) -> dict[str, Tensor] | None:
    tensors = {}
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    for ours, theirs in (("gate_up", first), ("down", "down_proj")):
        values = tensors[ours] = getattr(experts, theirs)
        if experts.has_bias:
            tensors[f"{ours}_bias"] = getattr(experts, f"{theirs}_bias")
        if values.dtype == torch.float8_e4m3fn and _has_block_scales(experts, theirs):
            tensors[f"{ours}_scales"] = getattr(experts, f"{theirs}_scale_inv")
        elif values.dtype not in FLOATS:
            return None
    # The memory of a subclass, such as a sharded or quantized tensor, need not hold its values.
    plain = all(type(t) in (Tensor, nn.Parameter) and t.is_contiguous() for t in tensors.values())
    return tensors if plain and tensors["gate_up"].dtype == tensors["down"].dtype else None


def _has_block_scales(experts: Any, name: str) -> bool:
    scales = getattr(experts, f"{name}_scale_inv", None)
    return (
        scales is not None
        and scales.dtype == torch.float32
        and experts.activation_scheme == "dynamic"
        and tuple(experts.block_size or ()) == (_FP8_BLOCK, _FP8_BLOCK)
        # Otherwise one block of scales would cover both gate and up values.
        and experts.down_proj.shape[2] % _FP8_BLOCK == 0
    )


def _activation(experts: Any) -> dict[str, Any] | None:
    function = getattr(experts, "act_fn", None)
    if not experts.has_gate:
        squared = type(function) is activations.ReLUSquaredActivation
        return {"activation": "relu_squared"} if squared else None
    by_act_fn = "silu" if function is nn.functional.silu else _GATE_FUNCTIONS.get(type(function))

    owner = "" if "_apply_gate" in experts.__dict__ else _owner_of(type(experts)._apply_gate)
    if owner == "FP8Experts":
        owner = _owner_of_the_same_gate(experts)
    if owner in ("_default_apply_gate", "BeamExperts"):
        return None if by_act_fn is None else {"activation": by_act_fn}
    if owner not in CLAMPED_GATES:
        return None
    fixed, limit_name, alpha_name = CLAMPED_GATES[owner]
    activation, limit = fixed or by_act_fn, getattr(experts, limit_name)
    if activation == "capped_silu" and (by_act_fn != "silu" or limit is None):
        return {"activation": by_act_fn} if by_act_fn and limit is None else None
    if activation is None or limit is None or not 0 < limit < float("inf"):
        return None
    options = {"activation": activation, "limit": limit, "interleaved": owner == "GptOssExperts"}
    return options if alpha_name is None else {**options, "alpha": getattr(experts, alpha_name)}


def _owner_of_the_same_gate(fp8_experts: Any) -> str:
    """Every model's FP8 experts have one class, whose settings say which activation it runs."""
    if getattr(fp8_experts, "gate_softcap", None) is not None:
        return ""
    if fp8_experts.swiglu_alpha is not None:
        return "MiniMaxM3VLExperts"
    if fp8_experts.limit is None:
        return "_default_apply_gate"
    clamps_late = getattr(fp8_experts, "limit_after_act", False)
    return "Step3p7Experts" if clamps_late else "DeepseekV4Experts"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _owner_of(gate: Any) -> str:
    """The class of transformers that defines this `_apply_gate`, or the default one's name."""
    is_theirs = getattr(gate, "__globals__", {}).get("__name__", "").startswith("transformers.")
    return str(gate.__qualname__).partition(".")[0] if is_theirs else ""
