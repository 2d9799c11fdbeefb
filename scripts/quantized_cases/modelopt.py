"""NVFP4 and FP8, by NVIDIA's ModelOpt."""

import copy
from dataclasses import dataclass
from pathlib import Path

import modelopt.torch.quantization as quantization
import torch
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.export.quant_utils import from_quantized_weight, get_quant_config
from modelopt.torch.export.unified_export_hf import pack_quantized_weights
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torch import Tensor, nn

from quantized_cases.checkpoint import Tensors, add_quantization_config, write_json


@dataclass(frozen=True)
class ModelOpt:
    algorithm: str  # NVFP4 or FP8

    def pack(self, blocks: nn.Module, experts: dict[str, nn.Linear], folder: Path) -> None:
        """The steps of export_hf_checkpoint, less the one that gives gate and up one scale."""

        def calibrate(_: nn.Module) -> None:
            for linear in experts.values():
                linear(torch.randn(64, linear.in_features, dtype=linear.weight.dtype))

        recipe = copy.deepcopy(getattr(quantization, f"{self.algorithm}_DEFAULT_CFG"))
        recipe["quant_cfg"].append({"quantizer_name": "model.layers.0.*", "enable": False})
        quantization.quantize(blocks, recipe, calibrate)
        config = get_quant_config(blocks)
        pack_quantized_weights(blocks, next(blocks.parameters()).dtype)
        # The quantizers hold calibration state, which the exporter leaves out as well.
        for name, _ in list(blocks.named_modules()):
            if name.endswith("_quantizer"):
                blocks.set_submodule(name, nn.Identity())
        write_json(folder / "hf_quant_config.json", config)
        add_quantization_config(folder, convert_hf_quant_config_format(config))

    def unpack(self, stored: Tensors, shape: torch.Size) -> Tensor:
        weight: Tensor
        if self.algorithm == "FP8":
            weight = from_quantized_weight(
                stored["weight"], stored["weight_scale"], "fp8", torch.float32
            )
        else:
            weight = NVFP4QTensor(shape, torch.float32, stored["weight"]).dequantize(
                scale=stored["weight_scale"],
                double_scale=stored["weight_scale_2"],
                block_sizes={-1: 16},
            )
        return weight
