"""Swaps the routers of a transformers model for Route.

A router keeps its class, parameters and hooks, so checkpoints and `output_router_logits` are as
before. Only its `forward` changes. The options come from the model's config.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from moed._models import load_model_config
from moed._ops import route
from moed._options import Router


@dataclass(frozen=True)
class _Kind:
    """What a router class does around the choice that Route makes."""

    # Which dtype the projection runs in, and then the logits have.
    projection: Literal["as_given", "float32", "weight", "then_float32"] = "as_given"
    linear: str | None = None  # the submodule that projects, where the router has no weight
    weights_dtype: Literal["float32", "logits", "input"] = "float32"
    scaled_by_block: bool = False  # the MoE block applies the config's scale itself
    ids_first: bool = False  # returns ids, weights, logits, which is the reverse of the rest


_CLASSES = {
    _Kind("float32"): """AXK1TopkRouter DeepseekOcr2TextTopkRouter DeepseekV2TopkRouter
        DeepseekV32TopkRouter DeepseekV3TopkRouter Dots1TopkRouter ExaoneMoeTopkRouter
        Glm4MoeLiteTopkRouter Glm4MoeTopkRouter Glm4vMoeTextTopkRouter Glm5NextTextTopkRouter
        GlmMoeDsaTopkRouter HYV3TopKRouter HYV4TopkRouter KimiLinearTopkRouter
        MiMoV2FlashTopkRouter NemotronHTopkRouter SolarOpenTopkRouter""",
    _Kind(): "MiniMaxTopKRouter MixtralTopKRouter",
    _Kind(weights_dtype="logits"): """Cohere2MoeTopKRouter DeepseekV4TopKRouter FlexOlmoTopKRouter
        GptOssTopKRouter Lfm2MoeTopKRouter MellumTopKRouter Mistral4TopkRouter OlmoeTopKRouter
        Qwen2MoeTopKRouter Qwen3MoeTopKRouter Qwen3NextTopKRouter Qwen3VLMoeTextTopKRouter
        Qwen3_5MoeTopKRouter Qwen4ExpTextTopKRouter Qwen3OmniMoeTalkerTextTopKRouter
        Qwen3OmniMoeThinkerTextTopKRouter""",
    _Kind("weight"): "MiniMaxM2TopKRouter",
    _Kind("weight", scaled_by_block=True): "MiniMaxM3VLTopKRouter",
    _Kind("then_float32", linear="gate"): "AfmoeTokenChoiceRouter",
    _Kind("weight", linear="wg", weights_dtype="logits"): "HunYuanMoEV1Gate",
    _Kind("then_float32", weights_dtype="input"): "GraniteMoeSWATopKRouter",
    _Kind("then_float32", weights_dtype="input", ids_first=True): """GraniteMoeTopKRouter
        GraniteMoeHybridTopKRouter GraniteMoeSharedTopKRouter""",
}
KINDS = {name: kind for kind, names in _CLASSES.items() for name in names.split()}


def patch_model(model: nn.Module) -> list[str]:
    """Makes a transformers model use moed for its experts and its routers, in place.

    Returns the names of the routers that were swapped. A model with none that moed knows is a
    ValueError, and is left as it was.
    """
    routers = [
        (name, module, _options(name, module, config))
        for name, module, config in _modules_with_configs("", model, None)
        if _can_swap(module)
    ]
    if not any(_is_known_router(module) for module in model.modules()):
        raise ValueError(
            f"model: {type(model).__name__} has no router that moed can swap; its experts may "
            'still use moed through experts_implementation="moed"'
        )
    _set_experts(model)
    for _, module, options in routers:
        module._moed_kind, module._moed_router = KINDS[type(module).__name__], options
        # With a method, unlike a partial, the layers share what torch.compile makes of them.
        method = MethodType(forward, module)
        # accelerate wraps forward to move weights between devices, and keeps the real one here.
        setattr(module, "_old_forward" if hasattr(module, "_old_forward") else "forward", method)
    return [name for name, _, _ in routers]


def _is_known_router(module: nn.Module) -> bool:
    return type(module).__name__ in KINDS and type(module).__module__.startswith("transformers.")


def _can_swap(module: Any) -> bool:
    """Not where other code has wrapped `forward`, as expert parallelism does to renumber ids."""
    function = getattr(getattr(module, "_old_forward", module.forward), "__func__", None)
    return _is_known_router(module) and function in (type(module).forward, forward)


def _set_experts(module: Any) -> None:
    if hasattr(module, "set_experts_implementation"):
        module.set_experts_implementation("moed")
    else:  # a wrapper, such as DistributedDataParallel
        for child in module.children():
            _set_experts(child)


def _modules_with_configs(
    name: str, module: nn.Module, config: Any
) -> Iterator[tuple[str, Any, Any]]:
    """Gives each module the nearest config above it, since a multimodal model has several."""
    config = getattr(module, "config", config)
    yield name, module, config
    for child_name, child in module.named_children():
        yield from _modules_with_configs(f"{name}.{child_name}".lstrip("."), child, config)


def _options(name: str, module: nn.Module, config: Any) -> Router:
    layer = next((int(part) for part in reversed(name.split(".")) if part.isdigit()), None)
    router = load_model_config(config, layer).router
    return replace(router, scale=1.0) if KINDS[type(module).__name__].scaled_by_block else router


def _logits(module: Any, kind: _Kind, x: Tensor) -> Tensor:
    linear = module if kind.linear is None else getattr(module, kind.linear)
    if kind.projection == "float32":
        return torch.nn.functional.linear(x.float(), linear.weight.float())
    if kind.projection == "weight":
        x = x.to(linear.weight.dtype)
    if kind.linear is None:
        logits = torch.nn.functional.linear(x, module.weight, module._parameters.get("bias"))
    else:
        logits = linear(x)
    return logits.float() if kind.projection == "then_float32" else logits


def forward(
    module: Any, hidden_states: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """pickle stores a method by its name, so an unpickled router runs its class's `forward`."""
    kind, options = module._moed_kind, module._moed_router
    if (top_k := getattr(module, "top_k", options.top_k)) != options.top_k:
        options = replace(options, top_k=top_k)
    logits = _logits(module, kind, hidden_states.reshape(-1, hidden_states.shape[-1]))
    if bias is None:
        bias = getattr(module, "e_score_correction_bias", None)
    chosen = route(logits, options, bias=bias, ids_dtype="int64")
    weights = chosen.weights
    if kind.weights_dtype != "float32":
        weights = weights.to(
            logits.dtype if kind.weights_dtype == "logits" else hidden_states.dtype
        )
    return (chosen.ids, weights, logits) if kind.ids_first else (logits, weights, chosen.ids)
