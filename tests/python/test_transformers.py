"""transformers' models give the same answers with moed as without."""

import copy
import functools
import importlib
import json
import pickle

import plain_moe
import pytest
import torch
import transformers
from layer_cases import relative_error
from plain_moe import assert_same_with_gradients
from small_models import MODELS, SMALL, small_model
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import moed.torch
from moed.torch._fused import CLAMPED_GATES
from moed.torch._routers import KINDS


@pytest.fixture
def calls(monkeypatch):
    """The ops that ran, so that a model that ignored moed cannot pass."""
    ops, try_run = set(), moed._native.try_run
    monkeypatch.setattr(
        moed._native, "try_run", lambda op, *rest: ops.add(op) or try_run(op, *rest)
    )
    return ops


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_moe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("swaps_routers", [False, True])
def test_same_logits_tokens_and_gradients(model_type, swaps_routers, device, calls):
    plain = small_model(model_type).to(device)
    if swaps_routers:
        ours = copy.deepcopy(plain)
        assert len(moed.torch.patch_model(ours)) == 2
    else:
        ours = small_model(model_type, experts="moed").to(device)
    ours.load_state_dict(plain.state_dict())
    tokens = torch.randint(SMALL["vocab_size"], (2, 12), device=device)

    def answers(model):
        output = model(tokens, labels=tokens, output_router_logits=True)
        output.loss.backward()
        return {
            "logits": output.logits,
            "loss": output.loss,
            "tokens": model.eval().generate(tokens, max_new_tokens=8, do_sample=False),
            **{name: parameter.grad for name, parameter in model.named_parameters()},
        }

    want = answers(plain)
    assert not calls
    torch.testing.assert_close(answers(ours), want, rtol=1e-4, atol=5e-5)
    assert {"experts", "permute", "unpermute_gradient"} <= calls
    assert ("route_gradient" in calls) == swaps_routers


def test_a_patched_block_compiles_and_copies(device):
    model = small_model("qwen3_moe").to(device, torch.bfloat16)
    moed.torch.patch_model(model)
    block = copy.deepcopy(model).model.layers[0].mlp
    x = torch.randn(1, 9, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_same_with_gradients([compiled(x)], [block(x)], [x, *block.parameters()])


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_experts_skip_ids_of_other_ranks(model_type, device):
    experts = small_model(model_type, experts="moed").model.layers[0].mlp.experts.to(device)
    x = torch.randn(9, 64, device=device, requires_grad=True)
    ids = plain_moe.random_ids(9, 16, 3, device).clamp(max=8)
    weights = torch.rand(9, 3, device=device)
    got = experts(x, ids, weights)
    experts.config._experts_implementation = "eager"
    want = experts(x, ids % 8, weights * (ids < 8))
    assert_same_with_gradients([got], [want], [x, *experts.parameters()], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", sorted(MODELS.keys() - {"llama4_text"}))
@torch.no_grad()
def test_inference_takes_the_fused_op(model_type, device, calls):
    model = small_model(model_type).eval().to(device)
    tokens = torch.randint(SMALL["vocab_size"], (2, 12), device=device)
    want = model(tokens).logits
    model.set_experts_implementation("moed")
    assert relative_error(model(tokens).logits, want) < 1e-3
    assert calls == {"experts"}


def experts_of(model_type, name, **settings):
    """A family's experts alone, with weights that are large enough to reach any limit."""
    config = transformers.AutoConfig.for_model(model_type).get_text_config()
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    counts = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
    config.update(sizes | counts | settings)
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    experts = getattr(module, name)(config).requires_grad_(False)
    for tensor in experts.parameters():
        tensor.normal_()
    return experts


def compare_with_eager(experts, tolerance=1e-3):
    given = torch.randn(9, 128), plain_moe.random_ids(9, 4, 2, "cpu"), torch.rand(9, 2)
    experts.config._experts_implementation = "eager"
    want = experts(*given)
    experts.config._experts_implementation = "moed"
    assert relative_error(experts(*given), want) < tolerance


CLAMPING_FAMILIES = {
    "DeepseekV4Experts": "deepseek_v4",
    "Glm5NextTextExperts": "glm5_next",
    "HYV4Experts": "hy_v4",
    "GptOssExperts": "gpt_oss",
    "OpenAIPrivacyFilterExperts": "openai_privacy_filter",
    "MiniMaxM3VLExperts": "minimax_m3_vl",
}


@pytest.mark.parametrize("name", CLAMPED_GATES)
def test_known_gates_are_fused(name, calls):
    compare_with_eager(experts_of(CLAMPING_FAMILIES[name], name))
    assert calls == {"experts"}


@pytest.mark.parametrize("activation", ["swish", "gelu", "gelu_new", "relu", "quick_gelu"])
def test_only_known_activations_are_fused(activation, calls):
    compare_with_eager(experts_of("mixtral", "MixtralExperts", hidden_act=activation))
    assert ("experts" in calls) == (activation not in ("relu", "quick_gelu"))


@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_gate_of_ones_own_is_kept(on_the_class, calls, monkeypatch):
    experts = experts_of("deepseek_v4", "DeepseekV4Experts")
    owner = type(experts) if on_the_class else experts
    monkeypatch.setattr(owner, "_apply_gate", lambda *given: given[-1][:, ::2].tanh())
    compare_with_eager(experts)
    assert calls == {"permute", "unpermute"}


def test_what_fits_no_path_runs_the_modules_own_code(calls):
    experts = experts_of("mixtral", "MixtralExperts")
    experts.has_post_expert_norm = True
    compare_with_eager(experts, tolerance=1e-12)
    odd = experts_of("mixtral", "MixtralExperts", intermediate_size=46).requires_grad_()
    compare_with_eager(odd, tolerance=1e-12)
    assert not calls


def test_fp8_experts_are_fused(device, calls):
    model = small_model("qwen3_moe", hidden_size=128, moe_intermediate_size=128).to(device)
    wide = model.model.layers[0].mlp.experts.requires_grad_(False)
    replace_with_fp8_linear(model, quantization_config=transformers.FineGrainedFP8Config())
    narrow = model.model.layers[0].mlp.experts.to_empty(device=device).requires_grad_(False)
    for name in ("gate_up_proj", "down_proj"):
        values = getattr(narrow, name).copy_(getattr(wide, name))
        scales = getattr(narrow, f"{name}_scale_inv").uniform_(0.1, 1)
        getattr(wide, name).copy_(values.float() * scales.repeat_interleave(128, dim=1))
    x, weights = torch.randn(9, 128, device=device), torch.rand(9, 3, device=device)
    ids = plain_moe.random_ids(9, 16, 3, device)
    want = wide(x, ids, weights)
    model.config._experts_implementation = "moed"
    assert relative_error(narrow(x, ids, weights), want) < 7e-2
    assert calls == {"experts"}


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_fused_experts_compile(model_type, device):
    block = small_model(model_type, experts="moed").model.layers[0].mlp.to(device)
    x = torch.randn(1, 9, 64, device=device)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), block(x), rtol=0, atol=0)


