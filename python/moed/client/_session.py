"""What the blocking and the asyncio client share: every call, as steps."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from moed._results import Result
from moed.client import _arrays, _cuda, _keeper, _known_calls, _lease
from moed.client._api import Message, new_request
from moed.client._buffers import Buffer, RemoteTensor
from moed.client._errors import DeadlineExceededError, UnavailableError
from moed.client._lease import Lease, Memory
from moed.client._op_call import OpCall
from moed.client._ops import Op
from moed.client._pool import Pool, info_of
from moed.client._server import PROBE_SECONDS, Server
from moed.client._servers import Call, CallOptions, Servers, seconds_until
from moed.client._steps import Steps

# A piece of this size stays in the CPU's cache while protobuf copies it, and fits in a message.
_PIECE_BYTES = 1 << 20


class Session:
    def __init__(self, servers: list[Server]) -> None:
        self._open: tuple[Servers, Pool] | None = Servers(servers), Pool(servers)
        # Replaced, never changed, so that any thread can read it.
        self._memories: dict[str, weakref.ref[Memory]] = {}
        self._adding = threading.Lock()
        self._maker = _keeper.this_process()

    @property
    def servers(self) -> Servers:
        return self._while_open()[0]

    @property
    def pool(self) -> Pool:
        return self._while_open()[1]

    def close(self) -> None:
        self._open = None

    def servers_for(self, handles: Collection[str]) -> list[Server]:
        if not handles:
            return self.servers.in_turn()
        servers = self.servers  # raises once the client is closed
        for handle in handles:
            if handle in self._memories and (memory := self._memories[handle]()) is not None:
                return [memory.lease.server]
        return servers.home_first()

    def describe(self, options: CallOptions, op: Op, arguments: Mapping[str, Any]) -> OpCall:
        locate = self._locate if self._memories else None
        return _known_calls.describe(op, arguments, options.load_counter, locate)

    def call_op(
        self, options: CallOptions, op: Op, arguments: Mapping[str, Any]
    ) -> Steps[Result[Any]]:
        call, pool = self.describe(options, op, arguments), self.pool
        pieces = call.pieces(arguments)
        if op.name == "forward" and not call.handles:
            return call.result((yield from pool.forward(call, pieces, options)))
        servers = self.servers_for(call.handles)
        sent = Call(
            call.request, servers, call.repeatable, bool(call.handles), None, lambda _: pieces
        )
        response, server = yield from sent.run(options)
        if op.name == "forward":
            pool.checked(call, response, server.address)
        return call.result(response)

    def get_info(self, options: CallOptions) -> Steps[dict[str, Any]]:
        call = Call(new_request("GetInfo"), self.servers.home_first(), repeatable=True)
        response, _ = yield from call.run(options)
        return info_of(response)

    def create_buffer(self, options: CallOptions, size: int, lease: float | None) -> Steps[Buffer]:
        request = new_request("CreateBuffer", size=_check_size(size), lease_seconds=lease)
        memory, _ = yield from self._take_lease(options, request)
        return Buffer(memory)

    def map_buffer(
        self, options: CallOptions, buffer: Buffer | str, lease: float | None
    ) -> Steps[Buffer]:
        handle = buffer.handle if isinstance(buffer, Buffer) else buffer
        request = new_request("ExportBuffer", handle=handle, lease_seconds=lease)
        memory, response = yield from self._take_lease(options, request, handle)
        memory.lease.mapping = _lease.map_region(response.region)
        return Buffer(memory)

    def create_shared_buffer(
        self, options: CallOptions, size: int, lease: float | None
    ) -> Steps[Buffer]:
        _check_size(size)
        # The object has a name only until the server has opened it. Asking first keeps that time
        # short, so that a client which is stopped while it waits has nothing to leave behind.
        deadline, servers = options.deadline(), (yield from self._home_first())
        yield from Call(new_request("GetInfo"), servers, repeatable=True).run(options, deadline)
        with _lease.new_shared_memory(size) as name:
            return (
                yield from self.import_shared_memory(options, name, size, 0, False, lease, deadline)
            )

    def import_shared_memory(
        self,
        options: CallOptions,
        name: str,
        size: int,
        offset: int,
        read_only: bool,
        lease: float | None,
        deadline: float | None = None,
    ) -> Steps[Buffer]:
        shared = {"name": "/" + name.removeprefix("/"), "offset": offset, "size": _check_size(size)}
        request = new_request(
            "ImportBuffer",
            region={"shared_memory": shared},
            read_only=read_only,
            lease_seconds=lease,
        )
        memory, _ = yield from self._take_lease(options, request, deadline=deadline)
        memory.lease.mapping = _lease.map_region(request.region, read_only)
        return Buffer(memory)

    def import_cuda_tensor(
        self, options: CallOptions, tensor: Any, read_only: bool, lease: float | None
    ) -> Steps[Buffer]:
        gpu = _arrays.cuda_device(tensor)
        address = None if gpu is None else _arrays.address_of(tensor)
        if gpu is None or not address:
            raise ValueError("tensor: expected a contiguous PyTorch tensor on a GPU, with elements")
        try:
            handle, offset = _cuda.export_allocation(gpu, address)
        except RuntimeError as error:
            raise ValueError(
                f"tensor: CUDA IPC takes only memory from cudaMalloc, which PyTorch does not use "
                f"with expandable_segments or cudaMallocAsync; use map_buffer instead ({error})"
            ) from None
        # PyTorch may have handed the memory on while kernels on this stream still use it.
        sys.modules["torch"].cuda.current_stream(gpu).synchronize()
        region = {"ipc_handle": handle, "offset": offset, "size": tensor.nbytes}
        request = new_request(
            "ImportBuffer",
            region={"cuda_ipc": {**region, "device_uuid": _cuda.device_uuid(gpu)}},
            read_only=read_only,
            lease_seconds=lease,
        )
        memory, _ = yield from self._take_lease(options, request)
        memory.lease.mapping = _lease.Mapping(address, gpu, owner=tensor.untyped_storage())
        return Buffer(memory)

    def read(self, options: CallOptions, tensor: RemoteTensor, like: Any) -> Steps[Any]:
        raw = np.empty(_check_remote(tensor).nbytes, np.uint8)
        deadline = options.deadline()
        for start in range(0, raw.size, _PIECE_BYTES):
            piece = raw[start : start + _PIECE_BYTES]
            request = new_request("ReadBuffer", slice=_slice_of(tensor, start, piece.size))
            response = yield from self._call_on_buffer(options, request, deadline)
            piece[:] = np.frombuffer(response.data, np.uint8)
        dtype = _arrays.find_dtype("tensor", tensor.dtype)
        return _arrays.from_host_bytes(raw, dtype, tensor.shape, like)

    def write(self, options: CallOptions, tensor: RemoteTensor, values: Any) -> Steps[None]:
        _arrays.check_array("values", values)
        given = _arrays.find_dtype("values", values.dtype).name, tuple(values.shape)
        if given != (_check_remote(tensor).dtype, tensor.shape):
            raise ValueError(
                f"values: is {given[0]} {list(given[1])}, but the tensor is {tensor.dtype} "
                f"{list(tensor.shape)}"
            )
        raw = _arrays.host_bytes(values)
        deadline = options.deadline()
        for start in range(0, raw.size, _PIECE_BYTES):
            data = raw[start : start + _PIECE_BYTES].tobytes()
            request = new_request(
                "WriteBuffer", slice=_slice_of(tensor, start, len(data)), data=data
            )
            yield from self._call_on_buffer(options, request, deadline)

    def _while_open(self) -> tuple[Servers, Pool]:
        _keeper.check_made_here(self._maker)
        if (opened := self._open) is None:
            raise ValueError("the client is closed")
        return opened

    def _call_on_buffer(
        self, options: CallOptions, request: Message, deadline: float | None
    ) -> Steps[Message]:
        call = Call(request, self.servers_for([request.slice.handle]), names_handle=True)
        response, _ = yield from call.run(options, deadline)
        return response

    def _take_lease(
        self,
        options: CallOptions,
        request: Message,
        handle: str | None = None,
        deadline: float | None = None,
    ) -> Steps[tuple[Memory, Message]]:
        deadline = deadline or options.deadline()
        servers = (yield from self._home_first()) if handle is None else self.servers_for([handle])
        if balanced := [server.address for server in servers if server.is_balanced]:
            raise ValueError(
                f"{balanced[0]}: spreads calls over several servers, but a buffer belongs to one; "
                "list their addresses instead"
            )
        # A buffer that a lost answer leaves behind goes when its lease runs out.
        call = Call(request, servers, handle is None, handle is not None, _lease.give_back)
        known = self.servers  # the client may be closed meanwhile
        response, server = yield from call.run(options, deadline)
        memory = Memory(Lease(server, response.buffer))
        if handle is None:
            known.home = server
        with self._adding:
            living = {name: each for name, each in self._memories.items() if each() is not None}
            self._memories = {**living, memory.lease.handle: weakref.ref(memory)}
        return memory, response

    def _home_first(self) -> Steps[list[Server]]:
        """Lists the servers to try for a new buffer, starting with the one that has the others.

        If that server is marked as down, it is asked again, since one timeout may be the cause. A
        server that has just resumed may count the timeout from before its pause, and end that call
        at once. So what is left of the time goes to a second one.
        """
        home, memories = self.servers.home, (each() for each in self._memories.values())
        if home.is_down and any(each and each.lease.server is home for each in memories):
            options = CallOptions(PROBE_SECONDS, wait_for_server=False)
            deadline = options.deadline()
            call = Call(new_request("GetInfo"), [home], repeatable=True)
            for _ in range(2):
                with contextlib.suppress(UnavailableError, DeadlineExceededError):
                    yield from call.run(options, deadline)
                    home.is_down = False
                if not home.is_down or seconds_until(deadline) == 0:
                    break
        return self.servers.home_first()

    def _locate(self, array: Any) -> RemoteTensor | None:
        if array.nbytes == 0:
            return None
        address, gpu = _arrays.address_of(array), _arrays.cuda_device(array)
        if address is None:
            return None
        for reference in self._memories.values():
            memory = reference()
            if memory is None or (mapping := memory.lease.mapping) is None:
                continue
            offset = address - mapping.address
            if mapping.cuda_device == gpu and 0 <= offset <= memory.lease.size - array.nbytes:
                return Buffer(memory).remote(array.shape, array.dtype, offset)
        return None


def _check_size(size: int) -> int:
    if size <= 0:
        raise ValueError(f"size: is {size}; expected at least 1 byte")
    return size


def _check_remote(tensor: RemoteTensor) -> RemoteTensor:
    if not isinstance(tensor, RemoteTensor):
        raise TypeError(f"tensor: is a {type(tensor).__name__}; expected one from Buffer.remote")
    return tensor


def _slice_of(tensor: RemoteTensor, start: int, size: int) -> dict[str, object]:
    return {"handle": tensor.handle, "offset": tensor.offset + start, "size": size}
