"""Runs one Forward call on a layer's shards: one set of choices, a part from each, and the sum."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from moed.client import _arrays
from moed.client._api import Message, message_type
from moed.client._encoding import tensor_field
from moed.client._errors import error_for
from moed.client._holdings import Part
from moed.client._op_call import OpCall
from moed.client._steps import Steps, together

_REQUEST = message_type("ForwardRequest")
_F32 = _arrays.find_dtype("x", "float32")
_CHOICES = ("ids", "weights")

# Sends a request, in pieces, to a replica of the part with that number.
Ask = Callable[[int, Sequence[bytes]], Steps[Message]]


def is_partial(response: Message) -> bool:
    """The gate's choices are the same on every shard, so only `x` can be a part."""
    return bool(response.partial and response.HasField("x"))


@lru_cache(maxsize=1024)
def _holders_table(parts: tuple[Part, ...]) -> tuple[Any, Any]:
    """Gives each expert's holders in shard order, and their number.

    Two rows follow the experts'. The first stands for all larger ids, which may be zero experts and
    so go to shard 0. The last is for the id -1.
    """
    holders = np.zeros((parts[0].num_experts + 2, len(parts)), np.int32)
    copies = np.zeros(len(holders), np.uint32)
    for shard, part in enumerate(parts):
        experts = np.array(part.experts, np.intp)
        holders[experts, copies[experts]] = shard
        copies[experts] += 1
    holders[-1], copies[-2:] = -1, 1
    return holders[:, : copies.max()], copies


def holders_of(ids: Any, parts: tuple[Part, ...]) -> Any:
    """The shard that runs each choice, or -1.

    Among an expert's copies it depends on the token's own ids alone. So copies get traffic at one
    token a call, and a token's bits do not depend on its batch. The C++ client picks the same.
    """
    holders, copies = _holders_table(parts)
    rows = np.minimum(np.maximum(ids, -1), len(copies) - 2)
    if holders.shape[1] == 1:
        return holders[rows, 0]
    words = ids.astype(np.uint32)
    odd = np.arange(1, 2 * ids.shape[1], 2, dtype=np.uint32)
    token = ((words + 1) * odd).sum(axis=1, keepdims=True, dtype=np.uint32)
    copy = ((token + words) * np.uint32(2654435761) >> 16) % copies[rows]
    return holders[rows, copy]


def forward_on_shards(
    call: OpCall, pieces: Sequence[bytes], parts: tuple[Part, ...], ask: Ask
) -> Steps[Message]:
    request = call.request
    if not _can_split(call):
        response = yield from ask(0, pieces)
        if is_partial(response):
            raise error_for("INTERNAL", "x: shard 0 answered a call that cannot be split")
        return response

    given = {
        name: _array(data, field.dtype, field.shape)
        for (name, field), data in zip(call.inline.items(), pieces[2::2], strict=True)
    }
    x = given["x"]
    if "ids" in given:
        whole, ids, weights = message_type("ForwardResponse")(), given["ids"], given["weights"]
    else:
        # A CPU's gate and a GPU's can break a near tie differently, so only one shard's is asked.
        gate = _REQUEST(layer=request.layer, want=_CHOICES).SerializeToString()
        whole = yield from ask(0, [gate, *pieces[1:]])
        ids, weights = _elements(whole.ids), _elements(whole.weights)
        for name in set(_CHOICES).difference(request.want):
            whole.ClearField(name)

    holders = holders_of(ids, parts)
    adds_shared = parts[0].has_shared and not request.routed_only
    busy = set(holders.ravel().tolist()) - {-1}
    if adds_shared or not busy:  # a call without work still has its tensors checked
        busy.add(0)
    asked, all_rows = [], []
    for shard in sorted(busy):
        own = holders == shard
        # A shard gets only the rows that have work there.
        is_for_all = len(x) == 1 or (shard == 0 and adds_shared)
        rows = slice(None) if is_for_all else np.flatnonzero(own.any(axis=1))
        message = [_options(request.layer, shard > 0 or request.routed_only)]
        message += _field("x", x[rows]) + _field("weights", weights[rows])
        message += _field("ids", np.where(own, ids, -1)[rows])
        asked.append(ask(shard, message))
        all_rows.append(rows)
    answers = yield from together(asked)

    dtype = _arrays.BY_API_NUMBER.get(request.x_dtype, call.inline["x"].dtype)
    total = np.zeros(x.shape, np.float32)
    with np.errstate(all="ignore"):  # as on a server, infinities and NaN pass in silence
        for rows, answer in zip(all_rows, answers, strict=True):
            total[rows] += _elements(answer.x)
        whole.x.data = total.astype(_arrays.numpy_dtype(dtype), copy=False).tobytes()
    whole.x.dtype, whole.x.shape[:] = dtype.api_number, total.shape
    return whole


@lru_cache(maxsize=1024)
def _options(layer: int, routed_only: bool) -> bytes:
    request = _REQUEST(layer=layer, routed_only=routed_only, x_dtype=_F32.api_number)
    return bytes(request.SerializeToString())


def _can_split(call: OpCall) -> bool:
    """False for a call that wants the gate alone, and for one that a server will refuse."""
    inline, request = call.inline, call.request
    want = set(request.want or ["x"])
    if "x" not in want or "x" not in inline:
        return False
    if request.x_dtype not in (0, _F32.api_number, inline["x"].dtype.api_number):
        return False
    if inline.keys() == {"x"}:
        return want <= {"x", *_CHOICES}
    return (
        inline.keys() == {"x", *_CHOICES}
        and want == {"x"}
        and inline["ids"].dtype.name in ("int32", "int64")
        and inline["ids"].shape == inline["weights"].shape
        and len(inline["ids"].shape) == len(inline["x"].shape) == 2
        and inline["ids"].shape[0] == inline["x"].shape[0]
    )


def _array(data: bytes, dtype: _arrays.Dtype, shape: Sequence[int]) -> Any:
    return np.ndarray(shape, _arrays.numpy_dtype(dtype), data)


def _elements(tensor: Message) -> Any:
    return _array(tensor.data, _arrays.BY_API_NUMBER[tensor.dtype], tensor.shape[:])


def _field(name: str, array: Any) -> list[bytes]:
    dtype = _arrays.find_dtype(name, array.dtype)
    return [tensor_field(_REQUEST, name, dtype, array.shape).header, array.tobytes()]
