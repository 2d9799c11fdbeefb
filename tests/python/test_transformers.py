"""transformers' models give the same answers with moed as without."""

import copy
import importlib
import inspect

import plain_moe
import pytest
import torch
import transformers
from layer_cases import relative_error
from plain_moe import assert_same_with_gradients
from small_models import MODELS, SMALL, small_model
from tiny_models import default_config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import moed.torch
from moed.torch._fused import CLAMPED_GATES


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
    config = default_config(model_type).get_text_config()
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    counts = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
    config.update(sizes | counts | settings)
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    experts_class = getattr(module, name)
    layer = [0] if "layer_idx" in inspect.signature(experts_class).parameters else []
    experts = experts_class(config, *layer).requires_grad_(False)
    if not hasattr(experts, "has_gate"):
        pytest.skip(f"transformers {transformers.__version__} gives {name} no implementations")
    for tensor in experts.parameters():
        tensor.normal_()
    return experts


def compare_with_eager(experts, tolerance=1e-3):
    given = torch.randn(9, 128), plain_moe.random_ids(9, 4, 2, "cpu"), torch.rand(9, 2)
    experts.config._experts_implementation = "eager"
    want = experts(*given)
    experts.config._experts_implementation = "moed"
    assert relative_error(experts(*given), want) < tolerance


FAMILIES = {
    "DeepseekV4Experts": "deepseek_v4",
    "Glm5NextTextExperts": "glm5_next",
    "HYV4Experts": "hy_v4",
    "HYV4VLExperts": "hy_v4_vl",
    "BailingHybridExperts": "bailing_hybrid",
    "Step3p7Experts": "step3p7",
    "BeamExperts": "beam",
    "GptOssExperts": "gpt_oss",
    "OpenAIPrivacyFilterExperts": "openai_privacy_filter",
    "MiniMaxM3VLExperts": "minimax_m3_vl",
}


@pytest.mark.parametrize("name", [*CLAMPED_GATES, "BeamExperts"])
def test_known_gates_are_fused(name, calls):
    experts = experts_of(FAMILIES[name], name)
    compare_with_eager(experts)
    experts.limit = 2.0
    compare_with_eager(experts)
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


def compare_in_training(experts, device, dtype, tolerance):
    """Against the module's own loop in F32. The id 4 is another rank's."""
    experts.to(device, dtype).requires_grad_()
    x, weights = (torch.randn(33, n).to(device, dtype).requires_grad_() for n in (128, 2))
    ids = plain_moe.random_ids(33, 5, 2, device)
    plain = copy.deepcopy(experts).float()
    experts.config._experts_implementation, plain.config._experts_implementation = "moed", "eager"
    want = plain(x.float(), ids % 4, weights.float() * (ids < 4))
    grad = torch.randn_like(x)
    with plain_moe.never_waiting(device):
        got = experts(x, ids, weights)
        gots = torch.autograd.grad(got, [x, *experts.parameters()], grad)
    wants = torch.autograd.grad(want, [x, *plain.parameters()], grad.float())
    for ours, theirs in zip([got, *gots], [want, *wants], strict=True):
        assert (ours.float() - theirs).norm() < tolerance * theirs.float().norm()


@pytest.mark.parametrize("inner", [128, 46])  # PyTorch's grouped GEMM does not take the second
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_training_never_waits_for_the_gpu(inner, dtype, device, calls):
    experts = experts_of("mixtral", "MixtralExperts", intermediate_size=inner)
    for tensor in experts.parameters():
        tensor /= 10
    compare_in_training(experts, device, dtype, 1e-4 if dtype == torch.float32 else 2e-2)
    assert "permute" in calls


@pytest.mark.parametrize(
    ("model_type", "name"), [("ergo", "ErgoExperts"), ("muse_spark", "MuseSparkExperts")]
)
def test_a_norm_after_each_expert_is_applied(model_type, name, device, calls):
    experts = experts_of(model_type, name, moe_hidden_size=128)
    compare_with_eager(experts)
    compare_in_training(experts, device, torch.float32, 1e-3)
    assert "permute" in calls


def test_a_busy_experts_bias_gradient_is_not_summed_in_bf16(device):
    experts = small_model("gpt_oss", experts="moed").model.layers[0].mlp.experts
    x, weights = (torch.full((2048, n), 0.5).to(device, torch.bfloat16) for n in (64, 1))
    experts.to(x)(
        x, torch.zeros(2048, 1, dtype=torch.int64, device=device), weights
    ).sum().backward()
    assert experts.down_proj_bias.grad[:, 0].tolist() == [1024] + [0] * 7


@pytest.mark.parametrize("trains", [False, True])
def test_autocast_multiplies_in_its_dtype(trains, device):
    experts = small_model("mixtral", experts="moed").model.layers[0].mlp.experts.to(device)
    x, weights = torch.randn(9, 64, device=device), torch.rand(9, 2, device=device)
    ids = plain_moe.random_ids(9, 8, 2, device)
    with torch.set_grad_enabled(trains):
        with torch.autocast(device.type, torch.bfloat16):
            got = experts(x, ids, weights)
        want = copy.deepcopy(experts).bfloat16()(x.bfloat16(), ids, weights)
    torch.testing.assert_close(got, want.float(), rtol=0, atol=0)


def test_training_compiles_in_f32(device):
    experts = small_model("gpt_oss", experts="moed").model.layers[0].mlp.experts.to(device)
    x = torch.randn(19, 64, device=device, requires_grad=True)
    given = x, plain_moe.random_ids(19, 8, 2, device), torch.rand(19, 2, device=device)
    got = torch.compile(experts, fullgraph=True, backend="aot_eager")(*given)
    inputs = [x, *experts.parameters()]
    assert_same_with_gradients([got], [experts(*given)], inputs, rtol=1e-4, atol=1e-4)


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
    assert relative_error(narrow(x.requires_grad_(), ids, weights), want) < 1e-4
    assert "permute" in calls


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_fused_experts_compile(model_type, device):
    block = small_model(model_type, experts="moed").model.layers[0].mlp.to(device)
    x = torch.randn(1, 9, 64, device=device)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), block(x), rtol=0, atol=0)
