"""Memory that outlives a call, so that tensors need not cross the wire."""

import asyncio
import math
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from moed.client._arrays import find_dtype, reinterpret
from moed.client._lease import Lease, Memory

if TYPE_CHECKING:
    import numpy.typing
    import torch


@dataclass(frozen=True)
class RemoteTensor:
    """Names a tensor in a buffer, as an input of any op or in its `out`.

    It keeps the buffer from being collected. A pickled copy does not, and works in any client.
    """

    handle: str = field(repr=False)  # a secret
    offset: int
    shape: tuple[int, ...]
    dtype: str
    _buffer: "Buffer | None" = field(default=None, repr=False, compare=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * find_dtype("dtype", self.dtype).size

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteTensor, (self.handle, self.offset, self.shape, self.dtype)


class Buffer:
    """Memory that calls to one server can name. Clients make buffers.

    Its lease is renewed in the background, and given up when it is closed or collected. Arrays and
    tensors from `numpy` and `torch` keep the memory until they are gone too.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory: Memory | None = memory
        self._size = memory.lease.size
        self._handle = memory.lease.handle

    @property
    def handle(self) -> str:
        """All that another client needs to use the buffer or to map it."""
        return self._handle

    @property
    def size(self) -> int:
        return self._size

    def remote(self, shape: Sequence[int], dtype: object, offset: int = 0) -> RemoteTensor:
        """Names the tensor that starts `offset` bytes into the buffer."""
        element = find_dtype("dtype", dtype)
        sizes, offset = tuple(map(operator.index, shape)), operator.index(offset)
        tensor = RemoteTensor(self._open().lease.handle, offset, sizes, element.name, self)
        if any(size < 0 for size in sizes):
            raise ValueError(f"shape: is {list(sizes)}; expected no negative size")
        if offset < 0 or offset % element.size != 0:
            raise ValueError(f"offset: is {offset}; expected 0 or more, in steps of {element.size}")
        if offset + tensor.nbytes > self.size:
            raise ValueError(
                f"shape: {element.name} {list(sizes)} at offset {offset} ends at byte "
                f"{offset + tensor.nbytes}, but the buffer has {self.size}"
            )
        return tensor

    def numpy(
        self, shape: Sequence[int], dtype: object, offset: int = 0
    ) -> "numpy.typing.NDArray[Any]":
        """A view of a buffer that is mapped in host memory."""
        if self._is_on_gpu():
            raise ValueError("the buffer is on a GPU, which NumPy cannot reach; use torch()")
        view: numpy.typing.NDArray[Any] = self._cut(self._open().host_view(), shape, dtype, offset)
        return view

    def torch(self, shape: Sequence[int], dtype: object, offset: int = 0) -> "torch.Tensor":
        """A view of a mapped buffer, on the GPU if that is where the memory is."""
        import torch

        if self._is_on_gpu():
            raw = self._open().cuda_view()
        elif (host := self._open().host_view()).flags.writeable:
            raw = torch.from_numpy(host)
        else:
            raise ValueError("the buffer is read-only, which a tensor cannot be; use numpy()")
        view: torch.Tensor = self._cut(raw, shape, dtype, offset)
        return view

    def close(self) -> None:
        """Returns once the server has let go, or at once while views still need the memory."""
        if (lease := self._let_go()) is not None:
            lease.released.wait(lease.seconds_to_release)

    async def aclose(self) -> None:
        if (lease := self._let_go()) is not None:
            await asyncio.to_thread(lease.released.wait, lease.seconds_to_release)

    def __enter__(self) -> "Buffer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> "Buffer":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Buffer cannot be copied; pass on its handle or a RemoteTensor")

    def _open(self) -> Memory:
        if self._memory is None:
            raise ValueError("the buffer is closed")
        return self._memory

    def _let_go(self) -> Lease | None:
        """Gives the lease if nothing else held the memory."""
        if self._memory is None:
            return None
        lease, memory = self._memory.lease, weakref.ref(self._memory)
        self._memory = None
        return lease if memory() is None else None

    def _is_on_gpu(self) -> bool:
        mapping = self._open().lease.mapping
        if mapping is None:
            raise ValueError("the buffer is not mapped in this process; see map_buffer()")
        return mapping.cuda_device is not None

    def _cut(self, raw: Any, shape: Sequence[int], dtype: object, offset: int) -> Any:
        tensor = self.remote(shape, dtype, offset)
        piece = raw[tensor.offset : tensor.offset + tensor.nbytes]
        return reinterpret(piece, find_dtype("dtype", dtype), tensor.shape)
