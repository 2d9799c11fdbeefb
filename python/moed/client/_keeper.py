"""One thread for the process, which renews leases and cleans up after garbage collection.

A finalizer can interrupt any code, gRPC's included, so all that it may do is post a job here.
"""

import atexit
import logging
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

_EXIT_SECONDS = 2


class Renewable(Protocol):
    due: float  # on the clock of time.monotonic
    released: threading.Event

    def renew(self) -> None: ...
    def delete_handle(self) -> None: ...


class _Keeper:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.leases: set[Renewable] = set()  # changed by jobs only
        self.started = threading.Lock()
        self._soonest = math.inf

    def add(self, lease: Renewable) -> None:
        self.leases.add(lease)
        self._soonest = min(self._soonest, lease.due)

    def run(self) -> None:
        while True:
            wait = self._soonest - time.monotonic()
            try:
                if wait <= 0:
                    self._renew_due()
                else:
                    self.jobs.get(timeout=None if wait == math.inf else wait)()
            except queue.Empty:
                pass
            except Exception:
                logging.getLogger("moed.client").exception("while looking after a buffer")

    def _renew_due(self) -> None:
        now = time.monotonic()
        for lease in self.leases:
            if lease.due <= now:
                lease.renew()
        self._soonest = min((lease.due for lease in self.leases), default=math.inf)


_keeper = _Keeper()


def this_process() -> object:
    """Identifies this process. Unlike a process id, it needs no system call and is never reused."""
    return _keeper


def check_made_here(maker: object) -> None:
    if maker is not _keeper:
        raise RuntimeError(
            "this process was forked after the client was made, and gRPC's connections stay with "
            "the parent; make a new client"
        )


def post(job: Callable[[], object]) -> None:
    if _keeper.started.acquire(blocking=False):
        threading.Thread(target=_keeper.run, name="moed-keeper", daemon=True).start()
    _keeper.jobs.put(job)


def when_collected(owner: object, job: Callable[[], object]) -> None:
    post(lambda: None)  # a finalizer must not be the one to start the thread
    weakref.finalize(owner, _keeper.jobs.put, job).atexit = False


def start_renewing(lease: Renewable) -> None:
    post(lambda: _keeper.add(lease))


def stop_renewing(lease: Renewable) -> None:
    post(lambda: _keeper.leases.discard(lease))


@atexit.register
def _give_up_leases() -> None:
    """Frees the servers' memory now, not when the leases run out."""
    if not _keeper.started.locked():
        return
    deadline = time.monotonic() + _EXIT_SECONDS
    earlier_jobs_done = threading.Event()
    post(earlier_jobs_done.set)
    earlier_jobs_done.wait(_EXIT_SECONDS)
    leases = list(_keeper.leases)
    for lease in leases:
        post(lease.delete_handle)
    for lease in leases:
        lease.released.wait(max(deadline - time.monotonic(), 0))


def _leave_leases_to_parent() -> None:
    global _keeper
    _keeper = _Keeper()


os.register_at_fork(after_in_child=_leave_leases_to_parent)
