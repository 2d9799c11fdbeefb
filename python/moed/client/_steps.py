"""A client's logic is written once, as generators that yield what they must wait for.

`run` drives one on the calling thread, `run_async` in an event loop, and `Background` on whichever
thread ends each wait.
"""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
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


@dataclass
class Wait:
    """For a future that ends by its own deadline, and goes on if its caller gives up."""

    future: Future[Any]


class Overdue(grpc.RpcError):
    """A timeout that gRPC has not reported."""

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.DEADLINE_EXCEEDED

    def details(self) -> str:
        return ""


# An Rpc is answered with its response, or by raising grpc.RpcError. A Wait ends with its future.
Step = Rpc | Pause | Wait
Steps = Generator[Step, Message, T]


class Background(Future[T]):
    """Starts the steps at once. No thread waits for them."""

    def __init__(self, steps: Steps[T]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._steps = steps
        self._rpc: Any = None
        self._abandoned = False
        self._advance(None)

    def abandon(self) -> None:
        self._abandoned = True
        if (rpc := self._rpc) is not None:
            rpc.cancel()

    def _advance(self, rpc: Any) -> None:
        self._rpc = None
        if self._abandoned:
            return self._steps.close()
        try:
            if rpc is not None and rpc.code() != grpc.StatusCode.OK:
                step = self._steps.throw(rpc)
            else:
                step = self._steps.send(None if rpc is None else rpc.result())
            if isinstance(step, Rpc):
                self._rpc = rpc = step.start()
        except StopIteration as end:
            return self.set_result(end.value)
        except Exception as error:
            self._steps.close()
            return self.set_exception(error)
        if isinstance(step, Rpc):
            rpc.add_done_callback(self._advance)
        elif isinstance(step, Wait):
            step.future.add_done_callback(lambda _: self._advance(None))
        else:
            timer = threading.Timer(step.seconds, functools.partial(self._advance, None))
            timer.daemon = True
            timer.start()


def together(all_steps: Sequence[Steps[T]]) -> Steps[list[T]]:
    """Takes all the steps at once, and gives their results or the first failure that it meets."""
    if not all_steps:
        return []
    others = []
    try:
        for steps in all_steps[:-1]:
            others.append(Background(steps))
        last = yield from all_steps[-1]
        for each in others:
            if not each.done():
                yield Wait(each)
    except GeneratorExit:
        for each in others:
            each.abandon()
        raise
    return [*(each.result() for each in others), last]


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


def _wait_for(step: Step) -> Message:
    if isinstance(step, Wait):
        return step.future.exception()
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


async def _await(step: Step) -> Message:
    # A channel of grpc.aio would belong to one event loop. This uses a plain channel, so that
    # another thread can renew leases on it however busy the loop is.
    if isinstance(step, Pause):
        return await asyncio.sleep(step.seconds)
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    if isinstance(step, Wait):
        step.future.add_done_callback(wake)
        return await done.wait()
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
