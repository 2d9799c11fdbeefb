"""Checkpoints in four and eight bits, and quantizing one as it loads."""

import json
import shutil

import pytest
import torch
from layer_cases import FOLDER, model_of, relative_error, tokens_of
from safetensors.torch import load_file, save_file

import moed
import moed.torch

pytest_plugins = ["client_fixtures"]

PACKED = FOLDER.with_name("quantized")
BLOCK = "model.layers.0.mlp."
MATRICES = ("gate_proj", "up_proj", "down_proj")


def save_layer(folder, hidden, inner, tensors, quantization=None, **settings):
    """A Qwen3 with one layer of one expert, unless the settings say otherwise."""
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        "quantization_config": quantization,
        **settings,
    }
    (folder / "config.json").write_text(json.dumps(config))
    named = {f"{BLOCK}{name}": tensor.contiguous() for name, tensor in tensors.items()}
    gate = torch.zeros(config["num_experts"], hidden)
    save_file({f"{BLOCK}gate.weight": gate, **named}, folder / "model.safetensors")
    return folder


def shape_of(matrix, hidden, inner):
    return (hidden, inner) if matrix == "down_proj" else (inner, hidden)


def pack(nibbles, places=range(8)):
    """Eight neighbours along the last axis become a word."""
    eights = nibbles.reshape(*nibbles.shape[:-1], -1, 8)[..., list(places)].to(torch.uint8)
    return (eights[..., 0::2] | eights[..., 1::2] << 4).flatten(-2).contiguous().view(torch.int32)


def int4_values(layer, stack):
    """The weights [E, out, in] that a loaded INT4 stack stands for."""
    tensors = {name.removeprefix(stack): tensor for name, tensor in layer.tensors.items()}
    both = tensors[""].view(torch.uint8)
    codes = torch.stack([both & 15, both >> 4], -1).reshape(*tensors["_scales"].shape, -1).float()
    zero = tensors["_zero_points"][..., None] if "_zero_points" in tensors else 8
    values = ((codes - zero) * tensors["_scales"][..., None].float()).flatten(-2)
    if (order := tensors.get("_order")) is None:
        return values
    halves = values.unflatten(1, (order.shape[1], -1))
    return halves.gather(-1, order.argsort()[:, :, None].expand(halves.shape)).flatten(1, 2)


# The larger matrices are read in several pieces. Groups of 128 leave a short last one in each.
@pytest.mark.parametrize(("hidden", "inner"), [(320, 160), (4160, 4160)])
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_packed_integers_keep_each_value(method, hidden, inner, tmp_path):
    tensors, want = {}, {}
    for matrix in MATRICES:
        rows, columns = shape_of(matrix, hidden, inner)
        groups = torch.randperm(columns) if method == "gptq" else torch.arange(columns)
        groups //= 128
        codes = torch.randint(16, (columns, rows), dtype=torch.int8)
        zeros = torch.randint(16, (int(groups.max()) + 1, rows), dtype=torch.int8)
        scales = torch.randn(zeros.shape).half()
        want[matrix] = ((codes - zeros[groups]) * scales.float()[groups]).T
        if method == "gptq":
            parts = {"qweight": pack(codes.T).T, "qzeros": pack(zeros) - 0x11111111}
            parts["g_idx"] = groups.int()
        else:
            places = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": pack(codes, places), "qzeros": pack(zeros, places)}
        parts["scales"] = scales
        tensors |= {f"experts.0.{matrix}.{name}": part for name, part in parts.items()}
    config = {"quant_method": method, "group_size": 128, "desc_act": True}
    layer = moed.load_layer(save_layer(tmp_path, hidden, inner, tensors, config), 0)
    assert layer.weight_format == "int4"
    assert layer.weight_bytes < 3 * hidden * inner * 0.65
    assert torch.equal(int4_values(layer, "down")[0], want["down_proj"])
    gate_up = torch.cat([want["gate_proj"], want["up_proj"]])
    assert torch.equal(int4_values(layer, "gate_up")[0], gate_up)


@pytest.mark.parametrize(
    "case", [FOLDER / "deepseek-v3-int4", FOLDER / "qwen3-moe-nvfp4", PACKED / "gptq-act-order"]
)
def test_shards_and_the_library_give_the_answer_of_transformers(case, serve_model):
    x, want = (load_file(case / f"{name}.safetensors")["x"] for name in ("in", "want"))
    layer = moed.load_layer(case / "model", 1)
    assert relative_error(layer(x).x, want) < 2e-2
    shards = [serve_model(case / "model", f"--shard={index}/2").unix for index in (0, 1)]
    with moed.Client(shards) as client:
        assert relative_error(client.forward(x, layer=1).x, want) < 2e-2

    routed = layer(x, routed_only=True, want=["x", "ids", "weights"])
    stacks = {k: v for k, v in layer.tensors.items() if k.startswith(("gate_up", "down"))}
    assert torch.equal(moed.experts(x, routed.ids, routed.weights, **stacks).x, routed.x)


