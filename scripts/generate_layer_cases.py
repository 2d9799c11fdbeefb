#!/usr/bin/env python3
"""Writes tests/cases/quantized/NAME: tiny checkpoints that each format's own library packed.

A case holds the checkpoint's feed-forward blocks (model/), tokens (in.safetensors), and what
transformers' MoE block of layer 1 answers in F32 (want.safetensors) on the weights that the same
library unpacks. Needs torch 2.13, transformers 5.17, gptqmodel 7.5.0, autoawq 0.2.9,
nvidia-modelopt 0.49.0, and compressed-tensors 0.18.0, the last that writes weight_g_idx.
GPTQModel also imports requests, which it does not declare.
"""

import argparse
import shutil
import zlib
from pathlib import Path

import torch
from quantized_cases.awq import Awq
from quantized_cases.checkpoint import Format, Model, write_case
from quantized_cases.compressed import CompressedTensors
from quantized_cases.gptq import Gptq
from quantized_cases.modelopt import ModelOpt

CASES: dict[str, tuple[Model, Format]] = {
    "awq": (
        Model("qwen3_moe", 192, 128, dtype=torch.float16, tile=(1, 64), off_centre=True),
        Awq(group_size=64),
    ),
    "ct-fp8-block": (
        Model("qwen3_moe", 256, 160, experts=3, tile=(128, 128)),
        CompressedTensors("FP8_BLOCK"),
    ),
    "ct-fp8-row": (
        Model("qwen2_moe", experts=3, tile=(1, 128)),
        CompressedTensors("FP8_DYNAMIC"),
    ),
    "ct-fp8-tensor": (Model("qwen3_moe", experts=3), CompressedTensors("FP8")),
    "ct-int4-actorder": (
        Model("qwen3_moe", experts=3),
        CompressedTensors("W4A16", {"group_size": 32, "actorder": "group"}),
    ),
    "ct-int4-channel": (
        Model("mixtral", experts=3, tile=(1, 128)),
        CompressedTensors("W4A16", {"strategy": "channel", "group_size": None}),
    ),
    "ct-int4-zero-points": (
        Model("deepseek_v3", off_centre=True),
        CompressedTensors("W4A16_ASYM", {"group_size": 32}),
    ),
    "ct-mxfp4": (Model("qwen3_moe", experts=3), CompressedTensors("MXFP4A16")),
    "gptq": (
        Model("mixtral", experts=3, dtype=torch.float16),
        Gptq("gptq", group_size=32, symmetric=True, zero_biases=True),
    ),
    "gptq-act-order": (
        Model("qwen2_moe", dtype=torch.float16, off_centre=True),
        Gptq("gptq", group_size=32, symmetric=False, activation_order=True),
    ),
    "gptq-v2": (
        Model("qwen3_moe", 192, 128, experts=3, tile=(1, 64), off_centre=True),
        Gptq("gptq_v2", group_size=64, symmetric=False),
    ),
    "modelopt-fp8": (Model("qwen3_moe", experts=3), ModelOpt("FP8")),
    "modelopt-nvfp4": (Model("deepseek_v3", tile=(1, 16)), ModelOpt("NVFP4")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the cases to write; all if none")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "tests" / "cases")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    for name in arguments.names or CASES:
        folder = arguments.out / "quantized" / name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(zlib.crc32(name.encode()))
        with torch.no_grad():
            write_case(*CASES[name], folder)


if __name__ == "__main__":
    main()
