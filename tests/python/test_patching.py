"""patch_model swaps what it says, changes no answer, and never does nothing in silence."""

import copy
import functools
import importlib
import inspect
import pickle
import re
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from layer_cases import relative_error
from small_models import small_model
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import moed.torch
from moed.torch._routers import FORWARDS

TOKENS = torch.arange(12)[None]
# Away from the defaults, which could hide a rule. Each is set where a router has it.
SETTINGS = [
    {"top_k": 3, "num_group": 4, "topk_group": 2, "norm_topk_prob": True},
    {"top_k": 2, "num_group": 1, "topk_group": 1, "norm_topk_prob": False},
]
SETTINGS[0] |= {"topk_method": "group_limited_greedy", "expert_selection_fn": "softmax"}
SETTINGS[1] |= {"topk_method": "greedy", "expert_selection_fn": "sigmoid", "use_expert_bias": False}
SCALES = dict.fromkeys(["routed_scaling_factor", "route_scale", "router_scaling_factor"], 1.75)


class AnyConfig:
    """Has whatever a router reads."""

    scoring_func = "sqrtsoftplus"

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return 16


@functools.cache
def modules_by_class():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return {
        name: f"transformers.models.{path.parent.name}.{path.stem}"
        for path in sources
        for name in re.findall(r"\nclass (\w+(?:Router|Gate))\(", path.read_text())
    }


def by_expert(outputs):
    """A router's logits, and its weights as a dense table, since the slots' order is free."""
    logits, weights, ids = outputs if outputs[0].is_floating_point() else outputs[::-1]
    return logits, weights.new_zeros(logits.shape).scatter(1, ids, weights)


@pytest.mark.parametrize("name", sorted(FORWARDS))
@torch.no_grad()
def test_a_router_answers_as_before_and_follows_later_settings(name, device):
    if name not in modules_by_class():
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    own = getattr(importlib.import_module(modules_by_class()[name]), name)(AnyConfig()).to(device)
    for key, tensor in own.state_dict().items():
        tensor.uniform_(0, 0.1) if "bias" in key else tensor.normal_(std=0.3)
    ours = copy.deepcopy(own)
    assert moed.torch.patch_model(torch.nn.Sequential(ours)) == ["0"]

    x = torch.randn((1, 5, 16) if name.startswith("Afmoe") else (5, 16), device=device)
    _, *others = inspect.signature(own.forward).parameters
    bias = {parameter: torch.rand(16, device=device) / 10 for parameter in others}
    for settings in SETTINGS:
        for router in (own, ours):
            vars(router).update({k: v for k, v in (settings | SCALES).items() if hasattr(own, k)})
        got, want = ours(hidden_states=x, **bias), own(x, **bias)
        assert [t.dtype for t in got] == [t.dtype for t in want]
        torch.testing.assert_close(by_expert(got), by_expert(want))
    if not name.startswith(("Ergo", "Inkling2")):  # whose weights must stay in F32
        own, ours = own.bfloat16(), ours.bfloat16()
    got, want = ours(x.bfloat16(), **bias), own(x.bfloat16(), **bias)
    assert [t.dtype for t in got] == [t.dtype for t in want]


@pytest.fixture
def routes(monkeypatch):
    """The calls of Route, so that a router that ignored moed cannot pass."""
    seen, route = [], moed.route
    monkeypatch.setattr(
        "moed.torch._routers.route", lambda *a, **k: seen.append(a) or route(*a, **k)
    )
    return seen


@torch.no_grad()
def test_only_the_patched_model_and_its_copies_change(routes):
    plain = small_model("qwen3_moe")
    ours = copy.deepcopy(plain)
    router = ours.model.layers[0].mlp.gate
    router.forward = types.MethodType(inspect.unwrap(type(router).forward), router)  # as kernelize
    moed.torch.patch_model(ours)
    want = plain(TOKENS).logits
    assert not routes
    assert relative_error(pickle.loads(pickle.dumps(ours))(TOKENS).logits, want) < 1e-4
    assert len(routes) == 2


