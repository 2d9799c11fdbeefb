"""Puts tensors' bytes into a serialized request without going through protobuf.

A message's fields may come in any order, so a request is its other fields, followed by each
tensor's header and elements. The headers depend only on dtypes and shapes, and are made once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import grpc

from moed.client._api import Message, message_type
from moed.client._arrays import Dtype
from moed.client._errors import error_for

_TENSOR = message_type("Tensor")
_EXCHANGE_RESPONSE = message_type("ExchangeResponse")
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}
_LENGTH_DELIMITED = 2


@dataclass(frozen=True)
class TensorField:
    dtype: Dtype
    shape: tuple[int, ...]
    header: bytes  # all that comes before the elements
    size: int  # of the header and the elements


@lru_cache(maxsize=1024)
def tensor_field(request_type: Any, name: str, dtype: Dtype, shape: tuple[int, ...]) -> TensorField:
    size = prod(shape) * dtype.size
    inner = _TENSOR(dtype=dtype.api_number, shape=shape).SerializeToString()
    inner += _field_start(_TENSOR, "data", size)
    header = _field_start(request_type, name, len(inner) + size) + inner
    return TensorField(dtype, shape, header, len(header) + size)


def envelope(op: str, request_size: int) -> bytes:
    """What comes before an op's request on a stream."""
    return _field_start(message_type("ExchangeRequest"), op, request_size)


def for_stream(op: str, pieces: Sequence[bytes]) -> bytes:
    return b"".join([envelope(op, sum(map(len, pieces))), *pieces])


def from_stream(raw: bytes) -> Message:
    """Parses an ExchangeResponse, and raises its error."""
    answer = _EXCHANGE_RESPONSE.FromString(raw)
    if answer.HasField("error"):
        raise error_for(_CODE_NAMES.get(answer.error.code, "UNKNOWN"), answer.error.message)
    return answer


def _field_start(message: Any, name: str, size: int) -> bytes:
    number = message.DESCRIPTOR.fields_by_name[name].number
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(size)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
