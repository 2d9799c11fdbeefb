"""moed.load_layer on the seeded checkpoints."""

import subprocess
import sys

import pytest
import torch
from layer_cases import TOLERANCES, assert_answers, model_of, relative_error, tokens_of

import moed


@pytest.mark.parametrize("case", TOLERANCES)
def test_gives_the_answer_of_transformers(case, device):
    layer, x = moed.load_layer(model_of(case), 1, device=device), tokens_of(case, device)
    got = layer(x).x
    assert (got.dtype, got.device) == (x.dtype, x.device)
    assert_answers(case, got)
    wide = layer(x, x_dtype="float32").x
    assert wide.dtype == torch.float32
    assert_answers(case, wide)


def test_the_gates_own_choices_can_be_given_back(device):
    layer = moed.load_layer(model_of("deepseek-v3-fp8"), 1, device=device)
    x = tokens_of("deepseek-v3-fp8", device).float()
    whole = layer(x, want=["x", "ids", "weights"])
    assert whole.ids.shape == whole.weights.shape == (len(x), layer.router.top_k)
    assert torch.equal(layer(x, whole.ids, whole.weights).x, whole.x)

    shared = layer(x, whole.ids, whole.weights * 0).x
    assert shared.any()
    assert relative_error(layer(x, routed_only=True).x + shared, whole.x) < 1e-2


def test_describes_itself():
    layer = moed.load_layer(model_of("gpt-oss-mxfp4"), 0)
    assert (layer.index, layer.hidden_size, layer.num_experts) == (0, 96, 8)
    assert (layer.weight_format, layer.experts.activation) == ("mxfp4", "swiglu_oai")
    assert 0 < sum(tensor.nbytes for tensor in layer.tensors.values()) <= layer.weight_bytes


def test_runs_on_numpy_without_pytorch():
    script = """
import sys, ml_dtypes, numpy as np, moed
from safetensors.numpy import load_file
layer = moed.load_layer(sys.argv[1] + "/model", 1)
got = layer(load_file(sys.argv[1] + "/in.safetensors")["x"], x_dtype="float32").x
want = load_file(sys.argv[1] + "/want.safetensors")["x"]
assert np.linalg.norm(got - want) < 0.07 * np.linalg.norm(want)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, model_of("deepseek-v3-fp8").parent], check=True)


def test_compiles(device):
    layer, x = moed.load_layer(model_of("mixtral"), 1, device), tokens_of("mixtral", device)
    compiled = torch.compile(lambda x: layer(x).x, fullgraph=True, backend="aot_eager")
    for tokens in (19, 5, 7):
        assert torch.equal(compiled(x[:tokens]), layer(x[:tokens]).x)


def test_a_graph_replays_on_new_tokens(cuda):
    layer, x = moed.load_layer(model_of("qwen3-moe"), 1, cuda), tokens_of("qwen3-moe", cuda)
    given, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = layer(given).x
    given.copy_(x)
    graph.replay()
    assert_answers("qwen3-moe", got)


def test_bad_calls(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        moed.load_layer(tmp_path / "nothing", 1)
    with pytest.raises(ValueError, match="layer"):
        moed.load_layer(model_of("deepseek-v3-fp8"), 0)  # a dense one
    with pytest.raises(ValueError, match=r"^device: is meta"):
        moed.load_layer(model_of("mixtral"), 1, device="meta")
    layer, x = moed.load_layer(model_of("mixtral"), 1), tokens_of("mixtral")
    with pytest.raises(ValueError, match="64"):
        layer(x[:, :32])
    with pytest.raises(ValueError, match=r"^x: requires grad"):
        layer(x.requires_grad_())