def edited(case, folder, config=None, tensors=None):
    """A copy of a case's model. `config` changes its quantization_config in place."""
    source = PACKED / case / "model" if (PACKED / case).exists() else model_of(case)
    shutil.copy(source / "model.safetensors", folder)
    settings = json.loads((source / "config.json").read_text())
    if config:
        config(settings["quantization_config"])
    (folder / "config.json").write_text(json.dumps(settings))
    if tensors:
        made = {
            name: tensors(name, each)
            for name, each in load_file(source / "model.safetensors").items()
        }
        kept = {name: each.contiguous() for name, each in made.items() if each is not None}
        save_file(kept, folder / "model.safetensors")
    return folder


def first_weights(config):
    return next(iter(config["config_groups"].values()))["weights"]


ROTATION = {
    "config_groups": {"r4": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}
}


@pytest.mark.parametrize(
    ("case", "change", "words"),
    [
        ("gptq", {"checkpoint_format": "marlin", "format": "marlin"}, "format: is marlin"),
        ("gptq", {"is_marlin_format": True}, "format: is marlin"),
        ("gptq", {"rotation": "hadamard"}, "rotation: is set"),
        ("gptq", {"adapter": {"name": "lora"}}, "adapter: is set"),
        ("gptq", {"quant_method": None}, "no config says whether by GPTQ or by AWQ"),
        ("gptq", {"quant_method": "awq"}, r"qweight has shape"),
        ("gptq-act-order", {"desc_act": False}, "g_idx scatters its groups"),
        ("awq", {"version": "GEMV"}, "version: is gemv"),
        ("awq", {"backend": "llm-awq"}, "backend: is llm-awq"),
        ("awq", {"quant_method": "auto-round"}, "quant_method: is auto-round"),
        ("ct-fp8-row", {"transform_config": ROTATION}, r"r4\.apply\.1\.location: is input"),
        ("ct-fp8-row", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "is sparse-24"),
        ("ct-fp8-row", {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config: is"),
        ("ct-fp8-block", {"block_structure": [64, 64]}, "block_structure: is not"),
        ("ct-int4-channel", {"type": "codebook"}, "type: is codebook"),
        ("deepseek-v3-int4", {"symmetric": False}, "weight_zero_point is missing"),
        ("deepseek-v3-int4", {"actorder": "group"}, "weight_g_idx is missing"),
    ],
)
def test_a_config_that_moed_would_get_wrong_is_refused(case, change, words, tmp_path):
    of_weights = change.keys() & {"block_structure", "type", "symmetric", "actorder"}
    edited(
        case,
        tmp_path,
        lambda config: (first_weights(config) if of_weights else config).update(change),
    )
    with pytest.raises(ValueError, match=words):
        moed.load_layer(tmp_path, 1)


def twice(axis):
    return lambda tensor: tensor.repeat_interleave(2, axis)


@pytest.mark.parametrize(
    ("case", "ending", "change", "words"),
    [
        ("deepseek-v3-int4", "weight_packed", twice(1), "holds INT8"),
        ("gptq", "qweight", twice(0), "holds INT8"),
        ("awq", "qweight", twice(1), "holds INT8"),
        ("gptq", "qweight", lambda words: words.short(), "qweight is I16, expected I32"),
        ("deepseek-v3-int4", "weight_scale", twice(1), "INT4 groups of 16"),
        ("ct-fp8-row", "weight_scale", twice(1), "as MXFP8 has"),
        ("ct-fp8-row", "proj.weight", lambda values: values.view(torch.int8), "as INT8"),
        ("ct-fp8-row", "proj.weight", lambda values: values.bfloat16(), "weight_scale is part of"),
        ("gptq-act-order", "g_idx", lambda groups: groups + 1, "does not give each group"),
        ("gptq-act-order", "g_idx", lambda _: None, "g_idx is missing"),
        ("awq", "qzeros", lambda _: None, "qzeros is missing"),
        (
            "qwen3-moe-nvfp4",
            "weight_global_scale",
            lambda _: None,
            "weight_global_scale is missing",
        ),
        ("modelopt-nvfp4", "weight_scale_2", lambda _: None, "weight_scale_2 is missing"),
        ("modelopt-fp8", "weight_scale", lambda _: None, "weight_scale is missing"),
    ],
)
def test_tensors_that_moed_would_get_wrong_are_refused(case, ending, change, words, tmp_path):
    edited(
        case, tmp_path, tensors=lambda name, each: change(each) if name.endswith(ending) else each
    )
    with pytest.raises(ValueError, match=words):
        moed.load_layer(tmp_path, 1)


def test_a_quantized_gate_is_refused(tmp_path):
    tensors = load_file(edited("deepseek-v3-int4", tmp_path) / "model.safetensors")
    gate = "model.layers.1.mlp.gate.weight"
    tensors[f"{gate}_packed"] = tensors.pop(gate).clone()
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is a quantized gate"):
        moed.load_layer(tmp_path, 1)


@pytest.mark.parametrize(
    ("case", "name"), [("gptq-act-order", "quantize_config.json"), ("awq", "quant_config.json")]
)
def test_settings_may_be_in_a_file_of_their_own(case, name, tmp_path):
    x = load_file(PACKED / case / "in.safetensors")["x"]
    want = moed.load_layer(edited(case, tmp_path), 1)(x).x
    config = json.loads((tmp_path / "config.json").read_text())
    own = config.pop("quantization_config")
    del own["quant_method"]
    if case == "awq":
        own |= {"w_bit": own.pop("bits"), "q_group_size": own.pop("group_size")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / name).write_text(json.dumps(own, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(moed.load_layer(tmp_path, 1)(x).x, want)


def save_stacks(folder, gate_up, down, more=()):
    """A Llama 4 layer, whose stacks are [E, in, out]. It takes them as [E, out, in]."""
    experts, hidden, inner = len(down), down.shape[1], gate_up.shape[1] // 2
    config = {
        "model_type": "llama4_text",
        "num_hidden_layers": 1,
        "num_local_experts": experts,
        "num_experts_per_tok": 1,
        "hidden_size": hidden,
        "intermediate_size": inner,
    }
    stacks = {"gate_up_proj": gate_up, "down_proj": down, **dict(more)}
    tensors = {
        f"experts.{name}": each.mT if each.dim() == 3 else each for name, each in stacks.items()
    }
    tensors["router.weight"] = torch.eye(experts, hidden)
    for matrix in MATRICES:
        tensors[f"shared_expert.{matrix}.weight"] = torch.zeros(shape_of(matrix, hidden, inner))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    named = {f"model.layers.0.feed_forward.{k}": v.contiguous() for k, v in tensors.items()}
    save_file(named, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("scaling", ["nvfp4", "tensor", "row"])
def test_transposed_stacks_equal_their_values_in_f32(scaling, tmp_path):
    stored, plain, more = [], [], {}
    for name, shape in (("gate_up_proj", (3, 96, 80)), ("down_proj", (3, 80, 48))):
        if scaling == "nvfp4":
            codes = torch.randint(16, shape)
            blocks = (torch.rand(*shape[:2], shape[2] // 16) * 9).to(torch.float8_e4m3fn)
            more |= {f"{name}_weight_scale": blocks, f"{name}_weight_scale_2": torch.tensor(0.01)}
            values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
            stored.append(pack(codes).view(torch.uint8))
            plain.append(values * blocks.float().repeat_interleave(16, -1) * 0.01)
        else:
            scales = torch.rand((*shape[:2], 1) if scaling == "row" else (3, 1, 1)) / 4
            more[f"{name}_scale"] = scales
            stored.append(torch.randn(shape).to(torch.float8_e4m3fn))
            plain.append(stored[-1].float() * scales)
    x = torch.randn(20, 80)
    got = moed.load_layer(save_stacks(tmp_path / "packed", *stored, more), 0)(x).x
    want = moed.load_layer(save_stacks(tmp_path / "plain", *plain), 0)(x).x
    assert relative_error(got, want) < 1e-3


def uneven(*shape):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    sizes = 2 ** (4 * torch.rand(*shape[:-1], 1)) * 2 ** (2 * torch.rand(shape[-1]))
    return (torch.randn(shape) * sizes / 1000).bfloat16()


@pytest.fixture(params=["apart", "stacked"])
def float_layer(request, tmp_path):
    """A folder and its stacks. 128 divides neither size, and the larger are read in pieces."""
    hidden, inner = (1632, 1312) if request.param == "apart" else (160, 224)
    stacks = {"gate_up": uneven(2, 2 * inner, hidden), "down": uneven(2, hidden, inner)}
    stacks["down"][0, :128, :128] = 0
    if request.param == "stacked":
        return save_stacks(tmp_path / "model", *stacks.values()), stacks
    matrices = dict(zip(MATRICES, [*stacks["gate_up"].chunk(2, 1), stacks["down"]], strict=True))
    tensors = {f"experts.{e}.{k}.weight": v[e].clone() for k, v in matrices.items() for e in (0, 1)}
    return save_layer(tmp_path, hidden, inner, tensors, num_experts=2), stacks


def test_quantizing_to_fp8_rounds_as_pytorch_does(float_layer):
    folder, stacks = float_layer
    tensors = moed.load_layer(folder, 0, quantize="fp8").tensors
    for name, halves in (("gate_up", 2), ("down", 1)):
        weights = stacks[name].float().unflatten(1, (halves, -1))
        rows, columns = weights.shape[2:]
        largest = torch.nn.functional.max_pool2d(weights.abs(), 128, ceil_mode=True)
        scales = largest.clamp(min=2**-64) / 448
        assert torch.equal(tensors[f"{name}_scales"], scales.flatten(1, 2))
        each = scales.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :rows, :columns]
        want = (weights / each).to(torch.float8_e4m3fn).flatten(1, 2)
        assert torch.equal(tensors[name].view(torch.uint8), want.view(torch.uint8))


def test_quantizing_to_int4_beats_plain_rounding(float_layer):
    folder, stacks = float_layer
    layer = moed.load_layer(folder, 0, quantize="int4")
    for name, stack in stacks.items():
        groups = stack.float().unflatten(-1, (-1, 32))
        steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 7
        plain = ((groups / steps).round() * steps - groups).norm(dim=-1)
        errors = (int4_values(layer, name).view_as(groups) - groups).norm(dim=-1)
        assert (errors <= 1.05 * plain).all()
        assert errors.norm() < 0.87 * plain.norm()


def test_what_cannot_be_quantized_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r'^quantize: is "int8"; expected fp8 or int4'):
        moed.load_layer(model_of("mixtral"), 1, quantize="int8")
    with pytest.raises(ValueError, match="is already fp8, but quantize takes only BF16"):
        moed.load_layer(model_of("deepseek-v3-fp8"), 1, quantize="int4")
    tensors = {f"experts.0.{m}.weight": torch.ones(shape_of(m, 64, 48)) for m in MATRICES}
    with pytest.raises(ValueError, match="rows of 48 values do not fill blocks of 32"):
        moed.load_layer(save_layer(tmp_path, 64, 48, tensors), 0, quantize="int4")
    tensors["experts.0.up_proj.weight"][5, 7] = torch.inf
    with pytest.raises(ValueError, match=r"up_proj\.weight holds a NaN or an infinity"):
        moed.load_layer(save_layer(tmp_path, 64, 48, tensors), 0, quantize="fp8")


@pytest.mark.parametrize(("quantize", "most_error"), [("fp8", 0.07), ("int4", 0.2)])
def test_a_server_quantizes_as_the_library_does(quantize, most_error, serve_model):
    model, x = model_of("granite"), tokens_of("granite")
    plain, quantized = serve_model(model), serve_model(model, f"--quantize={quantize}")
    with moed.Client(plain.unix) as original, moed.Client(quantized.unix) as client:
        info = client.get_info()["model"]
        assert info["layers"][0]["weight_format"] == quantize
        assert info["fingerprint"] == f"{original.get_info()['model']['fingerprint']}-{quantize}"
        got = client.forward(x, layer=1).x
        assert torch.equal(got, moed.load_layer(model, 1, quantize=quantize)(x).x)
        assert 0.005 < relative_error(got, original.forward(x, layer=1).x) < most_error

    tokens = torch.arange(9)[None]
    assert moed.torch.load_remote(model, quantized.unix)(tokens).logits.isfinite().all()
    with pytest.raises(ValueError, match="differ in --quantize"):
        moed.torch.load_remote(model, [plain.unix, quantized.unix])


@pytest.mark.parametrize("quantize", ["fp8", "int4"])
def test_a_gpu_runs_what_was_quantized_on_loading(quantize, cuda):
    model = model_of("granite")
    on_cpu = moed.load_layer(model, 1, quantize=quantize)
    x = torch.randn(9, on_cpu.hidden_size, generator=torch.Generator().manual_seed(1))
    got = moed.load_layer(model, 1, cuda, quantize=quantize)(x.to(cuda)).x
    assert relative_error(got.cpu(), on_cpu(x).x) < 5e-3
