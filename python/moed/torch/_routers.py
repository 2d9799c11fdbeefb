"""What each of transformers' router classes does, written with Route.

Each function stands in for a class's `forward`, and has the same parameters. It reads the router's
weights and settings at every call, so that later changes to them take effect.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from moed._ops import route
from moed._options import Router

Routed = tuple[Tensor, Tensor, Tensor]  # logits, weights and ids
Forward = Callable[..., Routed]

FORWARDS: dict[str, Forward] = {}  # by the name of the class


def _stands_in_for(names: str) -> Callable[[Forward], Forward]:
    def register(forward: Forward) -> Forward:
        FORWARDS.update(dict.fromkeys(names.split(), forward))
        return forward

    return register


def _choose(
    self: Any,
    logits: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Routed:
    logits = logits if logits.dim() == 2 else logits.flatten(0, -2)
    chosen = route(logits, Router(self.top_k, **options), bias=bias, ids_dtype="int64")
    return logits, chosen.weights.to(dtype), chosen.ids


def _logits_in_f32(self: Any, hidden_states: Tensor) -> Tensor:
    return linear(hidden_states.float(), self.weight.float())


def _groups(self: Any) -> dict[str, Any]:
    grouped = (self.num_group or 0) > 1
    return {"groups": self.num_group, "top_groups": self.topk_group} if grouped else {}


def _grouped_sigmoid(self: Any, logits: Tensor, scale: float) -> Routed:
    options = {"score": "sigmoid", "renormalize": bool(self.norm_topk_prob), **_groups(self)}
    return _choose(self, logits, self.e_score_correction_bias, scale=scale, **options)


@_stands_in_for("""AXK1TopkRouter BailingHybridTopkRouter DeepseekV32TopkRouter DeepseekV3TopkRouter
    Dots1TopkRouter Dots3NoteTextTopkRouter ExaoneMoeTopkRouter Glm4MoeLiteTopkRouter
    Glm4MoeTopkRouter Glm4vMoeTextTopkRouter Glm5NextTextTopkRouter GlmMoeDsaTopkRouter
    HYV4TopkRouter HYV4VLTopkRouter KimiLinearTopkRouter MiMoV2FlashTopkRouter NemotronHTopkRouter
    SolarOpenTopkRouter""")
def _deepseek_v3(self: Any, hidden_states: Tensor) -> Routed:
    return _grouped_sigmoid(self, _logits_in_f32(self, hidden_states), self.routed_scaling_factor)


@_stands_in_for("MiniCPM5MoeTopkRouter")
def _minicpm5(self: Any, hidden_states: Tensor) -> Routed:
    with torch.autocast(hidden_states.device.type, enabled=False):
        return _deepseek_v3(self, hidden_states)


@_stands_in_for("BeamTopKRouter")
def _beam(self: Any, hidden_states: Tensor) -> Routed:
    return _grouped_sigmoid(self, _logits_in_f32(self, hidden_states), 1.0)


@_stands_in_for("DeepseekOcr2TextTopkRouter DeepseekV2TopkRouter UnlimitedOcrTextTopkRouter")
def _deepseek_v2(self: Any, hidden_states: Tensor) -> Routed:
    groups = _groups(self) if self.topk_method == "group_limited_greedy" else {}
    logits = _logits_in_f32(self, hidden_states)
    return _choose(self, logits, group_terms=1, scale=self.routed_scaling_factor, **groups)


_SCORES = {"SqrtSoftplusActivation": "sqrt_softplus", "Sigmoid": "sigmoid"}


@_stands_in_for("DeepseekV4TopKRouter")
def _deepseek_v4(self: Any, hidden_states: Tensor) -> Routed:
    name = type(self.score_fn).__name__
    if name not in _SCORES:
        raise ValueError(f"score_fn: is a {name}; expected one of {', '.join(_SCORES)}")
    logits = linear(hidden_states, self.weight)
    options = {"score": _SCORES[name], "renormalize": True, "scale": self.routed_scaling_factor}
    return _choose(self, logits, self.e_score_correction_bias, logits.dtype, **options)


@_stands_in_for("Inkling2LoopTopKRouter Inkling2TopKRouter")
def _inkling2(self: Any, hidden_states: Tensor) -> Routed:
    return _deepseek_v4(self, hidden_states.float())


@_stands_in_for("Mistral4TopkRouter")
def _mistral4(self: Any, hidden_states: Tensor) -> Routed:
    logits, scale = linear(hidden_states, self.weight), self.routed_scaling_factor
    options = {"renormalize": bool(self.norm_topk_prob), **_groups(self)}
    return _choose(self, logits, dtype=logits.dtype, scale=scale, **options)


@_stands_in_for("MistralLarge4TextTopkRouter")
def _mistral_large4(self: Any, hidden_states: Tensor) -> Routed:
    logits, scale = _logits_in_f32(self, hidden_states), self.routed_scaling_factor
    return _choose(self, logits, renormalize=True, scale=scale, **_groups(self))


@_stands_in_for("MiniMaxTopKRouter MixtralTopKRouter")
def _mixtral(self: Any, hidden_states: Tensor) -> Routed:
    return _choose(self, linear(hidden_states, self.weight), renormalize=True)


@_stands_in_for("""FlexOlmoTopKRouter MellumTopKRouter OlmoeTopKRouter Qwen2MoeTopKRouter
    Qwen3MoeTopKRouter Qwen3NextTopKRouter Qwen3OmniMoeTalkerTextTopKRouter
    Qwen3OmniMoeThinkerTextTopKRouter Qwen4ExpTextTopKRouter Qwen4MoeTextTopKRouter""")
def _qwen2(self: Any, hidden_states: Tensor) -> Routed:
    logits = linear(hidden_states, self.weight)
    return _choose(self, logits, dtype=logits.dtype, renormalize=bool(self.norm_topk_prob))


@_stands_in_for("AriaTextTopKRouter GptOssTopKRouter Qwen3VLMoeTextTopKRouter Qwen3_5MoeTopKRouter")
def _gpt_oss(self: Any, hidden_states: Tensor) -> Routed:
    logits = linear(hidden_states, self.weight, getattr(self, "bias", None))
    return _choose(self, logits, dtype=logits.dtype, renormalize=True)


@_stands_in_for("JambaTopKRouter")
def _jamba(self: Any, hidden_states: Tensor) -> Routed:
    return _choose(self, linear(hidden_states, self.weight), dtype=hidden_states.dtype)


@_stands_in_for("LaraMiniTopKRouter")
def _lara(self: Any, hidden_states: Tensor) -> Routed:
    logits = _logits_in_f32(self, hidden_states)
    return _choose(self, logits, dtype=hidden_states.dtype, renormalize=bool(self.norm_topk_prob))


@_stands_in_for("FlintTopKRouter")
def _flint(self: Any, hidden_states: Tensor) -> Routed:
    with torch.autocast(hidden_states.device.type, enabled=False):
        logits = _logits_in_f32(self, hidden_states)
    return _choose(self, logits, score="sigmoid", renormalize=bool(self.norm_topk_prob))


@_stands_in_for("Cohere2MoeTopKRouter")
def _cohere2(self: Any, hidden_states: Tensor) -> Routed:
    logits, score = linear(hidden_states, self.weight), self.expert_selection_fn
    renormalize = score == "softmax" or bool(self.norm_topk_prob)
    return _choose(self, logits, dtype=hidden_states.dtype, score=score, renormalize=renormalize)


@_stands_in_for("Lfm2MoeTopKRouter")
def _lfm2(self: Any, hidden_states: Tensor, expert_bias: Tensor | None = None) -> Routed:
    if self.use_expert_bias and expert_bias is None:
        raise ValueError("expert_bias: is missing, but this router has use_expert_bias")
    logits, bias = linear(hidden_states, self.weight), expert_bias if self.use_expert_bias else None
    norm = {"renormalize": True, "norm_epsilon": 1e-6} if self.norm_topk_prob else {}
    scale = self.routed_scaling_factor
    return _choose(self, logits, bias, logits.dtype, score="sigmoid", scale=scale, **norm)


def _biased_sigmoid(self: Any, logits: Tensor, bias: Tensor, scale: float = 1.0) -> Routed:
    return _choose(self, logits, bias, score="sigmoid", renormalize=True, scale=scale)


@_stands_in_for("Dots3NoteVisionTopKRouter HYV3TopKRouter")
def _hy_v3(self: Any, hidden_states: Tensor, e_score_correction_bias: Tensor) -> Routed:
    logits = _logits_in_f32(self, hidden_states)
    return _biased_sigmoid(self, logits, e_score_correction_bias, self.router_scaling_factor)


@_stands_in_for("MiniMaxM2TopKRouter")
def _minimax_m2(self: Any, hidden_states: Tensor, e_score_correction_bias: Tensor) -> Routed:
    logits = linear(hidden_states.to(self.weight.dtype), self.weight)
    return _biased_sigmoid(self, logits, e_score_correction_bias)


@_stands_in_for("MiniMaxM3VLTopKRouter Step3p7TopKRouter")
def _minimax_m3(self: Any, hidden_states: Tensor) -> Routed:
    return _minimax_m2(self, hidden_states, self.e_score_correction_bias)


@_stands_in_for("MuseSparkTopkRouter")
def _muse_spark(self: Any, hidden_states: Tensor) -> Routed:
    logits = _logits_in_f32(self, hidden_states) * self.output_multiplier
    return _biased_sigmoid(self, logits, self.e_score_correction_bias, self.routed_scaling_factor)


@_stands_in_for("ErgoTopkRouter")
def _ergo(self: Any, hidden_states: Tensor) -> Routed:
    logits, scale = self.linear(hidden_states.flatten(0, -2)), self.routed_scaling_factor
    logits, weights, ids = _biased_sigmoid(self, logits, self.e_score_correction_bias, scale)
    return logits, weights.to(hidden_states.dtype).float(), ids


@_stands_in_for("AfmoeTokenChoiceRouter")
def _afmoe(self: Any, hidden_states: Tensor, expert_bias: Tensor) -> Routed:
    logits = self.gate(hidden_states.flatten(0, -2)).float()
    return _biased_sigmoid(self, logits, expert_bias, self.route_scale)


@_stands_in_for("HunYuanMoEV1Gate")
def _hunyuan(self: Any, hidden_states: Tensor) -> Routed:
    # The weight of a quantized gate has a dtype that its input must not take.
    x = hidden_states.float() if self.wg.weight.dtype == torch.float32 else hidden_states
    logits = self.wg(x.flatten(0, -2))
    return _choose(self, logits, dtype=logits.dtype, renormalize=True)


@_stands_in_for("""GraniteMoeHybridTopKRouter GraniteMoeSharedTopKRouter GraniteMoeSWATopKRouter
    GraniteMoeTopKRouter""")
def _granite(self: Any, hidden_states: Tensor) -> Routed:
    logits = linear(hidden_states, self.weight).float()
    return _choose(self, logits, dtype=hidden_states.dtype, renormalize=True)


def _granite_with_ids_first(self: Any, hidden_states: Tensor) -> Routed:
    logits, weights, ids = _granite(self, hidden_states)
    return ids, weights, logits


@cache
def stand_in_for(router_class: Any) -> Forward:
    forward = FORWARDS[router_class.__name__]
    if forward is not _granite:
        return forward
    # The order of the results depends on the version of transformers. Routing one token shows it.
    one = torch.ones(1, 1, device="cpu")
    first, _, _ = router_class.forward(SimpleNamespace(weight=one, top_k=1), one)
    return _granite if first.is_floating_point() else _granite_with_ids_first
