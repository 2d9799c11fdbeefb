"""Models from load_remote answer as those of plain transformers do."""

import copy
import gc
import subprocess
import sys
import threading

import huggingface_hub
import pytest
import torch
import transformers
from layer_cases import model_of, relative_error
from served import PROGRAM
from small_models import MODELS, SMALL, small_model
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moed.torch
from moed.client import ServerError
from moed.torch._remote_blocks import Remote, RemoteBlock

pytest_plugins = ["client_fixtures"]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = torch.arange(3, 27).view(2, 12)
# Their blocks do more than Forward does, so only the routed experts are on the server.
KEEP_THEIR_ROUTERS = {"gemma4_text"}


def plain_model(folder, **arguments):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **arguments)


def config_of(case, keep_routers):
    config = transformers.AutoConfig.from_pretrained(model_of(case))
    config.output_router_logits = keep_routers
    return config


def remotes_of(model, kind=Remote):
    return {name: each for name, each in model.named_modules() if isinstance(each, kind)}


@pytest.fixture
def mixtral(serve_model):
    return serve_model(model_of("mixtral")).unix


@pytest.mark.parametrize("model_type", MODELS)
@torch.no_grad()
def test_same_blocks_logits_and_tokens(model_type, serve_model, tmp_path, device):
    small_model(model_type).save_pretrained(tmp_path)
    server = serve_model(tmp_path, device=device.type)
    ours, loading = moed.torch.load_remote(tmp_path, server.unix, output_loading_info=True)
    ours, plain, tokens = ours.to(device), plain_model(tmp_path).to(device), TOKENS.to(device)
    assert not any(loading.values()), loading
    assert not [name for name in ours.state_dict() if ".experts." in name]
    assert bool(remotes_of(ours, RemoteBlock)) == (model_type not in KEEP_THEIR_ROUTERS)

    x = torch.randn(2, 5, SMALL["hidden_size"], device=device)
    for name, block in remotes_of(ours, RemoteBlock).items():
        torch.testing.assert_close(block(x), plain.get_submodule(name)(x), rtol=1e-3, atol=1e-3)
    assert relative_error(ours(tokens).logits, plain(tokens).logits) < 1e-3
    greedy = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(ours.generate(tokens, **greedy), plain.generate(tokens, **greedy))


@pytest.mark.parametrize("case", ["deepseek-v3-fp8", "gpt-oss-mxfp4"])
@pytest.mark.parametrize("keep_routers", [False, True])
def test_quantized_checkpoints(case, keep_routers, serve_model):
    arguments = {"dtype": torch.bfloat16, "config": config_of(case, keep_routers)}
    if "fp8" in case:
        arguments["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    ours = moed.torch.load_remote(model_of(case), serve_model(model_of(case)).unix, **arguments)
    arguments.setdefault("quantization_config", transformers.Mxfp4Config(dequantize=True))
    plain = plain_model(model_of(case), **arguments)
    assert not [name for name in ours.state_dict() if ".experts." in name]
    assert relative_error(ours(TOKENS).logits, plain(TOKENS).logits) < 7e-2


def test_the_fp8_quantizer_leaves_remote_experts_in_place(serve_model, monkeypatch):
    # Without a GPU, this check would make it dequantize, and so replace no module.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    folder, config = model_of("deepseek-v3-fp8"), config_of("deepseek-v3-fp8", keep_routers=True)
    model = moed.torch.load_remote(folder, serve_model(folder).unix, config=config)
    block = model.model.layers[1].mlp
    assert block.shared_experts.up_proj.weight.dtype == torch.float8_e4m3fn
    assert isinstance(block.experts, Remote)


def test_never_materializes_an_expert(mixtral, monkeypatch):
    loading, shapes = transformers.core_model_loading, []
    materialize = loading.spawn_materialize

    def counted(pool, tensor, *arguments, **keywords):
        shapes.append(tensor.get_shape())
        return materialize(pool, tensor, *arguments, **keywords)

    monkeypatch.setattr(loading, "spawn_materialize", counted)
    model = moed.torch.load_remote(model_of("mixtral"), mixtral)
    assert sorted(shapes) == sorted(list(tensor.shape) for tensor in model.state_dict().values())
    assert not any("mlp" in name for name in model.state_dict())


def test_servers_split_the_layers_and_stand_in_for_each_other(serve_model, mixtral):
    folder = model_of("mixtral")
    want = moed.torch.load_remote(folder, moed.Client(mixtral))(TOKENS).logits
    servers = [serve_model(folder, f"--layers={span}") for span in ("0-0", "1-1", "1-1")]
    model = moed.torch.load_remote(folder, [server.unix for server in servers])
    assert torch.equal(model(TOKENS).logits, want)
    servers[1].stop()
    assert torch.equal(copy.deepcopy(model)(TOKENS).logits, want)
    with pytest.raises(ValueError, match=r"none runs the MoE layers \[1\]"):
        moed.torch.load_remote(folder, [servers[0].unix, servers[1].unix])


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma4_text", "gpt_oss"])
def test_shards_give_the_logits_of_one_server(model_type, serve_model, tmp_path):
    small_model(model_type).save_pretrained(tmp_path)
    want = moed.torch.load_remote(tmp_path, serve_model(tmp_path).unix)(TOKENS).logits
    shards = [serve_model(tmp_path, f"--shard={i}/3").tcp for i in range(3)]
    for servers in (shards, "ipv4:" + ",".join(shards)):
        assert relative_error(moed.torch.load_remote(tmp_path, servers)(TOKENS).logits, want) < 1e-5
    with pytest.raises(ValueError, match=r"^servers: .*no server holds its shard 1/3"):
        moed.torch.load_remote(tmp_path, shards[::2])


def test_a_batch_that_is_too_large_for_one_message(serve_model, mixtral):
    tokens = torch.randint(32, (8, 64))
    small = serve_model(model_of("mixtral"), "--max-message-bytes=65536").unix
    got, want = (
        moed.torch.load_remote(model_of("mixtral"), each, dtype=torch.float32)(tokens).logits
        for each in (small, mixtral)
    )
    assert relative_error(got, want) < 1e-2


def test_refuses_other_weights_now_and_later(serve_model, start_server, tmp_path):
    small_model("mixtral").save_pretrained(tmp_path / "base")
    small_model("mixtral").save_pretrained(tmp_path / "tuned")
    server = serve_model(tmp_path / "base")
    with pytest.raises(ValueError, match="holds another checkpoint"):
        moed.torch.load_remote(tmp_path / "tuned", server.unix)
    with pytest.raises(ValueError, match="without --model"):
        moed.torch.load_remote(tmp_path / "base", [server.unix, start_server().unix])

    client = moed.Client(server.unix, wait_for_server=True)
    model = moed.torch.load_remote(tmp_path / "base", client)
    server.stop()
    (tmp_path / "base").rename(tmp_path / "old")
    (tmp_path / "tuned").rename(tmp_path / "base")
    server.start()
    with pytest.raises(ServerError, match=r"^fingerprint: "):
        model(TOKENS)


def test_refuses_settings_that_the_servers_would_ignore(mixtral):
    with pytest.raises(ValueError, match=r"^num_experts_per_tok: is 3"):
        moed.torch.load_remote(model_of("mixtral"), mixtral, num_experts_per_tok=3)
    model = moed.torch.load_remote(
        model_of("mixtral"), mixtral, attn_implementation="eager", use_cache=False
    )
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)