@torch.no_grad()
def test_patched_layers_share_compiled_code():
    model, graphs = small_model("deepseek_v3"), []
    want = model(TOKENS).logits
    moed.torch.patch_model(model)
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.mlp.compile(backend=backend, fullgraph=True)
    assert relative_error(model(TOKENS).logits, want) < 1e-4
    assert len(graphs) == 1
    assert "moed.route" in graphs[0].code


def test_a_replica_of_data_parallel_uses_its_own_weights(routes):
    model = small_model("mixtral")
    moed.torch.patch_model(model)
    replica = model.model.layers[0].mlp.gate._replicate_for_data_parallel()
    replica.weight = torch.zeros(8, 64)
    logits, _, _ = replica(torch.ones(2, 64))
    assert routes and not logits.any()


@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_router_keeps_its_bias(version, routes, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    block, x = small_model("gpt_oss").model.layers[0].mlp, torch.randn(5, 64)
    want = by_expert(block.router(x))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        if version == 1:
            block.router = FullyShardedDataParallel(block.router, device_id=torch.device("cpu"))
        else:
            fully_shard(block.router, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        assert len(moed.torch.patch_model(block)) == 1
        torch.testing.assert_close(by_expert(block.router(x)), want)
        assert routes
    finally:
        dist.destroy_process_group()


def test_a_quantized_gate_gets_its_input_unrounded(routes):
    class Int8Linear(torch.nn.Module):
        weight = torch.eye(16, dtype=torch.int8)

        def forward(self, x):
            return x @ self.weight.to(x.dtype)

    module = importlib.import_module(modules_by_class()["HunYuanMoEV1Gate"])
    router, x = module.HunYuanMoEV1Gate(AnyConfig()), torch.rand(5, 16)
    moed.torch.patch_model(router)
    router.wg = Int8Linear()
    assert torch.equal(router(x)[0], x) and routes


def test_a_router_that_other_code_has_wrapped_is_left_alone():
    model = small_model("mixtral")
    router = model.model.layers[0].mlp.gate
    router.forward = wrapped = functools.partial(router.forward)
    assert moed.torch.patch_model(model) == ["model.layers.1.mlp.gate"]
    assert router.forward is wrapped


def test_switches_the_experts_of_a_model_whose_routers_it_does_not_know():
    model = small_model("gemma4_text")
    assert moed.torch.patch_model(model) == []
    assert model.config._experts_implementation == "moed"


def test_switches_the_experts_of_a_subclass():
    class Mine(transformers.MixtralForCausalLM):
        _can_set_experts_implementation_cached_value = False  # as for a class in a notebook

    model = Mine(small_model("mixtral").config)
    model.set_experts_implementation("moed")
    assert model.model.layers[0].mlp.experts.config._experts_implementation == "moed"


def test_refuses_a_model_on_which_it_would_have_no_effect():
    with pytest.raises(ValueError, match="Linear has no router or experts"):
        moed.torch.patch_model(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="Llama4ForCausalLM has no router or experts"):
        moed.torch.patch_model(small_model("llama4_text"))
    with pytest.raises(ValueError, match=r"experts_implementation: .* runs its own code"):
        small_model("llama4_text", experts="moed")
    for request in ("moed", {"": "moed"}):
        with pytest.raises(ValueError, match=r"experts_implementation: .* runs its own code"):
            small_model("llama4_text").set_experts_implementation(request)


def test_refuses_experts_that_a_quantizer_has_replaced():
    class Mxfp4GptOssExperts(torch.nn.Module):
        pass

    class Quantizer(transformers.quantizers.HfQuantizer):
        is_serializable = is_trainable = False

        def _process_model_before_weight_loading(self, model, **keywords):
            for layer in model.model.layers:
                layer.mlp.experts = Mxfp4GptOssExperts()

    model = small_model("gpt_oss", experts="moed")
    with pytest.raises(ValueError, match=r"experts_implementation: .* runs its own code"):
        Quantizer(transformers.Mxfp4Config()).preprocess_model(model)
    with pytest.raises(ValueError, match="has no router or experts"):
        moed.torch.patch_model(model)
