"""Tiny seeded transformers models of every MoE type, saved as transformers saves them."""

import json
import re
import zlib

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

HIDDEN = 32
# Each is set where the config has it. The widths all differ, so that a wrong key shows.
SMALL = {
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "mamba_n_heads": 4,
    "intermediate_size": 40,
    "moe_intermediate_size": 24,
    "expert_ffn_hidden_size": 24,
    "intermediate_size_mlp": 48,
    "num_layers": 2,
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 1,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8),
    **dict.fromkeys(
        ["num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk"], 2
    ),
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"], 3),
    **dict.fromkeys(
        [
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
            "share_expert_dim",
            "shared_experts_intermediate_size",
        ],
        56,
    ),
    "n_group": 4,
    "num_expert_group": 4,
    "topk_group": 2,
    "zero_expert_num": 3,
    "enable_moe_block": True,
}
# What the default configs of some wrappers lack.
WRAPPERS = {
    "diffusion_gemma": {"vision_config": {"num_hidden_layers": 1}},
    "dots3_note": {name: {"adapter_out_dim": HIDDEN} for name in ("vision_config", "audio_config")},
    "qwen3_omni_moe": {
        "talker_config": {
            "spatial_merge_size": 2,
            "text_config": {
                "hidden_size": 16,
                "num_hidden_layers": 1,
                "num_experts": 8,
                "moe_intermediate_size": 8,
                "shared_expert_intermediate_size": 8,
            },
        }
    },
}
# Larger tensors, such as embeddings and vision towers, are neither made nor saved.
LARGEST = 40_000


def small_settings(config, settings):
    """The arguments that make a config like this one small, with its language model inside."""
    for key in ("thinker_config", "text_config"):
        if nested := getattr(config, key, None):
            return {key: small_settings(nested, settings)}
    keys = config.to_dict()
    small = {key: value for key, value in SMALL.items() if key in keys}
    return {"model_type": config.model_type} | small | settings


def model_class(model_type):
    for names in (
        modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    ):
        if model_type in names:
            return getattr(transformers, names[model_type])
    raise LookupError(model_type)


def seeded_values(name, tensor):
    if not tensor.is_floating_point():
        return torch.rand(len(tensor), 8).topk(tensor.shape[1]).indices  # a hash layer's table
    # Large enough for the experts' limits to bite, and for every bias to change the answer.
    return torch.randn(tensor.shape) * (0.8 if re.search("expert|moe", name) else 0.2)


def default_config(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return transformers.AutoConfig.for_model(model_type)


def tiny_model(model_type, **settings):
    torch.manual_seed(zlib.crc32(model_type.encode()))
    arguments = small_settings(default_config(model_type), settings)
    arguments.pop("model_type", None)
    config = transformers.AutoConfig.for_model(
        model_type, **WRAPPERS.get(model_type, {}), **arguments
    )
    with torch.device("meta"):
        model = model_class(model_type)._from_config(config, experts_implementation="eager")
    values = {
        name: seeded_values(name, tensor)
        for name, tensor in model.state_dict().items()
        if (tensor.numel() <= LARGEST and re.search("layers|blocks", name)) or "tid2eid" in name
    }
    model.load_state_dict(values, strict=False, assign=True)
    return model.eval()


def save(model, folder, published_names=True):
    values = {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta}
    model.save_pretrained(folder, state_dict=values, save_original_format=published_names)


def moe_blocks(model):
    """For each MoE layer of the language model, the module that has its experts."""
    return {
        int(found[1]): module
        for name, module in model.named_modules()
        if (found := re.search(r"(?:layers|blocks)\.(\d+)(\.\w+)?$", name))
        and hasattr(module, "experts")
        and not re.search(r"^talker|vision|encoder\.language_model", name)
    }


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
