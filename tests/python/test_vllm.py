"""The plug-in inside vLLM. These tests need vLLM's build for the CPU, and take some minutes."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from layer_cases import model_of, tuned_copy
from safetensors.torch import load_file, save_file
from small_models import small_model
from tiny_models import edit_config

pytest_plugins = ["client_fixtures"]
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [{"prompt_token_ids": [*range(3, end)]} for end in (4, 11, 30)]
ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # for the function that counts the weights
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# vLLM's attention on the CPU takes no narrower heads.
WIDE = {"hidden_size": 128, "head_dim": 32}
FAMILIES = {
    "qwen2_moe": {},  # a gated shared expert
    "gpt_oss": {},  # biases, and a subclass of RoutedExperts
    "llama4_text": {},  # weights on the experts' input
    "glm4_moe": {  # a scaling factor beside a shared expert, and a dense layer
        "n_routed_experts": 8,
        "moe_intermediate_size": 64,
        "intermediate_size": 64,
        "routed_scaling_factor": 2.5,
        "num_hidden_layers": 3,
    },
}


def generate(model, servers=(), prompts=PROMPTS, environment=None, **arguments):
    defaults = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": model != GRANITE}
    limits = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    arguments = {"model": str(model), **defaults, **limits, **arguments}
    program = Path(__file__).with_name("vllm_generate.py")
    addresses = {"MOED_SERVERS": ",".join(server.unix for server in servers)}
    # Even an eager vLLM compiles some small functions, which would take most of a test's time.
    compiling = {"TORCH_COMPILE_DISABLE": "1"} if arguments["enforce_eager"] else {}
    ended = subprocess.run(
        [sys.executable, program, json.dumps(arguments), json.dumps(prompts)],
        env=os.environ | ENVIRONMENT | addresses | compiling | (environment or {}),
        capture_output=True,
        text=True,
        timeout=900,
    )
    if ended.returncode != 0:
        raise RuntimeError(ended.stdout + ended.stderr)
    (line,) = (each for each in ended.stdout.splitlines() if each.startswith("generated "))
    return json.loads(line.removeprefix("generated "))


@torch.no_grad()
def assert_as_in_transformers(report, folder, tolerance=5e-4, **arguments):
    assert report["expert_values"] == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **arguments).float()
    for prompt, tokens, got in zip(PROMPTS, report["tokens"], report["logprobs"], strict=True):
        logits = model(torch.tensor([prompt["prompt_token_ids"] + tokens[:-1]])).logits[0]
        want = logits[-len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens]
        assert (torch.tensor(got) - want).abs().mean() < tolerance


def saved(model_type, folder):
    small_model(model_type, **WIDE, **FAMILIES[model_type]).save_pretrained(folder)
    return folder


def test_granite_generates_the_same_text(serve_model):
    prompts = ["The three primary colours of light are", "def fibonacci(n):", "Paris is the"]
    plain = generate(GRANITE, prompts=prompts)
    ours = generate(GRANITE, [serve_model(GRANITE)], prompts)
    assert ours["texts"] == plain["texts"]
    assert ours["texts"][0] == " red, green, and blue. These are the primary colo"
    assert (ours["expert_values"], plain["expert_values"]) == (0, 24 * 32 * 3 * 512 * 1024)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_model_families_on_shards(model_type, serve_model, tmp_path):
    shards = [serve_model(saved(model_type, tmp_path), "--shard=0/2")]
    shards.append(serve_model(tmp_path, "--shard=1/2"))
    assert_as_in_transformers(generate(tmp_path, shards), tmp_path)


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(kind, serve_model, tmp_path):
    server = serve_model(saved("glm4_moe", tmp_path))
    processes = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    report = generate(tmp_path, [server], environment=processes, **{kind: 2})
    assert_as_in_transformers(report, tmp_path)


def test_compiles_after_a_run_without_the_plug_in_has_filled_the_cache(serve_model, tmp_path):
    folder = saved("qwen2_moe", tmp_path / "model")
    compiled = {"environment": {"VLLM_CACHE_ROOT": str(tmp_path)}, "enforce_eager": False}
    plain = generate(folder, **compiled)
    ours = generate(folder, [serve_model(folder)], **compiled)
    assert ours["tokens"] == plain["tokens"]
    assert_as_in_transformers(ours, folder)


def test_mxfp4(serve_model, tmp_path):
    folder = shutil.copytree(model_of("gpt-oss-mxfp4"), tmp_path / "model")
    edit_config(folder, head_dim=32, num_attention_heads=1, num_key_value_heads=1)
    tensors = load_file(folder / "model.safetensors")
    one_head = {name: each[:1] if "sinks" in name else each for name, each in tensors.items()}
    save_file(one_head, folder / "model.safetensors")
    report = generate(folder, [serve_model(folder)], dtype="bfloat16")
    dequantized = transformers.Mxfp4Config(dequantize=True)
    # transformers in BF16 is itself about 0.02 from its answer in F32.
    assert_as_in_transformers(report, folder, 0.05, quantization_config=dequantized)


def test_fp8(serve_model, tmp_path):
    model = small_model("qwen3_moe", **WIDE, moe_intermediate_size=128)
    for name, experts in model.named_parameters():
        if ".experts." in name:
            experts.data = (experts.data * 64).to(torch.float8_e4m3fn).float() / 64
    for copy in ("plain", "fp8"):
        model.save_pretrained(tmp_path / copy)
    tensors = load_file(tmp_path / "fp8/model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 64)
    save_file(tensors, tmp_path / "fp8/model.safetensors")
    # vLLM has no FP8 kernel for most CPUs, so its own matrices stay as they are.
    others = [name.removesuffix(".weight") for name in tensors if ".experts." not in name]
    settings = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    settings |= {"quant_method": "fp8", "modules_to_not_convert": others}
    edit_config(tmp_path / "fp8", quantization_config=settings)
    report = generate(tmp_path / "fp8", [serve_model(tmp_path / "fp8")], dtype="float16")
    assert_as_in_transformers(report, tmp_path / "plain", 0.05)


def test_a_draft_model_keeps_its_own_experts(serve_model, tmp_path):
    target, draft = saved("qwen2_moe", tmp_path / "target"), saved("qwen2_moe", tmp_path / "draft")
    speculation = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    report = generate(target, [serve_model(target)], speculative_config=speculation)
    assert_as_in_transformers(report, target)


def test_refuses_a_fine_tune(serve_model, tmp_path):
    with pytest.raises(RuntimeError, match="holds another checkpoint"):
        generate(model_of("granite"), [serve_model(tuned_copy("granite", tmp_path))])


def test_a_checkpoint_in_int4(serve_model, tmp_path):
    plain, packed = saved("qwen2_moe", tmp_path / "plain"), tmp_path / "packed"
    shutil.copytree(plain, packed)
    values = load_file(plain / "model.safetensors")
    stored = dict(values)
    for name in [name for name in values if ".experts." in name]:
        groups = stored.pop(name).unflatten(1, (-1, 32))
        scales = groups.abs().amax(-1, keepdim=True) / 7
        codes = (groups / scales).round()
        values[name] = (codes * scales).flatten(1)
        nibbles = (codes + 8).flatten(1).to(torch.uint8)
        stored[f"{name}_packed"] = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
        stored[f"{name}_scale"] = scales[..., 0].contiguous()
        stored[f"{name}_shape"] = torch.tensor(nibbles.shape)
    save_file(values, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    kimi_like = json.loads((model_of("deepseek-v3-int4") / "config.json").read_text())
    quantization = kimi_like["quantization_config"]
    quantization["ignore"].append("re:.*shared_expert.*")
    edit_config(packed, quantization_config=quantization)
    assert_as_in_transformers(generate(packed, [serve_model(packed)]), plain)
