"""One Exchange stream, and who reads its answers.

Waking a thread takes a large part of a small call. So a caller that waits in `result` reads the
stream itself, and the stream's own thread reads only the answers that nobody waits for that way.
"""

import collections
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import grpc

from moed.client._answer import Answer
from moed.client._connection import Connection
from moed.client._errors import ServerError, UnavailableError, UnreachableError
from moed.client._server import Server
from moed.client._servers import CallOptions

# How long an answer that nobody asks about is left for a caller that has been reading its own.
_GRACE_SECONDS = 0.05

# Takes a serialized answer and its server's address, and gives the call's result or a future of it.
Decode = Callable[[bytes, str], Any]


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


def _wake(wakes: queue.SimpleQueue[None], _: object) -> None:
    wakes.put(None)


class Exchange:
    """A stream to the first server that can be reached."""

    def __init__(self, servers: list[Server], options: CallOptions) -> None:
        self._untried = iter(servers)
        self._options = options
        # The calls without an answer, each as its future, decoder, deadline and request.
        self._pending: collections.deque[tuple[Answer, Decode, float, bytes]] = collections.deque()
        self._lock = threading.Lock()
        self._finishing = False
        self._ended = False
        self._timed_out: Answer | None = None
        self._given_up = ""  # why this side has cancelled the stream

        self._turn = threading.Lock()  # held by the thread that reads
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._callers_read = False  # whether the latest call was waited for in `result`
        self._reader_sleeps = True
        self._grace = min(_GRACE_SECONDS, (options.timeout or math.inf) / 8)
        self._answers_lock = threading.Lock()
        self._calls = 0
        self._alarm = threading.Condition(self._lock)
        self._alarm_at = 0.0
        self._open(next(self._untried))

    def send(self, request: bytes, decode: Decode, deadline: float | None) -> Answer | None:
        """None once the stream has ended."""
        with self._lock:
            if self._ended:
                return None
            self._calls += 1
            if self._calls == 1:
                self._start_threads()
            if self._pending:
                self._callers_read = False
            try:
                self._requests.put(request)  # first, so that gRPC's thread wakes meanwhile
                answer, due = Answer(self, self._answers_lock), deadline or math.inf
                self._pending.append((answer, decode, due, request))
            except BaseException:  # a signal's, after which answers would go to the wrong calls
                self._give_up("a call was interrupted")
                raise
            if self._reader_sleeps or not self._callers_read:
                self._wakes.put(None)
            if due < self._alarm_at:
                self._alarm.notify()
            return answer

    def finish(self) -> None:
        """Lets the calls that were sent run, and then ends the stream."""
        with self._lock:
            self._finishing = True
            self._requests.put(None)
        self.read_in_background()

    def read_in_background(self) -> None:
        if self._callers_read:
            self._callers_read = False
            self._wakes.put(None)

    def read_until(self, wanted: Answer) -> None:
        """Returns early if another thread reads, or must deal with the stream's end."""
        if not self._turn.acquire(blocking=False):
            return self.read_in_background()
        ended = False
        try:
            self._callers_read = True
            while wanted.source is not None and self._pending:
                self._settle(next(self._answers))
        except (grpc.RpcError, StopIteration):
            ended = True  # gRPC raises it again for the next reader
        except BaseException:
            # After a signal's exception, gRPC is in the middle of a read that cannot be taken up.
            self._give_up("a wait for an answer was interrupted")
            ended = True
            raise
        finally:
            self._turn.release()
            if ended or self._pending:
                self._callers_read = False
                self._wakes.put(None)

    def _start_threads(self) -> None:
        threading.Thread(target=self._read, name="moed-stream", daemon=True).start()
        if self._options.timeout is not None:
            threading.Thread(target=self._watch, name="moed-stream-watch", daemon=True).start()

    def _open(self, server: Server) -> None:
        self._server, self._connection = server, server.connect()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        for *_, request in self._pending:
            self._requests.put(request)
        if self._finishing:
            self._requests.put(None)
        start: Any = self._connection.channel.stream_stream("/moed.v1.Moe/Exchange")
        self._sent = threading.Event()
        self._answers: Any = start(
            _once_connected(self._connection, self._requests, self._sent),
            metadata=self._connection.headers(self._options.request_id),
        )
        self._answers.add_done_callback(functools.partial(_wake, self._wakes))

    def _settle(self, response: bytes) -> None:
        self._connection.has_answered = True
        answer, decode, _, _ = self._pending.popleft()
        answer.source = None
        try:
            result = decode(response, self._server.address)
        except ServerError as refusal:
            answer.set_exception(refusal.with_traceback(None))  # its frames would keep buffers
        except BaseException as error:
            answer.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            if isinstance(result, Future):
                answer.follow(result)
            else:
                answer.set_result(result)

    def _await_work(self) -> None:
        """Returns when there is an answer that no caller reads, or the stream has ended."""
        while not self._answers.done():
            with self._lock:
                calls = self._calls
                if self._pending and not self._callers_read:
                    return
            try:
                self._wakes.get(timeout=None if self._reader_sleeps else self._grace)
                self._reader_sleeps = False
            except queue.Empty:
                with self._lock:
                    if self._pending and self._calls == calls and not self._turn.locked():
                        return
                    self._reader_sleeps = self._calls == calls

    def _read_to_end(self) -> Exception:
        try:
            while True:
                self._await_work()
                with self._turn:
                    while not self._wakes.empty():
                        self._wakes.get()
                    self._reader_sleeps = False
                    if self._pending:
                        self._callers_read = False
                    while self._pending or self._answers.done():
                        self._settle(next(self._answers))
        except StopIteration:
            return UnavailableError(f"{self._server.address}: ended the stream")
        except grpc.RpcError as error:
            if not self._given_up:
                return self._server.explain(error, self._connection, self._sent.is_set())
            if self._timed_out is not None:
                self._server.suspect(self._connection)
            return UnavailableError(f"the stream has ended, because {self._given_up}")

    def _read(self) -> None:
        while not self._ended:
            failure = self._read_to_end()
            with self._turn, self._lock:
                self._requests.put(None)
                # Calls that never left go to the next server.
                goes_on = isinstance(failure, UnreachableError) and not self._given_up
                server = next(self._untried, None) if goes_on else None
                try:
                    if server is not None:
                        self._callers_read = False
                        self._open(server)
                        continue
                except (OSError, ValueError) as bad_file:
                    failure = bad_file
                self._ended = True
                self._alarm.notify()
                unanswered = [answer for answer, *_ in self._pending]
                self._pending.clear()
        for answer in unanswered:
            answer.source = None
            late = answer is self._timed_out
            answer.set_exception(self._options.too_late(self._server.address) if late else failure)

    def _give_up(self, reason: str) -> None:
        self._given_up = reason
        self._answers.cancel()
        self._wakes.put(None)

    def _watch(self) -> None:
        # A new call is seldom due before this thread wakes, so sending seldom has to wake it.
        with self._lock:
            while not self._ended:
                now = time.monotonic()
                self._alarm_at = now + (self._options.timeout or 0)
                for answer, _, due, _ in self._pending.copy():
                    if due <= now:
                        self._timed_out = answer
                        return self._give_up("an earlier call timed out")
                    self._alarm_at = min(self._alarm_at, due)
                self._alarm.wait(self._alarm_at - now)
