"""What can be tested of the vLLM plug-in without vLLM. test_vllm.py has the rest."""

import importlib.metadata
import sys
from types import SimpleNamespace as Bag

import pytest
from layer_cases import model_of, tokens_of
from served import assert_same_bits

import moed
from moed.torch._served import served_layers
from moed.vllm._layers import check_all_replaced, find_layer, run_share
from moed.vllm._settings import adapt, client_from_environment

pytest_plugins = ["client_fixtures"]


def config_with(path="", value=None):
    config = Bag(
        model_config=Bag(runner_type="generate", model="m", hf_config_path=None, hf_overrides={}),
        parallel_config=Bag(
            enable_expert_parallel=False,
            enable_eplb=False,
            data_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
        compilation_config=Bag(cudagraph_mode=None),
        load_config=Bag(load_format="auto"),
        lora_config=None,
        weight_transfer_config=None,
        additional_config={"own": 1},
    )
    section, _, name = path.rpartition(".")
    setattr(getattr(config, section, config), name, value)
    return config


@pytest.fixture
def layers(serve_model):
    client = moed.Client(serve_model(model_of("deepseek-v3-fp8")).unix)
    return served_layers(client, model_of("deepseek-v3-fp8"), client.get_infos())


def test_the_entry_point_leaves_vllm_alone_without_servers(monkeypatch):
    (plug_in,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="moed")
    monkeypatch.setitem(sys.modules, "vllm.config", None)  # so that importing it fails
    monkeypatch.setenv("MOED_SERVERS", " ")
    plug_in.load()()
    monkeypatch.setenv("MOED_SERVERS", "127.0.0.1:50051")
    with pytest.raises(ImportError, match="vllm"):
        plug_in.load()()


def test_turns_graphs_off_and_changes_the_compile_caches_key():
    config = config_with("model_config.hf_overrides", {"text_config": {"rope_parameters": {}}})
    for _ in range(2):  # as for a copy of a config
        adapt(config, "NONE")
        assert config.compilation_config.cudagraph_mode == "NONE"
        assert config.load_config.load_format == "moed"
        assert config.additional_config == {"own": 1, "moed": moed.__version__}


@pytest.mark.parametrize(
    ("path", "value", "flag"),
    [
        ("compilation_config.cudagraph_mode", "PIECEWISE", "cudagraph_mode"),
        ("load_config.load_format", "dummy", "--load-format"),
        ("lora_config", Bag(), "--enable-lora"),
        ("weight_transfer_config", Bag(), "--weight-transfer-config"),
        ("parallel_config.enable_expert_parallel", True, "--enable-expert-parallel"),
        ("parallel_config.data_parallel_size", 2, "--data-parallel-size"),
        ("parallel_config.prefill_context_parallel_size", 2, "--prefill-context-parallel-size"),
        ("model_config.hf_config_path", "other", "--hf-config-path"),
        ("model_config.hf_overrides", print, "--hf-overrides"),
        ("model_config.hf_overrides", {"text_config": {"hidden_act": "gelu"}}, ".* hidden_act"),
    ],
)
def test_refuses_what_the_servers_would_ignore(path, value, flag):
    with pytest.raises(ValueError, match=f"^{flag}: cannot go with MOED_SERVERS"):
        adapt(config_with(path, value), "NONE")


def test_the_client_takes_its_options_from_the_environment(start_server, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("secret")
    monkeypatch.setenv("MOED_SERVERS", start_server(f"--token-file={tmp_path}/token").tcp)
    monkeypatch.setenv("MOED_CLIENT_OPTIONS", f'{{"token_file": "{tmp_path}/token"}}')
    assert client_from_environment().get_info()["server_id"]
    for bad in ("timeout=3", "[3]", '{"time_out": 3}'):
        monkeypatch.setenv("MOED_CLIENT_OPTIONS", bad)
        with pytest.raises(ValueError, match=r"^MOED_CLIENT_OPTIONS: "):
            client_from_environment()


def test_only_a_like_layer_is_replaced(layers):
    def experts(name="language_model.model.layers.1.mlp.experts", fused=0, inner=256):
        sizes = Bag(num_experts=8, hidden_dim=256, intermediate_size=inner)
        manager = Bag(num_fused_shared_experts=fused)
        return Bag(layer_name=name, moe_config=sizes, expert_map_manager=manager)

    assert find_layer(experts(), layers) is layers[1]
    assert find_layer(experts("visual.blocks.1.mlp.experts"), layers) is None
    for unlike, words in [
        (experts("model.layers.0.mlp.experts"), "none of the servers' MoE layers"),
        (experts(fused=1), "shared expert fused"),
        (experts(inner=128), "has inner_size 128 in vLLM, but 256"),
    ]:
        with pytest.raises(ValueError, match=words):
            find_layer(unlike, layers)
    for replaced in ([], [1, 1]):
        with pytest.raises(ValueError, match="cannot stand in"):
            check_all_replaced(object(), replaced, layers)


@pytest.mark.parametrize("tokens", [1, 7])
def test_the_ranks_terms_add_up_to_the_routed_experts(layers, tokens):
    x, local = (
        tokens_of("deepseek-v3-fp8")[:tokens],
        moed.load_layer(model_of("deepseek-v3-fp8"), 1),
    )
    want = local(x, routed_only=True, want=["x", "ids", "weights"])
    for ranks in (1, 3):
        terms = [run_share(layers[1], x, want.ids, want.weights, i, ranks) for i in range(ranks)]
        assert_same_bits(sum(terms), want.x)
