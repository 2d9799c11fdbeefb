"""GPTQ, by GPTQModel."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gptqmodel import QuantizeConfig, __version__
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import GPTQ
from gptqmodel.utils.model import (
    convert_gptq_v1_to_v2_format_module,
    convert_gptq_v2_to_v1_format_module,
)
from torch import Tensor, nn

from quantized_cases.checkpoint import Tensors, add_quantization_config

BITS = 4
CALIBRATION_TOKENS = 2048


@dataclass(frozen=True)
class Gptq:
    checkpoint_format: str
    group_size: int
    symmetric: bool
    activation_order: bool = False
    # AutoGPTQ saves a bias of zeros for each matrix that has none.
    zero_biases: bool = False

    def config(self) -> Any:
        config = QuantizeConfig(
            bits=BITS,
            group_size=self.group_size,
            sym=self.symmetric,
            desc_act=self.activation_order,
            act_group_aware=False,
            format=self.checkpoint_format,
            offload_to_disk=False,
        )
        config.meta_set_versionable("quantizer", [f"gptqmodel:{__version__}"])
        return config

    def empty_module(self, shape: torch.Size) -> Any:
        return TorchLinear(
            bits=BITS,
            group_size=self.group_size,
            sym=self.symmetric,
            desc_act=self.activation_order,
            in_features=shape[1],
            out_features=shape[0],
            bias=self.zero_biases,
        )

    def pack(self, blocks: nn.Module, experts: dict[str, nn.Linear], folder: Path) -> None:
        config = self.config()
        for name, linear in experts.items():
            inputs = torch.randn(1, CALIBRATION_TOKENS, linear.in_features)
            if self.activation_order:
                # GPTQ sorts the columns by their inputs' size. Shuffling inputs and weights alike
                # gives each matrix its own order, and leaves each group a magnitude of its own.
                order = torch.randperm(linear.in_features)
                inputs *= torch.logspace(1, -1, linear.in_features, base=2)[order]
                linear.weight.copy_(linear.weight[:, order])
            solver = GPTQ(linear, config)
            solver.quantizer.configure(perchannel=True)
            solver.add_batch(inputs, None)
            rounded, scales, zeros, groups, *_ = solver.quantize()
            linear.weight.copy_(rounded)
            module = self.empty_module(linear.weight.shape)
            module.pack_original(linear, scales, zeros, groups)
            if self.checkpoint_format == "gptq":
                convert_gptq_v2_to_v1_format_module(module, config)
            blocks.set_submodule(name, module)
        config.save_pretrained(folder)
        add_quantization_config(folder, config.to_dict())

    def unpack(self, stored: Tensors, shape: torch.Size) -> Tensor:
        module = self.empty_module(shape)
        module.load_state_dict(stored)
        if self.checkpoint_format == "gptq":
            convert_gptq_v1_to_v2_format_module(module, BITS, torch.int32)
        # The library multiplies in the scales' dtype.
        weight: Tensor = module.float().dequantize_weight()
        return weight.T
