"""For every model type, a loaded layer answers as transformers' block does, or is refused."""

import json

import pytest
import torch
from tiny_models import HIDDEN, edit_config, moe_blocks, save, tiny_model

import moed

REFUSED = {
    "axk1": "ends with a norm",
    "doge": "single vectors",
    "ergo": "a norm follows",
    "ernie4_5_moe_vl": "separate gates",
    "ernie4_5_vl_moe": "separate gates",
    "ernie4_5_vl_moe_text": "separate gates",
    "inkling_mm_model": "several shared experts",
    "inkling_text": "several shared experts",
    "inkling2": "by tanh",
    "inkling2_loop": "by tanh",
    "inkling2_loop_text": "by tanh",
    "inkling2_text": "by tanh",
    "jetmoe": "adds a bias",
    "muse_spark": "a norm follows",
    "muse_spark_text": "a norm follows",
    "nllb-moe": "padding mask",
    "qwen3_omni_moe_talker_text": "no checkpoint of its own",
    "switch_transformers": "capacity",
    "zaya": "carries state",
}
# Types that transformers builds only under another name.
BUILT_AS = {
    "deepseek_ocr2_text": "deepseek_ocr2",
    "diffusion_gemma_text": "diffusion_gemma",
    "dots3_note_text": "dots3_note",
    "hy_v4_vl_text": "hy_v4_vl",
    "kimi_k2": "deepseek_v3",
    "qwen3_omni_moe_text": "qwen3_omni_moe_thinker",
    "step3p5": "step3p7",
    "unlimited_ocr_text": "unlimited_ocr",
}
STEP = {
    "moe_layers_enum": "1,2,3",
    "swiglu_limits": [0, 0, 3, 5],
    "swiglu_limits_shared": [0, 0, 0, 2],
    "moe_router_scaling_factor": 3.0,
}
LFM2 = {"layer_types": ["conv"] * 4}
QWEN4 = {"layer_types": ["linear_attention"] * 4}
SETTINGS = {
    "axk2": {"n_group": None, "topk_group": None},
    "bailing_hybrid": {
        "expert_swiglu_limit_list": [0, 0, 3, 5],
        "share_expert_swiglu_limit_list": [0, 0, 0, 2],
    },
    "deepseek_v2": {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0},
    "dbrx": {
        "d_model": HIDDEN,
        "n_layers": 2,
        "attn_config": {"rope_theta": 1e4},
        "ffn_config": {
            "ffn_hidden_size": HIDDEN,
            "ffn_act_fn": {"name": "gelu"},
            "moe_top_k": 2,
            "moe_normalize_expert_weights": 2.0,
        },
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_intermediate_size": 40},
    "lara_mini": {"layer_types": ["full_attention"] * 4},
    "lfm2_moe": LFM2,
    "qwen4_exp": QWEN4,
    "qwen4_exp_text": QWEN4,
    "laguna": {"moe_routed_scaling_factor": 2.5, "moe_router_logit_softcapping": 1.5},
    "qwen3_moe": {"mlp_only_layers": [2]},
    "step3p7": STEP,
}
VARIANTS = [
    ("axk2", {}),
    ("cohere2_moe", {"num_shared_experts": 0}),
    ("cohere2_moe", {"shared_expert_combination_strategy": "sum"}),
    ("dbrx", SETTINGS["dbrx"] | {"ffn_config": {"ffn_hidden_size": 24}}),
    ("deepseek_v2", {"mlp_bias": True}),
    ("deepseek_v3", {"n_shared_experts": 0}),
    ("ernie4_5_moe", {"use_bias": True}),
    ("glm5_next", {"hidden_act": "gelu", "swiglu_limit": 3.0}),
    ("hy_v4", {"hidden_act": "gelu", "swiglu_limit": 3.0}),
    ("lfm2_moe", LFM2 | {"use_expert_bias": False}),
    ("llama4_text", {"intermediate_size": HIDDEN, "interleave_moe_layer_step": 2}),
    ("minimax_m3_vl", {"swiglu_alpha": 0.5, "swiglu_limit": 3.0}),
    ("mixtral", {"hidden_act": "gelu"}),
    ("nemotron_h", {"mlp_bias": True}),
    ("qwen3_vl_moe", {"moe_intermediate_size": HIDDEN}),
    ("qwen3_vl_moe", {"moe_intermediate_size": HIDDEN // 2}),
    ("ernie4_5_moe", {"moe_norm_min": 1e-7}),
]


def needs_choices(block):
    """Whether the block's router is one that docs/models.md leaves to the caller."""
    gate = getattr(block, "gate", None)
    return (
        type(block).__name__.startswith(("Gemma", "DiffusionGemma", "Kolibri"))
        or getattr(block, "is_hash", False)
        or ("AXK2" in type(block).__name__ and gate.num_group is not None)
        or getattr(gate, "norm_min", 0) > 1e-12
    )


def run_block(block, x):
    """What the block returns, and the ids and weights that it gave its experts."""
    if "Gemma" in type(block).__name__:  # a whole layer, since Gemma has no block
        _, weights, ids = block.router(torch.randn_like(x))
        return block.experts(x, ids, weights), (ids, weights)
    told = []
    hook = block.experts.register_forward_pre_hook(lambda _, arguments: told.extend(arguments[1:]))
    token_ids = [torch.arange(len(x))[None]] if getattr(block, "is_hash", False) else []
    answer = block(x[None], *token_ids)
    hook.remove()
    return (answer[0] if isinstance(answer, tuple) else answer).reshape(x.shape), told


@torch.no_grad()
def assert_layers_match(model, folder):
    blocks = moe_blocks(model)
    assert blocks
    x = torch.randn(33, HIDDEN)
    for index in range(5):
        if index not in blocks:
            with pytest.raises(ValueError, match=f"layer {index} is (dense|out of range)"):
                moed.load_layer(folder, index)
            continue
        layer = moed.load_layer(folder, index)
        want, choices = run_block(blocks[index], x)
        assert bool(layer.needs_choices) == needs_choices(blocks[index])
        got = layer(x, *choices).x if layer.needs_choices else layer(x).x
        errors = (got - want).norm(dim=1) / want.norm(dim=1)
        assert errors.max() < 1e-4, f"layer {index}"


def check(model_type, settings, tmp_path):
    model = tiny_model(BUILT_AS.get(model_type, model_type), **settings)
    for published_names in (True, False):
        folder = tmp_path / f"published-{published_names}"
        save(model, folder, published_names)
        edit_config(folder, model_type=model_type)
        assert_layers_match(model, folder)


@pytest.mark.parametrize("model_type", sorted(set(moed.known_model_types()) - set(REFUSED)))
def test_a_layer_answers_as_in_transformers(model_type, tmp_path):
    check(model_type, SETTINGS.get(BUILT_AS.get(model_type, model_type), {}), tmp_path)


@pytest.mark.parametrize(("model_type", "settings"), VARIANTS, ids=str)
def test_settings_that_change_the_block_are_followed(model_type, settings, tmp_path):
    check(model_type, settings, tmp_path)


def test_gpt_oss_follows_its_limit_and_alpha(tmp_path):
    model = tiny_model("gpt_oss", swiglu_limit=3.0, swiglu_alpha=0.5)
    for block in moe_blocks(model).values():  # older transformers ignore these settings
        block.experts.limit, block.experts.alpha = 3.0, 0.5
    save(model, tmp_path)
    assert_layers_match(model, tmp_path)


@pytest.mark.parametrize(("model_type", "reason"), REFUSED.items())
def test_any_other_model_is_refused_by_name(model_type, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ValueError, match=f"cannot run a layer of {model_type}: .*{reason}"):
        moed.load_layer(tmp_path, 1)


@pytest.mark.parametrize(
    ("model_type", "settings", "words"),
    [
        ("nemotron_h", {"moe_latent_size": 16}, "moe_latent_size: is set"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act: is silu"),
        ("longcat_flash", {"router_bias": True}, "router.classifier.bias is part of"),
    ],
    ids=str,
)
def test_a_setting_that_forward_cannot_follow_is_refused(model_type, settings, words, tmp_path):
    model = tiny_model(model_type, **settings)
    save(model, tmp_path)
    with pytest.raises(ValueError, match=words):
        moed.load_layer(tmp_path, min(moe_blocks(model)))
