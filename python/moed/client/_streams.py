"""Calls over Exchange streams, which are sent at once and can be pipelined."""

import asyncio
import functools
import random
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

from moed.client import _keeper
from moed.client._answer import Answer
from moed.client._api import Message
from moed.client._encoding import for_stream, from_stream
from moed.client._exchange import Decode, Exchange
from moed.client._op_call import OpCall
from moed.client._ops import AwaitableOps, Op, PendingOps
from moed.client._pool import Pool
from moed.client._server import Server
from moed.client._servers import CallOptions, Through
from moed.client._session import Session
from moed.client._shards import is_partial
from moed.client._steps import Background, Steps


def _read_ping(raw: bytes, _address: str) -> None:
    if raw:
        from_stream(raw)


class _Sender:
    """Opens a new stream whenever the last one has ended."""

    def __init__(self, session: Session, options: CallOptions) -> None:
        self._session = session
        self._options = options
        self._exchange: Exchange | None = None
        self._last: Future[Any] | None = None
        # With several servers, Forward has a stream to each one that it uses, and keeps to the same
        # replicas while they work.
        self._to_pool: dict[Server, Exchange] = {}
        self._turn = random.SystemRandom().randrange(1 << 30)
        self._in_pool: set[Future[Any]] = set()
        self._closed = False
        self._lock = threading.Lock()
        self._maker = _keeper.this_process()

    def send_op(self, op: Op, arguments: Mapping[str, Any]) -> Future[Any]:
        call = self._session.describe(self._options, op, arguments)
        pieces = call.pieces(arguments)
        decode: Decode = call.result_on_stream
        if op.name == "forward":
            pool = self._session.pool
            if not (pool.is_one_server or call.handles):
                return self._send_to_pool(pool, call, pieces)
            decode = functools.partial(self._whole_result, pool, call, pieces)
        return self.send(b"".join([call.envelope, *pieces]), decode, call.handles)

    def send(self, request: bytes, decode: Decode, handles: Collection[str] = ()) -> Future[Any]:
        _keeper.check_made_here(self._maker)
        deadline, session = self._options.deadline(), self._session
        with self._lock:
            answer = self._exchange.send(request, decode, deadline) if self._exchange else None
            while answer is None:
                self._check_open()
                servers = session.servers_for(handles) if handles else session.servers.home_first()
                self._exchange = Exchange(servers, self._options)
                answer = self._exchange.send(request, decode, deadline)
            self._last = answer
        return answer

    def close(self) -> list[Future[Any]]:
        """Gives what to wait for."""
        if self._maker is not _keeper.this_process():
            return []  # a forked child leaves the stream to its parent
        with self._lock:
            self._closed = True
            if self._exchange is not None:
                self._exchange.finish()
            self._exchange = None
            self._leave_pool_if_done()
            return [*self._in_pool] if self._last is None else [*self._in_pool, self._last]

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the stream is closed")

    def _whole_result(
        self, pool: Pool, call: OpCall, pieces: Sequence[bytes], raw: bytes, address: str
    ) -> Any:
        response, outputs, elements = call.read_from_stream(raw)
        if is_partial(response) and not call.handles:
            return Background(self._forward(pool, call, pieces, None))  # says what is missing
        pool.checked(call, response, address)
        return call.result_of(outputs, elements)

    def _forward(
        self, pool: Pool, call: OpCall, pieces: Sequence[bytes], through: Through | None
    ) -> Steps[Any]:
        response = yield from pool.forward(call, pieces, self._options, through, self._turn)
        return call.result(response)

    def _send_to_pool(self, pool: Pool, call: OpCall, pieces: Sequence[bytes]) -> Future[Any]:
        answer = Answer(None, threading.Lock())
        with self._lock:
            self._check_open()
            self._in_pool.add(answer)
        answer.add_done_callback(self._forget)
        answer.follow(Background(self._forward(pool, call, pieces, self._send_to)))
        return answer

    def _send_to(
        self, server: Server, pieces: Sequence[bytes], deadline: float | None
    ) -> Future[Message]:
        message = for_stream("forward", pieces), lambda raw, _: from_stream(raw).forward, deadline
        with self._lock:
            answer = self._to_pool[server].send(*message) if server in self._to_pool else None
            while answer is None:
                self._to_pool[server] = Exchange([server], self._options)
                answer = self._to_pool[server].send(*message)
            self._leave_pool_if_done()  # one shard's steps go on after another's have failed
        return answer

    def _forget(self, answer: Future[Any]) -> None:
        with self._lock:
            self._in_pool.remove(answer)
            self._leave_pool_if_done()

    def _leave_pool_if_done(self) -> None:
        """A call's next step may need a stream, so they stay open until the last has its answer."""
        while self._closed and not self._in_pool and self._to_pool:
            self._to_pool.popitem()[1].finish()


class _AnyStream:
    def __init__(self, session: Session, options: CallOptions) -> None:
        self._sender = _Sender(session, options)
        _keeper.when_collected(self, self._sender.close)

    def _ping(self) -> Future[None]:
        return self._sender.send(b"", _read_ping)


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
