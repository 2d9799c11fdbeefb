"""Converts the inputs whose dtypes the kernels do not read: narrow ids, and bytes to be moved."""

import sys
from typing import Any

from moed._op_list import OPS, dtype_name
from moed._options import Arguments

_WIDER = dict.fromkeys(["int8", "uint8", "int16", "uint16"], "int32") | {"uint32": "int64"}
# An op that only moves these dtypes can move them as bytes.
_MOVED_AS_BYTES = ("float8_e4m3fnuz", "float8_e5m2fnuz")
_MOVING_OPS = ("permute", "dispatch", "sort_chunks")
_MOVED_TO = {"x": "y", "x_scales": "row_scales"}


def convert_inputs(op: str, arguments: Arguments) -> tuple[Arguments, dict[str, Any]]:
    """Gives the arguments that must be replaced, and the dtypes to view outputs as afterwards."""
    replaced: Arguments = {}
    output_dtypes = {}
    for name in (*OPS[op].indices, *_MOVED_TO):
        value: Any = arguments.get(name)
        if value is None or not hasattr(value, "dtype"):
            continue
        dtype = dtype_name(value.dtype)
        if name not in _MOVED_TO:
            if is_narrow(name, dtype):
                replaced[name] = widened(value, dtype)
        elif op in _MOVING_OPS and dtype in _MOVED_AS_BYTES:
            as_bytes, output = _dtype_like(value, "uint8"), _MOVED_TO[name]
            replaced[name], output_dtypes[output] = value.view(as_bytes), value.dtype
            out = replaced.get("out") or arguments.get("out") or {}
            if output in out and out[output].dtype == value.dtype:
                replaced["out"] = {**out, output: out[output].view(as_bytes)}
    return replaced, output_dtypes


def is_narrow(name: str, dtype: str) -> bool:
    """Whether these indices need widening. `packed` holds bit fields, which need all 32 bits."""
    return dtype in _WIDER and name != "packed"


def widened(indices: Any, dtype: str) -> Any:
    wider = _dtype_like(indices, _WIDER[dtype])
    return indices.to(wider) if hasattr(indices, "to") else indices.astype(wider)


def _dtype_like(tensor: Any, name: str) -> Any:
    return getattr(sys.modules["torch"], name) if hasattr(tensor, "to") else name
