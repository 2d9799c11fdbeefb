"""Gives the kernels ordinary tensors whose dtypes they do not read."""

import sys
from typing import Any

from moed._frameworks import dtype_name
from moed._options import Arguments

_INDICES = (
    *("ids", "forced_ids", "active_tokens", "replicas", "expert_map"),
    *("slot_rows", "row_tokens", "num_rows", "sizes", "order"),
)
_WIDER = {
    "int8": "int32",
    "uint8": "int32",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int64",
}
# An op that only moves these dtypes can move them as bytes.
_MOVED_AS_BYTES = ("float8_e8m0fnu", "float4_e2m1fn_x2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_MOVING_OPS = ("permute", "dispatch", "sort_chunks")
_MOVED_TO = {"x": "y", "x_scales": "row_scales"}


def convert_inputs(op: str, arguments: Arguments) -> tuple[Arguments, dict[str, Any]]:
    """Gives the arguments that must be replaced, and the dtypes to view outputs as afterwards."""
    replaced: Arguments = {}
    output_dtypes = {}
    for name in (*_INDICES, *_MOVED_TO):
        value: Any = arguments.get(name)
        if value is None or not hasattr(value, "dtype"):
            continue
        dtype = dtype_name(value.dtype)
        if name in _INDICES and dtype in _WIDER:
            wider = _dtype_like(value, _WIDER[dtype])
            replaced[name] = value.to(wider) if hasattr(value, "to") else value.astype(wider)
        elif op in _MOVING_OPS and name in _MOVED_TO and dtype in _MOVED_AS_BYTES:
            as_bytes, output = _dtype_like(value, "uint8"), _MOVED_TO[name]
            replaced[name], output_dtypes[output] = value.view(as_bytes), value.dtype
            out = replaced.get("out") or arguments.get("out") or {}
            if output in out and out[output].dtype == value.dtype:
                replaced["out"] = {**out, output: out[output].view(as_bytes)}
    return replaced, output_dtypes


def _dtype_like(tensor: Any, name: str) -> Any:
    return getattr(sys.modules["torch"], name) if hasattr(tensor, "to") else name
