"""Which server gets a call, and which calls are sent again."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import grpc

from moed.client._api import Message, method_of
from moed.client._errors import (
    DeadlineExceededError,
    NotFoundError,
    ResourceExhaustedError,
    ServerError,
    UnavailableError,
    UnreachableError,
)
from moed.client._server import Server
from moed.client._steps import Pause, Rpc, Steps, Wait

LARGEST_MESSAGE = 2**31 - 1
_RETRIES = 2
_RECONNECT_SECONDS = 0.05

# Sends a request's pieces on a stream to a server, with a deadline.
Through = Callable[[Server, Sequence[bytes], float | None], Future[Message]]


@dataclass(frozen=True)
class CallOptions:
    timeout: float | None
    wait_for_server: bool
    request_id: str | None = None
    load_counter: str | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None and not 0 < self.timeout < 1e9:
            raise ValueError(f"timeout: is {self.timeout}; expected seconds above 0, or None")
        if self.request_id and not (self.request_id.isascii() and self.request_id.isprintable()):
            raise ValueError("request_id: is not printable ASCII")

    def deadline(self) -> float | None:
        return None if self.timeout is None else time.monotonic() + self.timeout

    def too_late(self, cause: object) -> DeadlineExceededError:
        return DeadlineExceededError(f"no answer within {self.timeout} s: {cause}")


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def wait_to_retry(
    options: CallOptions, deadline: float | None, failure: ServerError
) -> Steps[None]:
    """Raises the failure unless the caller has asked to wait for the servers."""
    if not options.wait_for_server:
        raise failure
    yield Pause(_RECONNECT_SECONDS)
    if seconds_until(deadline) == 0:
        raise options.too_late(failure)


def check_message_bytes(name: str, total: int) -> None:
    if total > LARGEST_MESSAGE - 2**20:  # leaves room for the options
        raise ResourceExhaustedError(
            f"{name}: brings the request to {total} bytes, but a message must stay under 2 GiB; "
            "put it in a buffer"
        )


@dataclass
class Call:
    request: Message
    # In the order to try them.
    servers: Sequence[Server]
    # Whether it may be sent again when it may already have run.
    repeatable: bool = False
    names_handle: bool = False
    # Takes an answer that came after the caller had given up.
    undo: Callable[[Server, Message], None] | None = None
    # What to send to each server, if that is more than the request.
    pieces: Callable[[Server], Sequence[bytes]] | None = None
    through: Through | None = None
    # Whether it leaves a server that has frozen, if another one works.
    flees: bool = False

    def run(
        self, options: CallOptions, deadline: float | None = None
    ) -> Steps[tuple[Message, Server]]:
        """Gives the response and the server that gave it. Calls may share a deadline."""
        deadline = deadline or options.deadline()
        for attempt in itertools.count():
            failures: list[ServerError] = []
            for server in self.servers:
                pieces = self.pieces(server) if self.pieces else [self.request.SerializeToString()]
                try:
                    if self.through is None:
                        return (yield from self._send(server, pieces, options, deadline)), server
                    return (yield from self._stream(self.through, server, pieces, deadline)), server
                except ServerError as failure:
                    if not self._may_go_on(failure):
                        raise
                    failures.append(failure.with_traceback(None))
            if self.names_handle:
                raise _explain_missing_handle(failures)
            interrupted = not all(isinstance(each, UnreachableError) for each in failures)
            if not interrupted or attempt >= _RETRIES:
                yield from wait_to_retry(options, deadline, failures[0])
        raise AssertionError("unreachable")

    def _send(
        self, server: Server, pieces: Sequence[bytes], options: CallOptions, deadline: float | None
    ) -> Steps[Message]:
        connection = server.connect()
        method = connection.method(method_of(self.request))
        headers = connection.headers(options.request_id)
        undo = self.undo and functools.partial(self.undo, server)
        number = connection.begin_call(deadline, self._has_refuge(server))
        sent = connection.is_ready()
        try:
            if not sent:
                yield Rpc(connection.check_health, b"", seconds_until(deadline), (), None)
                sent = True
            response = yield Rpc(method, b"".join(pieces), seconds_until(deadline), headers, undo)
        except grpc.RpcError as error:
            failure = server.explain(error, connection, sent)
        except GeneratorExit:  # as under asyncio.wait_for
            server.suspect(connection)
            raise
        else:
            connection.has_answered = True
            return response
        finally:
            connection.end_call(number)
        if isinstance(failure, DeadlineExceededError):
            server.suspect(connection)
            raise options.too_late(server.address)
        raise failure

    def _stream(
        self, through: Through, server: Server, pieces: Sequence[bytes], deadline: float | None
    ) -> Steps[Message]:
        connection = server.connect()
        answer = through(server, pieces, deadline)
        number = connection.begin_call(deadline, self._has_refuge(server))
        try:
            yield Wait(answer)
        finally:
            connection.end_call(number)
        if isinstance(answer.exception(), UnavailableError):
            server.is_down = True  # as while it loads, which does not end a stream
        return answer.result()

    def _has_refuge(self, server: Server) -> Callable[[], bool] | None:
        if not self.flees or len(self.servers) == 1:
            return None
        return lambda: any(other is not server and not other.is_down for other in self.servers)

    def _may_go_on(self, failure: ServerError) -> bool:
        if isinstance(failure, NotFoundError):
            return self.names_handle  # another client's buffer may be on any of the servers
        return isinstance(failure, UnreachableError) or (
            self.repeatable and isinstance(failure, UnavailableError)
        )


def _explain_missing_handle(failures: list[ServerError]) -> ServerError:
    for failure in failures:
        if not isinstance(failure, UnreachableError):
            return failure
    return NotFoundError(f"handle: its server is gone: {failures[0]}")


class Servers:
    def __init__(self, servers: list[Server]) -> None:
        self._servers = servers
        # The first turn is random, or clients that make one call each would all pick one server.
        self._turns = itertools.count(random.SystemRandom().randrange(len(servers)))
        # A call can name the buffers of only one server, so they are all made on the same one.
        self.home = servers[0]

    def in_turn(self) -> list[Server]:
        return self._starting_at(next(self._turns) % len(self._servers))

    def home_first(self) -> list[Server]:
        return self._starting_at(self._servers.index(self.home))

    def _starting_at(self, index: int) -> list[Server]:
        rotated = self._servers[index:] + self._servers[:index]
        for server in rotated:
            if server.is_down:
                server.probe()
        return sorted(rotated, key=lambda server: server.is_down)