@torch.no_grad()
def test_patched_layers_share_compiled_code_and_follow_their_top_k():
    plain = small_model("qwen3_moe")
    ours, tokens, graphs = copy.deepcopy(plain), torch.arange(12)[None], []
    moed.torch.patch_model(ours)
    for model in (plain, ours):
        for layer in model.model.layers:
            layer.mlp.gate.top_k = 5
    want = plain(tokens).logits
    assert relative_error(pickle.loads(pickle.dumps(ours))(tokens).logits, want) < 1e-4

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.mlp.compile(backend=backend, fullgraph=True)
    assert relative_error(ours(tokens).logits, want) < 1e-4
    assert len(graphs) == 1


def test_a_router_that_other_code_has_wrapped_is_left_alone():
    model = small_model("mixtral")
    router = model.model.layers[0].mlp.gate
    router.forward = wrapped = functools.partial(router.forward)
    assert moed.torch.patch_model(model) == ["model.layers.1.mlp.gate"]
    assert router.forward is wrapped


def test_leaves_a_model_without_known_routers_alone():
    with pytest.raises(ValueError, match="Linear has no router"):
        moed.torch.patch_model(torch.nn.Linear(2, 2))


def routers_of(case):
    """The known router classes of a case's model, each built from the case's config."""
    settings = json.loads((case / "config.json").read_text())
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        return
    config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
    module = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    for name in sorted(KINDS.keys() & vars(module).keys()):
        if ("Talker" in name) != ("talker" in case.name):
            continue
        settings = config_class.get_config_dict(case)[0]
        settings.pop("mamba_d_head", None)  # it does not fit the case's small hidden size
        config = config_class.from_dict(settings)
        config = getattr(config, "thinker_config", config).get_text_config()
        config.hidden_size = 16
        holder = torch.nn.Module()
        holder.config = config
        holder.router = getattr(module, name)(config, *[0] * (name == "HunYuanMoEV1Gate"))
        yield holder


def by_expert(outputs):
    """A router's logits, and its weights as a dense table, since the slots' order is free."""
    logits, weights, ids = outputs if outputs[0].is_floating_point() else outputs[::-1]
    return logits, weights.new_zeros(logits.shape).scatter(1, ids, weights)


@torch.no_grad()
def test_every_known_router_class_answers_as_before(repository):
    seen = set()
    for case in sorted((repository / "tests" / "cases" / "routers").iterdir()):
        for holder in routers_of(case):
            router = holder.router
            name = type(router).__name__
            seen.add(name)
            for key, tensor in router.state_dict().items():
                tensor.uniform_(0, 0.1) if "bias" in key else tensor.normal_(std=0.3)
            inputs = [torch.randn(1, 5, 16) if name.startswith("Afmoe") else torch.randn(5, 16)]
            if router.forward.__code__.co_argcount == 3:
                biased = getattr(router, "use_expert_bias", True)
                inputs.append(torch.rand(holder.config.num_experts) / 10 if biased else None)
            in_bf16 = [inputs[0].bfloat16(), *inputs[1:]]
            want, want_bf16 = router(*inputs), copy.deepcopy(router).bfloat16()(*in_bf16)

            assert moed.torch.patch_model(holder) == ["router"]
            torch.testing.assert_close(by_expert(router(*inputs)), by_expert(want), msg=name)
            got_bf16 = router.bfloat16()(*in_bf16)
            assert [t.dtype for t in got_bf16] == [t.dtype for t in want_bf16], name
    assert seen == KINDS.keys()
