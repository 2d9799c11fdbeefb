"""Tiny seeded models of the main families of transformers."""

import transformers

SMALL = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 3,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
MODELS = {
    "deepseek_v3": {
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 32,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},  # biases, and transposed weights
    "granitemoeshared": {"num_local_experts": 8, "shared_intermediate_size": 32},
    "qwen2_moe": {
        "num_experts": 8,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "llama4_text": {
        "num_local_experts": 8,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 32,
        "head_dim": 16,
    },
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 8,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 64,
        "head_dim": 16,
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
        "head_dim": 16,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
    },
}


def small_model(model_type, experts="eager", **changes):
    settings = SMALL | MODELS.get(model_type, {}) | changes
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts)
    for name, tensor in model.state_dict().items():
        if "bias" in name and ("mlp" in name or "mixer" in name):
            tensor.normal_(std=0.1)
    return model
