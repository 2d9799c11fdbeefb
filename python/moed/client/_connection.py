"""A gRPC channel, whose calls end at their deadlines, or sooner, if its server freezes."""

import contextlib
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc

from moed.client import _keeper
from moed.client._api import message_type
from moed.client._stalled_sockets import cut_sockets, cut_stalled_sockets

# How long a call may outlast its deadline before its socket is suspect.
_PATIENCE_SECONDS = 0.2


class Connection:
    """A channel, which closes once no call, stream or server refers to this object."""

    def __init__(
        self,
        address: str,
        channel: grpc.Channel,
        headers: tuple[tuple[str, str], ...],
        connect_timeout: float,
    ) -> None:
        self.channel = channel
        self.has_answered = False
        self.check_health: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
        self._address = address
        self._headers = headers
        self._methods: dict[str, Any] = {}
        self._numbers = itertools.count()
        self._connect_timeout = connect_timeout
        self._calls: dict[int, tuple[float, Callable[[], bool] | None]] = {}
        self._is_in_doubt = False
        self._is_watched = False
        self._watching = threading.Lock()
        _keeper.when_collected(self, lambda: _in_background(channel.close))

    def is_ready(self) -> bool:
        """A call's status does not say whether it was sent. So a channel that is not ready first
        gets a health check, and a failure of that is known to have sent nothing else.
        """
        # The public way to this state, `subscribe`, would keep a thread polling.
        state = self.channel._channel.check_connectivity_state(False)  # type: ignore[attr-defined]
        return bool(state == grpc.ChannelConnectivity.READY.value[0])

    def method(self, name: str) -> Any:
        """Takes a serialized request."""
        if name not in self._methods:
            parse = message_type(f"{name}Response").FromString
            self._methods[name] = self.channel.unary_unary(f"/moed.v1.Moe/{name}", None, parse)
        return self._methods[name]

    def headers(self, request_id: str | None = None) -> tuple[tuple[str, str], ...]:
        return (*self._headers, ("x-request-id", request_id)) if request_id else self._headers

    def begin_call(self, deadline: float | None, has_refuge: Callable[[], bool] | None) -> int:
        """Gives the number to pass to `end_call`.

        While `has_refuge` holds, the call fails as soon as its server turns out to be frozen.
        """
        number = next(self._numbers)
        if deadline is not None or has_refuge is not None:
            with self._watching:
                self._calls[number] = deadline or math.inf, has_refuge
                if not self._is_watched:
                    self._is_watched = True
                    _in_background(self._watch)
        return number

    def end_call(self, number: int) -> None:
        self._calls.pop(number, None)

    def _watch(self) -> None:
        """Looks after the calls that are slow or overdue. Ends after an interval without calls."""
        last_seen = -1
        while True:
            time.sleep(_PATIENCE_SECONDS)
            with self._watching:
                calls, number = self._calls.copy(), next(self._numbers)
                if not calls and number == last_seen + 1:
                    self._is_watched = False
                    return
            if not self._is_in_doubt and self._can_flee(before=last_seen):
                self._is_in_doubt = True
                _in_background(functools.partial(self._cut_if_frozen, last_seen))
            last_seen = number
            if any(due + _PATIENCE_SECONDS < time.monotonic() for due, _ in calls.values()):
                cut_stalled_sockets(self._address)

    def _can_flee(self, before: int) -> bool:
        calls = self._calls.copy().items()
        return any(number < before and refuge and refuge() for number, (_, refuge) in calls)

    def _cut_if_frozen(self, before: int) -> None:
        """A blocking call cannot be cancelled, but it fails when its socket is shut down."""
        check = self.check_health.future(b"")
        try:
            check.exception(self._connect_timeout)
        except grpc.FutureTimeoutError:
            if self._can_flee(before):
                cut_sockets(self._address)
            check.cancel()
        self._is_in_doubt = False


def _in_background(job: Callable[[], None]) -> None:
    """A job may wait for a frozen server, so it must not run on the thread that renews leases."""
    with contextlib.suppress(RuntimeError):  # the interpreter is exiting
        threading.Thread(target=job, name="moed-connection", daemon=True).start()
