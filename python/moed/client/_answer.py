"""The future of a call on a stream."""

import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol

from moed.client import _keeper

_UNKNOWN = object()


class Source(Protocol):
    def read_until(self, wanted: "Answer") -> None: ...
    def read_in_background(self) -> None: ...


class Answer(Future[Any]):
    """Most are only asked for their `result`, which needs none of a Future's locks and lists.

    So those are made when something first looks for them, such as `done` or `futures.wait`. That
    also tells the stream that this caller will not read the answer itself.
    """

    def __init__(self, source: Source | None, lock: threading.Lock) -> None:
        self.source = source  # until the answer has been read from it
        self._maker = _keeper.this_process()
        self._lock = lock
        self._is_set_up = False
        self._early_result: Any = _UNKNOWN

    def result(self, timeout: float | None = None) -> Any:
        # A forked child lacks the threads that would complete it.
        _keeper.check_made_here(self._maker)
        if timeout is None and (source := self.source) is not None:  # a read cannot be given up
            source.read_until(self)
        if self._early_result is _UNKNOWN:
            return super().result(timeout)
        return self._early_result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        _keeper.check_made_here(self._maker)
        return super().exception(timeout)

    def set_result(self, result: Any) -> None:
        with self._lock:
            if not self._is_set_up:
                self._early_result = result
                return
        super().set_result(result)

    def follow(self, other: Future[Any]) -> None:
        def copy(_: object) -> None:
            if (failure := other.exception()) is not None:
                self.set_exception(failure)
            else:
                self.set_result(other.result())

        other.add_done_callback(copy)

    def _set_up_for(self, name: str) -> Any:
        with self._lock:
            if not self._is_set_up:
                plain: Future[Any] = Future()
                plain.set_running_or_notify_cancel()  # what is sent cannot be called back
                if self._early_result is not _UNKNOWN:
                    plain.set_result(self._early_result)
                vars(self).update(vars(plain))
                self._is_set_up = True
        if (source := self.source) is not None:
            source.read_in_background()
        return object.__getattribute__(self, name)

    if not TYPE_CHECKING:  # a type checker should still catch a misspelt name
        __getattr__ = _set_up_for
