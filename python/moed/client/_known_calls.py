"""Remembers the calls that were described, since a program repeats them with other elements."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from moed.client import _arrays
from moed.client._op_call import Locate, OpCall
from moed.client._ops import Op

# Enough for each layer of a large model at some tens of batch sizes.
_MOST_CALLS = 4096

_known: dict[tuple[Any, ...], OpCall] = {}


def describe(
    op: Op, arguments: Mapping[str, Any], load_counter: str | None, locate: Locate | None
) -> OpCall:
    """`locate` is None for a client without buffers."""
    torch_tensor = sys.modules["torch"].Tensor if "torch" in sys.modules else None
    parts: list[Any] = [op.name, load_counter]
    arrays = []
    for name, value in arguments.items():
        kind = type(value)
        if kind is np.ndarray:
            parts += name, value.dtype, value.shape
            arrays.append(name)
        elif kind is torch_tensor:
            _arrays.check_array(name, value)
            parts += name, value.dtype, value.shape, value.device
            arrays.append(name)
        else:
            # With the type, since 1.0 equals 1 and is no layer.
            parts += name, kind, tuple(value) if kind is list else value
    key = tuple(parts)
    try:
        call = _known.get(key)
    except TypeError:  # such as a dict in `out`
        return OpCall(op, arguments, load_counter, locate)
    if call is not None and not (locate and any(locate(arguments[name]) for name in arrays)):
        return call

    call = OpCall(op, arguments, load_counter, locate)
    if call.is_reusable and [*call.inline] == arrays:
        if len(_known) >= _MOST_CALLS:
            _known.clear()
        _known[key] = call
    return call
