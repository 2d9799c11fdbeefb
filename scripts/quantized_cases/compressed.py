"""The formats of compressed-tensors."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from torch import Tensor, nn

from quantized_cases.checkpoint import Tensors


def extremes(weight: Tensor, arguments: Any) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each set of weights that share a scale."""
    rows, columns = weight.shape
    tile = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    high, low = nn.functional.max_pool2d(torch.stack([weight, -weight]), tile, ceil_mode=True)
    return -low, high


@dataclass(frozen=True)
class CompressedTensors:
    preset: str
    changes: dict[str, Any] = field(default_factory=dict)  # to the preset's `weights`

    def scheme(self) -> Any:
        scheme = preset_name_to_scheme(self.preset, ["Linear"])
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | self.changes)
        return scheme

    def pack(self, blocks: nn.Module, experts: dict[str, nn.Linear], folder: Path) -> None:
        scheme = self.scheme()
        others = [name for name, _ in blocks.named_modules() if name not in experts]
        config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=others)
        apply_quantization_config(blocks, config)
        for linear in experts.values():
            # The library leaves the observing of weights and inputs to its callers.
            parameters = dict(linear.named_parameters())
            weight: Tensor = parameters["weight"]
            if "weight_g_idx" in parameters:
                order = torch.randperm(linear.in_features)
                # The weights move too, so that each group keeps a magnitude of its own.
                weight.copy_(weight[:, order])
                parameters["weight_g_idx"].copy_(order // scheme.weights.group_size)
                weight = weight[:, order.argsort()]
            scale, zero = calculate_qparams(*extremes(weight, scheme.weights), scheme.weights)
            for name, value in {"weight_scale": scale, "weight_zero_point": zero}.items():
                parameters[name].copy_(value.view_as(parameters[name]))
            if "input_scale" in parameters:
                parameters["input_scale"].uniform_(0.02, 0.04)
        compressor = ModelCompressor.from_pretrained_model(blocks)
        compressor.compress_model(blocks)
        compressor.update_config(folder)

    def unpack(self, stored: Tensors, shape: torch.Size) -> Tensor:
        scheme = self.scheme()
        # The library multiplies in the scale's dtype.
        if stored["weight_scale"].is_floating_point():
            stored["weight_scale"] = stored["weight_scale"].float()
        weight: Tensor
        if scheme.weights.strategy == "block":
            # Its decompressor guesses the block from the shapes, wrongly if the last one is short.
            weight = dequantize(stored["weight"], stored["weight_scale"], args=scheme.weights)
        else:
            name = infer_module_format(nn.Linear, scheme).value
            weight = BaseCompressor.get_value_from_registry(name).decompress(stored, scheme)[
                "weight"
            ]
        # MXFP4 comes back in BF16, which holds each of its values exactly.
        return weight.float()
