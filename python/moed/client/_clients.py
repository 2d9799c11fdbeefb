"""The two clients. They differ only in how they wait."""

import copy
import dataclasses
from collections.abc import Awaitable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from moed.client import _addresses
from moed.client._addresses import Address
from moed.client._buffers import Buffer, RemoteTensor
from moed.client._credentials import Credentials, File
from moed.client._load import sum_load
from moed.client._ops import AwaitableOps, BlockingOps, Op
from moed.client._server import Server
from moed.client._servers import CallOptions
from moed.client._session import Session
from moed.client._steps import run, run_async
from moed.client._streams import AsyncStream, Stream

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

AnyClient = TypeVar("AnyClient", bound="_AnyClient")


class _OptionChanges(TypedDict, total=False):
    timeout: float | None
    wait_for_server: bool
    request_id: str | None
    load_counter: str | None


class _AnyClient:
    def __init__(
        self,
        address: Address | Sequence[Address] = "127.0.0.1:50051",
        *,
        timeout: float | None = 60.0,
        connect_timeout: float = 3.0,
        wait_for_server: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        tls_server_name: str | None = None,
        token_file: File | None = None,
        insecure: bool = False,
    ) -> None:
        """`address` is HOST:PORT, a socket's path or several of them. The first call connects."""
        self._options = CallOptions(timeout, wait_for_server)
        credentials = Credentials(tls_ca, tls_cert, tls_key, tls_server_name, token_file, insecure)
        servers = [Server(each, credentials, connect_timeout) for each in _addresses.split(address)]
        self._session = Session(servers)

    def with_options(self: AnyClient, **changes: "Unpack[_OptionChanges]") -> AnyClient:
        """The same client, with another timeout, wait_for_server, request_id or load_counter."""
        client = copy.copy(self)
        client._options = dataclasses.replace(self._options, **changes)
        return client

    def close(self) -> None:
        """Refuses new calls. Connections close when their calls, streams and buffers have ended."""
        self._session.close()


class Client(_AnyClient, BlockingOps):
    """Calls one moed server or several, with the ops of the local package. Threads may share it."""

    def get_info(self) -> dict[str, Any]:
        """The server's device, model, limits and counters, named as in GetInfoResponse."""
        return run(self._session.get_info(self._options))

    def get_infos(self) -> dict[str, dict[str, Any]]:
        """The `get_info` of each server that answers, by its address."""
        return run(self._session.pool.get_infos(self._options))

    def get_load(
        self, name: str | None = None, *, reset: bool = False, remove: bool = False
    ) -> dict[str, Any]:
        """The counts of choices per expert over all servers, by the name of their load_counter."""
        return run(sum_load(self._session.servers, self._options, name, reset, remove))

    def create_buffer(self, size: int, *, lease: float | None = None) -> Buffer:
        """Zeroed memory on the server's device. It outlives a dead client by `lease` seconds."""
        return run(self._session.create_buffer(self._options, size, lease))

    def map_buffer(self, buffer: Buffer | str, *, lease: float | None = None) -> Buffer:
        """Maps what any client's create_buffer made, given it or its handle, into this process."""
        return run(self._session.map_buffer(self._options, buffer, lease))

    def create_shared_buffer(self, size: int, *, lease: float | None = None) -> Buffer:
        """Zeroed host memory that this process and the server both map."""
        return run(self._session.create_shared_buffer(self._options, size, lease))

    def import_shared_memory(
        self,
        name: str,
        size: int,
        offset: int = 0,
        *,
        read_only: bool = False,
        lease: float | None = None,
    ) -> Buffer:
        """Maps part of an existing POSIX shared memory object, here and in the server."""
        session, options = self._session, self._options
        return run(session.import_shared_memory(options, name, size, offset, read_only, lease))

    def import_cuda_tensor(
        self, tensor: "torch.Tensor", *, read_only: bool = False, lease: float | None = None
    ) -> Buffer:
        """Lets the server use a tensor on its GPU in place, for as long as the buffer lives."""
        return run(self._session.import_cuda_tensor(self._options, tensor, read_only, lease))

    def read(self, tensor: RemoteTensor, *, like: object = None) -> Any:
        """Copies a tensor out of a buffer: to NumPy, or to the device of the tensor `like`."""
        return run(self._session.read(self._options, tensor, like))

    def write(self, tensor: RemoteTensor, values: object) -> None:
        """Copies an array of the tensor's shape and dtype into its buffer."""
        run(self._session.write(self._options, tensor, values))

    def stream(self) -> Stream:
        """For calls that run in order, without waiting for each other's answers."""
        return Stream(self._session, self._options)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_op(self, op: Op, arguments: Mapping[str, Any]) -> object:
        return run(self._session.call_op(self._options, op, arguments))


class AsyncClient(_AnyClient, AwaitableOps):
    """Client's calls, to be awaited in any event loop. Cancelling a task cancels its call."""

    async def get_info(self) -> dict[str, Any]:
        return await run_async(self._session.get_info(self._options))

    async def get_infos(self) -> dict[str, dict[str, Any]]:
        return await run_async(self._session.pool.get_infos(self._options))

    async def get_load(
        self, name: str | None = None, *, reset: bool = False, remove: bool = False
    ) -> dict[str, Any]:
        return await run_async(sum_load(self._session.servers, self._options, name, reset, remove))

    async def create_buffer(self, size: int, *, lease: float | None = None) -> Buffer:
        return await run_async(self._session.create_buffer(self._options, size, lease))

    async def map_buffer(self, buffer: Buffer | str, *, lease: float | None = None) -> Buffer:
        return await run_async(self._session.map_buffer(self._options, buffer, lease))

    async def create_shared_buffer(self, size: int, *, lease: float | None = None) -> Buffer:
        return await run_async(self._session.create_shared_buffer(self._options, size, lease))

    async def import_shared_memory(
        self,
        name: str,
        size: int,
        offset: int = 0,
        *,
        read_only: bool = False,
        lease: float | None = None,
    ) -> Buffer:
        return await run_async(
            self._session.import_shared_memory(self._options, name, size, offset, read_only, lease)
        )

    async def import_cuda_tensor(
        self, tensor: "torch.Tensor", *, read_only: bool = False, lease: float | None = None
    ) -> Buffer:
        steps = self._session.import_cuda_tensor(self._options, tensor, read_only, lease)
        return await run_async(steps)

    async def read(self, tensor: RemoteTensor, *, like: object = None) -> Any:
        return await run_async(self._session.read(self._options, tensor, like))

    async def write(self, tensor: RemoteTensor, values: object) -> None:
        await run_async(self._session.write(self._options, tensor, values))

    def stream(self) -> AsyncStream:
        return AsyncStream(self._session, self._options)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _call_op(self, op: Op, arguments: Mapping[str, Any]) -> Awaitable[object]:
        return run_async(self._session.call_op(self._options, op, arguments))
