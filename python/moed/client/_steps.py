"""A client's logic is written once, as generators that yield what they must wait for.

`run` drives one on the calling thread, and `run_async` in an event loop.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from moed.client._api import Message

T = TypeVar("T")

# How long an RPC with an `undo` may outlast its caller.
_UNDO_SECONDS = 60


@dataclass
class Rpc:
    method: Any  # a gRPC callable
    request: bytes
    timeout: float | None
    headers: tuple[tuple[str, str], ...]
    # If this is set, an RPC whose caller gives up is not cancelled, and its answer is passed here.
    # Cancelling would drop an answer that is on its way, such as the handle of a new buffer.
    undo: Callable[[Message], None] | None

    def start(self) -> Any:
        timeout = self.timeout
        if timeout is not None and self.undo is not None:
            timeout += _UNDO_SECONDS
        return self.method.future(self.request, timeout, self.headers)

    def abandon(self, call: Any) -> None:
        if (undo := self.undo) is None:
            call.cancel()
        else:
            call.add_done_callback(lambda _: call.exception() or undo(call.result()))


@dataclass
class Pause:
    seconds: float


class Overdue(grpc.RpcError):
    """A timeout that gRPC has not reported."""

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.DEADLINE_EXCEEDED

    def details(self) -> str:
        return ""


# An Rpc is answered with its response, or by raising grpc.RpcError.
Steps = Generator[Rpc | Pause, Message, T]


def run(steps: Steps[T]) -> T:
    with contextlib.closing(steps):
        try:
            step = next(steps)
            while True:
                try:
                    answer = _wait_for(step)
                except grpc.RpcError as failure:
                    step = steps.throw(failure)
                else:
                    step = steps.send(answer)
        except StopIteration as end:
            result: T = end.value
            return result


async def run_async(steps: Steps[T]) -> T:
    with contextlib.closing(steps):
        try:
            step = next(steps)
            while True:
                try:
                    answer = await _await(step)
                except grpc.RpcError as failure:
                    step = steps.throw(failure)
                else:
                    step = steps.send(answer)
        except StopIteration as end:
            result: T = end.value
            return result


def _wait_for(step: Rpc | Pause) -> Message:
    if isinstance(step, Pause):
        return time.sleep(step.seconds)
    if step.undo is None:
        return step.method(step.request, step.timeout, step.headers)
    call = step.start()
    try:
        return call.result(step.timeout)
    except grpc.FutureTimeoutError:
        step.abandon(call)
        raise Overdue from None
    except BaseException:
        step.abandon(call)
        raise


async def _await(step: Rpc | Pause) -> Message:
    # A channel of grpc.aio would belong to one event loop. This uses a plain channel, so that
    # another thread can renew leases on it however busy the loop is.
    if isinstance(step, Pause):
        return await asyncio.sleep(step.seconds)
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    call = step.start()
    call.add_done_callback(wake)
    alarm = None if step.timeout is None else loop.call_later(step.timeout, done.set)
    try:
        await done.wait()
        if not call.done():
            raise Overdue
    except BaseException:
        step.abandon(call)
        raise
    finally:
        if alarm is not None:
            alarm.cancel()
    return call.result()
