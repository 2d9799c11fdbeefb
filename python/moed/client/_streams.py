"""Calls over one Exchange stream, which run in the order sent and can be pipelined."""

import asyncio
import collections
import queue
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import grpc

from moed.client import _keeper
from moed.client._api import Message, message_type
from moed.client._connection import Connection
from moed.client._errors import UnavailableError, UnreachableError, error_for
from moed.client._ops import AwaitableOps, Op, PendingOps
from moed.client._server import Server
from moed.client._servers import CallOptions, seconds_until
from moed.client._session import Session

_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


class _Answer(Future[Any]):
    """A future that fails at once in a forked child, which lacks the thread that completes it."""

    def __init__(self) -> None:
        super().__init__()
        self._maker = _keeper.this_process()

    def result(self, timeout: float | None = None) -> Any:
        _keeper.check_made_here(self._maker)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        _keeper.check_made_here(self._maker)
        return super().exception(timeout)


@dataclass
class _Pending:
    request: bytes
    decode: Callable[[Message], Any]
    deadline: float | None
    future: Future[Any] = field(default_factory=_Answer)


def _once_connected(
    connection: Connection, requests: queue.SimpleQueue[bytes | None], sent: threading.Event
) -> Iterator[bytes]:
    try:
        if not connection.is_ready():
            connection.check_health(b"")
    except (grpc.RpcError, ValueError):  # the second is for a channel that has been closed
        return
    sent.set()
    yield from iter(requests.get, None)


class _Exchange:
    """One gRPC stream to the first server that can be reached, and the thread that reads it."""

    def __init__(self, servers: list[Server], options: CallOptions, first: _Pending) -> None:
        self._untried = iter(servers)
        self._options = options
        self._pending = collections.deque([first])
        self._changed = threading.Condition()
        self._finishing = False
        self._ended = False
        self._timed_out: _Pending | None = None
        self._open(next(self._untried))
        threading.Thread(target=self._read, name="moed-stream", daemon=True).start()
        if options.timeout is not None:
            threading.Thread(target=self._watch, name="moed-stream-watch", daemon=True).start()

    def send(self, pending: _Pending) -> bool:
        """False once the stream has ended."""
        with self._changed:
            if not self._ended:
                self._pending.append(pending)
                self._requests.put(pending.request)
            return not self._ended

    def finish(self) -> None:
        """Lets the calls that were sent run, and then ends the stream."""
        with self._changed:
            self._finishing = True
            self._requests.put(None)

    def _open(self, server: Server) -> None:
        self._server, self._connection = server, server.connect()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        for pending in self._pending:
            self._requests.put(pending.request)
        if self._finishing:
            self._requests.put(None)
        start: Any = self._connection.channel.stream_stream(
            "/moed.v1.Moe/Exchange", None, message_type("ExchangeResponse").FromString
        )
        self._sent = threading.Event()
        self._answers: Any = start(
            _once_connected(self._connection, self._requests, self._sent),
            metadata=self._connection.headers(self._options.request_id),
        )

    def _read_to_end(self) -> Exception:
        try:
            for answer in self._answers:
                self._connection.has_answered = True
                self._settle(self._pending.popleft(), answer)
        except grpc.RpcError as error:
            if self._timed_out is None:
                return self._server.explain(error, self._connection, self._sent.is_set())
            self._server.suspect(self._connection)
            return UnavailableError("the stream has ended, because an earlier call timed out")
        return UnavailableError(f"{self._server.address}: ended the stream")

    def _read(self) -> None:
        while not self._ended:
            failure = self._read_to_end()
            with self._changed:
                self._requests.put(None)
                # Calls that never left go to the next server.
                goes_on = isinstance(failure, UnreachableError) and self._timed_out is None
                server = next(self._untried, None) if goes_on else None
                try:
                    if server is not None:
                        self._open(server)
                        continue
                except (OSError, ValueError) as bad_file:
                    failure = bad_file
                self._ended = True
                self._changed.notify()
        while self._pending:
            pending = self._pending.popleft()
            late = pending is self._timed_out
            pending.future.set_exception(
                self._options.too_late(self._server.address) if late else failure
            )

    @staticmethod
    def _settle(pending: _Pending, answer: Message) -> None:
        if answer.HasField("error"):
            code = _CODE_NAMES.get(answer.error.code, "UNKNOWN")
            pending.future.set_exception(error_for(code, answer.error.message))
            return
        try:
            pending.future.set_result(pending.decode(answer))
        except Exception as error:
            pending.future.set_exception(error)

    def _watch(self) -> None:
        # All calls have the same timeout, so a call sent while this thread sleeps cannot be due
        # before it wakes. That is why sending does not have to wake it.
        with self._changed:
            while not self._ended:
                try:
                    remaining = seconds_until(self._pending[0].deadline)
                    if remaining == 0:
                        self._timed_out = self._pending[0]
                        self._answers.cancel()
                        return
                except IndexError:
                    remaining = self._options.timeout
                self._changed.wait(remaining)


