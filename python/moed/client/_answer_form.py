"""Reads a small answer without protobuf, when all but its elements equal an earlier answer's."""

import struct
from collections.abc import Sequence

# Past this size, copying the elements takes longer than parsing.
_MOST_BYTES = 1 << 16


class AnswerForm:
    """The bytes around the tensors' elements. They hold every tag and length of the message."""

    def __init__(self, raw: bytes, spans: Sequence[tuple[int, int]]) -> None:
        pattern, position = "", 0
        for start, size in spans:
            pattern += f"{start - position}s{size}s"
            position = start + size
        self._size = len(raw)
        self._unpack = struct.Struct(f"{pattern}{len(raw) - position}s").unpack
        self._between = self._unpack(raw)[::2]

    @staticmethod
    def find(raw: bytes, elements: Sequence[bytes]) -> "AnswerForm | None":
        """None unless each tensor's elements occur just once in the answer, and in this order."""
        if len(raw) > _MOST_BYTES:
            return None
        spans, position = [], 0
        for data in elements:
            start = raw.find(data)
            if start < position or raw.find(data, start + 1) != -1:
                return None
            spans.append((start, len(data)))
            position = start + len(data)
        return AnswerForm(raw, spans)

    def elements(self, raw: bytes) -> Sequence[bytes] | None:
        """None for an answer of another form."""
        if len(raw) != self._size:
            return None
        parts = self._unpack(raw)
        return parts[1::2] if parts[::2] == self._between else None