def test_router_logits_need_local_routers(mixtral):
    folder, arguments = model_of("mixtral"), {"dtype": torch.float32, "output_router_logits": True}
    with pytest.raises(ValueError, match=r"^output_router_logits: "):
        moed.torch.load_remote(folder, mixtral)(TOKENS, output_router_logits=True)
    got = moed.torch.load_remote(folder, mixtral, **arguments)(TOKENS).router_logits
    want = plain_model(folder, **arguments)(TOKENS).router_logits
    assert relative_error(torch.stack(got), torch.stack(want)) < 1e-2


def test_refuses_gradients_and_saving(mixtral, tmp_path):
    model = moed.torch.load_remote(model_of("mixtral"), mixtral)
    assert not model(TOKENS).logits.requires_grad
    with pytest.raises(ValueError, match="would lack them"):
        model.save_pretrained(tmp_path)
    model.model.layers[0].self_attn.requires_grad_()
    with pytest.raises(ValueError, match=r"^x: requires grad"):
        model(TOKENS)


def test_granite(serve_model):
    try:
        patterns = ["*.json", "model*.safetensors"]
        folder = huggingface_hub.snapshot_download(GRANITE, allow_patterns=patterns)
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The three primary colours of light are", return_tensors="pt").input_ids

    server = serve_model(GRANITE)
    model = moed.torch.load_remote(GRANITE, server.unix, dtype=torch.float32)
    tokens = model.generate(prompt, max_new_tokens=12, do_sample=False)
    text = tokenizer.decode(tokens[0, prompt.shape[1] :])
    assert text == " red, green, and blue. These are the primary colo"
    ours = model(tokens).logits
    del model
    server.stop()

    shards = [serve_model(GRANITE, f"--shard={i}/3") for i in range(3)]  # 11, 11 and 10 experts
    model = moed.torch.load_remote(GRANITE, [each.unix for each in shards], dtype=torch.float32)
    assert torch.equal(model.generate(prompt, max_new_tokens=12, do_sample=False), tokens)
    del model
    for shard in shards:
        shard.stop()

    with torch.no_grad():
        plain = plain_model(folder, dtype=torch.bfloat16)
        in_bf16 = plain(tokens).logits
        # One layer at a time, which spares the 5 GB of the whole model in F32.
        plain = plain_model(folder, dtype=torch.bfloat16)
        for module in (plain.model.embed_tokens, plain.model.norm, plain.lm_head):
            module.float()
        for layer in plain.model.layers:
            layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
            layer.register_forward_hook(lambda layer, *_: layer.to("meta") and None)
        in_f32 = plain(tokens).logits
    assert in_f32.dtype == torch.float32
    assert relative_error(ours, in_f32) <= relative_error(in_bf16, in_f32)


def test_the_demo_generates_the_same_tokens_both_ways(repository):
    command = [sys.executable, repository / "scripts/demo_model.py", f"--server={PROGRAM}"]
    command += [f"--model={model_of('granite')}", "--dtype=float32", "--tokens=4"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    remote, plain = (line for line in printed.splitlines() if line.startswith("token ids"))
    assert remote == plain


def test_a_model_beside_a_cpu_server_keeps_an_idle_team_while_it_lives(serve_model):
    def teams():
        return {each for each in threading.enumerate() if each.name == "moed-idle-team"}

    before = teams()
    model = moed.torch.load_remote(model_of("granite"), serve_model(model_of("granite")).unix)
    (team,) = teams() - before
    assert team.is_alive()
    del model
    gc.collect()
    team.join(30)
    assert not team.is_alive()
