"""AWQ's GEMM layout, by AutoAWQ."""

from dataclasses import dataclass
from pathlib import Path

import torch
from awq.models._config import AwqConfig
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from torch import Tensor, nn

from quantized_cases.checkpoint import Tensors, add_quantization_config

BITS = 4


@dataclass(frozen=True)
class Awq:
    group_size: int

    def pack(self, blocks: nn.Module, experts: dict[str, nn.Linear], folder: Path) -> None:
        linears = (name for name, module in blocks.named_modules() if isinstance(module, nn.Linear))
        others = [name for name in linears if name not in experts]
        config = AwqConfig(q_group_size=self.group_size, w_bit=BITS, modules_to_not_convert=others)
        # The constructor starts the search for activation scales, which needs a whole model and a
        # text. Those scales are folded into the weights, and leave no mark on the format.
        quantizer = AwqQuantizer.__new__(AwqQuantizer)
        vars(quantizer).update(config.to_dict(), group_size=self.group_size)
        quantizer._apply_quant(blocks, experts)
        add_quantization_config(folder, config.to_transformers_dict())

    def unpack(self, stored: Tensors, shape: torch.Size) -> Tensor:
        # The library multiplies in the scales' dtype.
        weight: Tensor = dequantize_gemm(
            stored["qweight"], stored["qzeros"], stored["scales"].float(), BITS, self.group_size
        )
        return weight.T
