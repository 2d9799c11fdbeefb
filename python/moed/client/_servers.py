"""Which server gets a call, and which calls are sent again."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Sequence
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
from moed.client._steps import Pause, Rpc, Steps

LARGEST_MESSAGE = 2**31 - 1
_RETRIES = 2
_RECONNECT_SECONDS = 0.05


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

    def run(
        self, options: CallOptions, deadline: float | None = None
    ) -> Steps[tuple[Message, Server]]:
        """Gives the response and the server that gave it. Calls may share a deadline."""
        payload = self.request.SerializeToString()
        deadline = deadline or options.deadline()
        for attempt in itertools.count():
            failures: list[ServerError] = []
            for server in self.servers:
                connection = server.connect()
                method = connection.method(method_of(self.request))
                headers = connection.headers(options.request_id)
                undo = self.undo and functools.partial(self.undo, server)
                number = connection.begin_call(deadline)
                sent = connection.is_ready()
                try:
                    if not sent:
                        yield Rpc(connection.check_health, b"", seconds_until(deadline), (), None)
                        sent = True
                    response = yield Rpc(method, payload, seconds_until(deadline), headers, undo)
                except grpc.RpcError as failure:
                    failures.append(server.explain(failure, connection, sent))
                except GeneratorExit:  # as under asyncio.wait_for
                    server.suspect(connection)
                    raise
                else:
                    connection.has_answered = True
                    return response, server
                finally:
                    connection.end_call(number)
                if isinstance(failures[-1], DeadlineExceededError):
                    server.suspect(connection)
                    raise options.too_late(server.address)
                if not self._may_go_on(failures[-1]):
                    raise failures[-1]
            if self.names_handle:
                raise _explain_missing_handle(failures)
            interrupted = not all(isinstance(each, UnreachableError) for each in failures)
            if interrupted and attempt < _RETRIES:
                continue
            if not options.wait_for_server:
                raise failures[0]
            yield Pause(_RECONNECT_SECONDS)
            if seconds_until(deadline) == 0:
                raise options.too_late(failures[0])
        raise AssertionError("unreachable")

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
