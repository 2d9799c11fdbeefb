"""A tiny MoE checkpoint, which a format packs, and transformers' answer for its layer 1."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = 8
# Only the feed-forward blocks are kept, since moed reads nothing else.
BLOCK_TENSOR = re.compile(r"\.(mlp|block_sparse_moe)\.")
EXPERT_MODULE = re.compile(r"\.(experts\.\d+|shared_experts?)\.\w+$")

Tensors = dict[str, Tensor]


class Format(Protocol):
    def pack(self, blocks: nn.Module, experts: dict[str, nn.Linear], folder: Path) -> None:
        """Quantizes the experts, which are in `blocks`, and says so in the folder's configs."""

    def unpack(self, stored: Tensors, shape: torch.Size) -> Tensor:
        """The F32 matrix of one module's tensors."""


@dataclass(frozen=True)
class Model:
    model_type: str
    hidden: int = 128
    inner: int = 96
    experts: int = 4
    dtype: torch.dtype = torch.bfloat16
    # The rows and columns that share a magnitude. Two tiles differ by up to eight times.
    tile: tuple[int, int] = (1, 32)
    # Whether the tiles lie to either side of zero, so that zero points take every value.
    off_centre: bool = False

    def config(self) -> Any:
        # Layer 0 is dense and narrow, except in Mixtral, which has no dense layers.
        qwen = {"num_experts": self.experts, "mlp_only_layers": [0]}
        widths = {"intermediate_size": 8, "moe_intermediate_size": self.inner}
        family: dict[str, Any] = {
            "mixtral": {"num_local_experts": self.experts, "intermediate_size": self.inner},
            "qwen2_moe": {**widths, **qwen, "shared_expert_intermediate_size": 64},
            "qwen3_moe": {**widths, **qwen, "norm_topk_prob": True},
            "deepseek_v3": {
                **widths,
                "n_routed_experts": self.experts,
                "first_k_dense_replace": 1,
                "n_group": 1,
                "topk_group": 1,
                "q_lora_rank": 16,
                "kv_lora_rank": 16,
            },
        }
        return AutoConfig.for_model(
            self.model_type,
            hidden_size=self.hidden,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=2,
            num_experts_per_tok=2,
            vocab_size=32,
            **family[self.model_type],
        )

    def expert_matrix(self, rows: int, columns: int) -> Tensor:
        def for_each_tile(limit: float) -> Tensor:
            height, width = self.tile
            tiles = torch.empty(-(-rows // height), -(-columns // width)).uniform_(-limit, limit)
            return tiles.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]

        values = torch.randn(rows, columns)
        if self.off_centre:
            values += for_each_tile(2.5)
        values *= for_each_tile(1.5).exp2()
        # Each matrix has its own magnitude, near the one that keeps the activation off its tails.
        values *= (torch.rand(1) - 0.5).exp2() / (values.std() * columns**0.5)
        return values


def add_quantization_config(folder: Path, settings: dict[str, Any]) -> None:
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization_config": settings})


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def as_modules(tensors: Tensors) -> nn.Module:
    """A tree with a Linear for each matrix, which is what the libraries quantize.

    In memory, transformers stacks the experts and renames Mixtral's.
    """
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                numbered = part in ("layers", "experts")
                module.add_module(part, nn.ModuleList() if numbered else nn.Module())
            module = getattr(module, part)
        if leaf == "weight":
            rows, columns = tensor.shape
            root.set_submodule(".".join(path), nn.Linear(columns, rows, bias=False))
        setattr(root.get_submodule(".".join(path)), leaf, nn.Parameter(tensor, False))
    return root


def seeded_tensors(model: Model, folder: Path) -> Tensors:
    """Saves the model's config in the folder, and returns its tensors under their names on disk."""
    AutoModelForCausalLM.from_config(model.config(), dtype=model.dtype).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    saved = load_file(folder / "model.safetensors")
    # Linears come first, so that a gate exists by the time that its bias is attached.
    tensors = {name: saved[name].clone() for name in sorted(saved, key=lambda n: ("bias" in n, n))}
    for name, tensor in tensors.items():
        if EXPERT_MODULE.search(name.removesuffix(".weight")):
            tensor.copy_(model.expert_matrix(*tensor.shape))
        elif name.endswith("correction_bias"):
            tensor.uniform_(-0.1, 0.1)
        elif BLOCK_TENSOR.search(name):
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
    return tensors


def moe_block(model: Model, tensors: Tensors) -> Any:
    """transformers' block of layer 1, in F32."""
    with tempfile.TemporaryDirectory() as folder:
        model.config().save_pretrained(folder)
        save_file(
            {name: t.float().contiguous() for name, t in tensors.items()},
            f"{folder}/model.safetensors",
        )
        loaded, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
    assert not any(report.values()), report
    return loaded.model.layers[1].mlp


def steady_tokens(block: Any, model: Model) -> Tensor:
    """The tokens whose answers noise moves least, of those whose choices it leaves alone.

    So none is near a tie, and none has an answer that mostly cancels, where rounding would look
    like a wrong weight.
    """
    x = torch.randn(32 * TOKENS, model.hidden).bfloat16().float()
    ids, answer = block.gate(x)[-1].sort().values, block(x[None])[0]
    moved = torch.zeros(len(x))
    for _ in range(64):
        noisy = x + 0.05 * torch.randn_like(x)
        moved += (block(noisy[None])[0] - answer).norm(dim=1) / answer.norm(dim=1)
        moved[(block.gate(noisy)[-1].sort().values != ids).any(1)] = torch.inf
    # Each expert's steadiest token goes first, so that every expert is used.
    for expert in range(model.experts):
        least, token = moved.where((ids == expert).any(1), torch.inf).min(0)
        assert least.isfinite()
        moved[token] = 0
    return x[moved.argsort(stable=True)[:TOKENS]].bfloat16()


def write_case(model: Model, weight_format: Format, case: Path) -> None:
    folder = case / "model"
    tensors = seeded_tensors(model, folder)
    blocks = as_modules({name: t for name, t in tensors.items() if BLOCK_TENSOR.search(name)})
    experts = {name: m for name, m in blocks.named_modules() if EXPERT_MODULE.search(name)}
    shapes = {name: linear.weight.shape for name, linear in experts.items()}
    weight_format.pack(blocks, experts, folder)
    packed = {name: tensor.contiguous() for name, tensor in blocks.state_dict().items()}
    save_file(packed, folder / "model.safetensors", {"format": "pt"})

    # The answer comes from the file, so that it holds only what a loader can see.
    stored = load_file(folder / "model.safetensors")
    for module, shape in shapes.items():
        prefix = module + "."
        own = {
            name.removeprefix(prefix): t for name, t in stored.items() if name.startswith(prefix)
        }
        original, unpacked = tensors[prefix + "weight"], weight_format.unpack(own, shape)
        assert unpacked.dtype == torch.float32
        assert (unpacked - original).norm() < 0.25 * original.norm(), module
        tensors[prefix + "weight"] = unpacked
    block = moe_block(model, tensors)
    x = steady_tokens(block, model)
    save_file({"x": x}, case / "in.safetensors")
    save_file({"x": block(x.float()[None])[0]}, case / "want.safetensors")
