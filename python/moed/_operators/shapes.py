"""Outputs for fake and meta tensors, from the same description that checks a real call."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moed import _native
from moed._op_list import OPS, dtype_name
from moed._options import Arguments

# An op's Describe takes only plain integers. When the batch's size is a symbol, Describe is given
# an empty batch, and these tables say which of the outputs' sizes depend on the symbol.
_SAME_IN_ANY_BATCH = {
    *("bias", "active_tokens", "expert_scales", "replicas", "expert_map", "scales", "sizes"),
    *("order", "counts", "offsets", "num_rows", "num_dropped", "ends", "num_tiles"),
    *("rank_counts", "expert_load", "total_counts", "balance_counts", "balance_loss", "z_loss"),
    *("grad_balance_loss", "grad_z_loss"),
}
_PER_ROW = {"y", "row_weights", "row_tokens", "row_experts", "row_slots", "grad_y"}
_PER_TILE = {"tile_experts", "tile_limits"}
SYMBOLIC_OPTIONS = ("rows", "max_choices")


def fake_outputs(op: str, arguments: Arguments) -> list[Tensor]:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    first, device = next((name, tensor.device) for name, tensor in tensors.items())
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{name}: is on {tensor.device}, but {first} is on {device}")
    layout = arguments.get("layout")
    counts = {name: getattr(layout, name, None) for name in SYMBOLIC_OPTIONS}
    fixed_inputs = _SAME_IN_ANY_BATCH.union(OPS[op].resident)
    batched = [name for name in tensors if name not in fixed_inputs and tensors[name].dim()]
    sizes = [*counts.values(), *(tensors[name].shape[0] for name in batched)]
    symbolic = any(isinstance(size, torch.SymInt) for size in sizes)

    concrete = dict(arguments)
    for name, tensor in tensors.items():
        shape = [0, *tensor.shape[1:]] if symbolic and name in batched else tensor.shape
        concrete[name] = (dtype_name(tensor.dtype), [int(size) for size in shape])
    if symbolic and layout is not None:
        emptied = {name: 0 for name, count in counts.items() if count is not None}
        concrete["layout"] = replace(layout, **emptied)
    described = _native.describe(op, concrete)

    outputs = []
    for name in arguments["want"]:
        dtype, fixed = described[name]
        sized = _with_batch(op, name, list(fixed), arguments, concrete) if symbolic else fixed
        outputs.append(torch.empty(sized, dtype=getattr(torch, dtype), device=device))
    return outputs


def _with_batch(
    op: str, name: str, shape: list[Any], arguments: Arguments, concrete: Arguments
) -> list[Any]:
    if name == "row_scales" or (op, name) == ("quantize", "scales"):
        quantization = arguments.get("quantization")
        layout = "row_major" if quantization is None else quantization.scale_layout
        rows = _rows(op, arguments, concrete)
        if quantization is not None and (run := quantization.rows_per_expert):
            whole = {**concrete, "quantization": replace(quantization, rows_per_expert=0)}
            words = _native.describe(op, whole)[name][1][0]
            return [rows // run * words, run]
        if layout == "swizzled":
            return [(rows + 127) // 128 * 128, shape[1]]
        if layout != "row_major" or arguments.get("transpose_scales"):
            return [shape[0], (rows + 3) // 4 * 4]
        return [rows, shape[1]]
    if name in _SAME_IN_ANY_BATCH:
        return shape
    if name in _PER_ROW:
        return [_rows(op, arguments, concrete), *shape[1:]]
    if name in _PER_TILE:
        return [_rows(op, arguments, concrete) // getattr(arguments.get("layout"), "align", 1)]
    return [_tokens(arguments), *shape[1:]]


def _tokens(arguments: Arguments) -> Any:
    names = ("logits", "slot_rows", "x", "ids", "packed", "mask")
    return next(arguments[name].shape[0] for name in names if arguments.get(name) is not None)


def _rows(op: str, arguments: Arguments, concrete: Arguments) -> Any:
    if op == "unpermute_gradient":
        return arguments["y"].shape[0]
    if op == "sort_chunks":
        return _tokens(arguments)
    if op == "quantize":
        quantization, scales = arguments.get("quantization"), arguments.get("scales")
        per_expert = getattr(quantization, "scaling", None) == "per_expert"
        per_expert = per_expert or (scales is not None and scales.numel() > 1)  # as in NVFP4
        return arguments["ids"].numel() if per_expert else _tokens(arguments)
    if arguments.get("row_tokens") is not None:
        return arguments["row_tokens"].shape[0]
    return _planned_rows(op, arguments, concrete)


def _planned_rows(op: str, arguments: Arguments, concrete: Arguments) -> Any:
    layout = arguments.get("layout")
    if layout is not None and layout.rows is not None:
        return layout.rows
    plan = _native.describe(op, {**concrete, "want": ["counts", "slot_rows", "row_tokens"]})
    choices = _tokens(arguments) * plan["slot_rows"][1][1]
    if layout is None:
        return choices
    if layout.pad_to_capacity:
        return plan["row_tokens"][1][0]
    if arguments.get("mask") is not None and layout.max_choices is not None:
        choices = torch.sym_min(choices, layout.max_choices)
    used_experts = torch.sym_min(plan["counts"][1][0], choices)
    return (choices + used_experts * (layout.align - 1)) // layout.align * layout.align
