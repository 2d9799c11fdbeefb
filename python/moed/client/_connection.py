"""A gRPC channel, whose calls end at their deadlines even if its server freezes."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc

from moed.client import _keeper
from moed.client._api import message_type
from moed.client._stalled_sockets import cut_stalled_sockets

# How long a call may outlast its deadline before its socket is suspect.
_PATIENCE_SECONDS = 0.2


class Connection:
    """A channel, which closes once no call, stream or server refers to this object."""

    def __init__(
        self, address: str, channel: grpc.Channel, headers: tuple[tuple[str, str], ...]
    ) -> None:
        self.channel = channel
        self.has_answered = False
        self.check_health: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
        self._address = address
        self._headers = headers
        self._methods: dict[str, Any] = {}
        self._numbers = itertools.count()
        self._deadlines: dict[int, float] = {}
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

    def begin_call(self, deadline: float | None) -> int:
        """Gives the number to pass to `end_call`."""
        number = next(self._numbers)
        if deadline is not None:
            with self._watching:
                self._deadlines[number] = deadline
                if not self._is_watched:
                    self._is_watched = True
                    _in_background(self._watch)
        return number

    def end_call(self, number: int) -> None:
        self._deadlines.pop(number, None)

    def _watch(self) -> None:
        """Cuts stalled sockets when a call is overdue. Ends after an interval without calls."""
        last_seen = -1
        while True:
            time.sleep(_PATIENCE_SECONDS)
            with self._watching:
                deadlines, number = self._deadlines.copy().values(), next(self._numbers)
                if not deadlines and number == last_seen + 1:
                    self._is_watched = False
                    return
            last_seen = number
            if any(each + _PATIENCE_SECONDS < time.monotonic() for each in deadlines):
                cut_stalled_sockets(self._address)


def _in_background(job: Callable[[], None]) -> None:
    """A job may wait for a frozen server, so it must not run on the thread that renews leases."""
    with contextlib.suppress(RuntimeError):  # the interpreter is exiting
        threading.Thread(target=job, name="moed-connection", daemon=True).start()