class _Sender:
    """Opens a new stream whenever the last one has ended."""

    def __init__(self, session: Session, options: CallOptions) -> None:
        self._session = session
        self._options = options
        self._exchange: _Exchange | None = None
        self._last: Future[Any] | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._maker = _keeper.this_process()

    def send_op(self, op: Op, arguments: Mapping[str, Any]) -> Future[Any]:
        call = self._session.prepare(self._options, op, arguments)
        result_of = self._session.result_of
        return self.send(
            call.for_stream(),
            lambda answer: result_of(call, getattr(answer, op.name)),
            call.handles,
        )

    def send(
        self, request: bytes, decode: Callable[[Message], Any], handles: Collection[str] = ()
    ) -> Future[Any]:
        _keeper.check_made_here(self._maker)
        pending = _Pending(request, decode, self._options.deadline())
        pending.future.set_running_or_notify_cancel()  # what is sent cannot be called back
        with self._lock:
            if self._closed:
                raise ValueError("the stream is closed")
            if self._exchange is None or not self._exchange.send(pending):
                session = self._session
                servers = session.servers_for(handles) if handles else session.servers.home_first()
                self._exchange = _Exchange(servers, self._options, pending)
            self._last = pending.future
        return pending.future

    def close(self) -> list[Future[Any]]:
        """Gives what to wait for."""
        if self._maker is not _keeper.this_process():
            return []  # a forked child leaves the stream to its parent
        with self._lock:
            self._closed = True
            if self._exchange is not None:
                self._exchange.finish()
            self._exchange = None
            return [] if self._last is None else [self._last]


class _AnyStream:
    def __init__(self, session: Session, options: CallOptions) -> None:
        self._sender = _Sender(session, options)
        _keeper.when_collected(self, self._sender.close)

    def _ping(self) -> Future[None]:
        return self._sender.send(b"", lambda _: None)


class Stream(_AnyStream, PendingOps):
    """Each op sends its call at once, and gives a concurrent.futures.Future of the result."""

    def ping(self) -> Future[None]:
        """A call that the server only answers."""
        return self._ping()

    def close(self) -> None:
        """Waits for the calls that were sent."""
        wait(self._sender.close())

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_op(self, op: Op, arguments: Mapping[str, Any]) -> Future[Any]:
        return self._sender.send_op(op, arguments)


class AsyncStream(_AnyStream, AwaitableOps):
    """Each op sends its call at once, and gives an asyncio.Future of the result."""

    def ping(self) -> asyncio.Future[None]:
        """A call that the server only answers."""
        return asyncio.wrap_future(self._ping())

    async def aclose(self) -> None:
        """Waits for the calls that were sent."""
        await asyncio.gather(
            *map(asyncio.wrap_future, self._sender.close()), return_exceptions=True
        )

    async def __aenter__(self) -> "AsyncStream":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _call_op(self, op: Op, arguments: Mapping[str, Any]) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._sender.send_op(op, arguments))
