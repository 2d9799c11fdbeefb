"""One server's address, and the connection to it."""

import time
from typing import Any

import grpc

from moed.client import _keeper
from moed.client._api import Message, message_type, method_of
from moed.client._credentials import Credentials
from moed.client._errors import ServerError, UnavailableError, UnreachableError, error_for

# How long other servers are preferred to one that has failed.
_SHUN_SECONDS = 1.0

# gRPC has no flag for a call that never left, only these texts. Were they to change, fewer calls
# would be retried, never more.
_NEVER_LEFT = (
    "failed to connect to all addresses",
    "connections to all backends failing",
    "DNS resolution failed",
    "errors resolving",
    "empty address list",
)


class Connection:
    """A channel, which closes once no call, stream or server refers to this object."""

    def __init__(self, channel: grpc.Channel, headers: tuple[tuple[str, str], ...]) -> None:
        self.channel = channel
        self._headers = headers
        self._methods: dict[str, Any] = {}
        _keeper.when_collected(self, channel.close)

    def method(self, name: str) -> Any:
        """Takes a serialized request."""
        if name not in self._methods:
            parse = message_type(f"{name}Response").FromString
            self._methods[name] = self.channel.unary_unary(f"/moed.v1.Moe/{name}", None, parse)
        return self._methods[name]

    def headers(self, request_id: str | None = None) -> tuple[tuple[str, str], ...]:
        return (*self._headers, ("x-request-id", request_id)) if request_id else self._headers


class Server:
    def __init__(self, address: str, credentials: Credentials, connect_timeout: float) -> None:
        self.address = address
        self._credentials = credentials
        self._connect_timeout = connect_timeout
        self._failed_at = -_SHUN_SECONDS
        # The MoE layers that it runs. None until it is asked, and again once a call has failed.
        self.layers: frozenset[int] | None = None
        self._connection: Connection | None = self._open()  # reports a bad file at once

    @property
    def is_balanced(self) -> bool:
        """Whether gRPC spreads the calls over all that the address stands for."""
        return self.address.startswith("dns:") or (
            self.address.startswith(("ipv4:", "ipv6:")) and "," in self.address
        )

    @property
    def is_shunned(self) -> bool:
        return time.monotonic() < self._failed_at + _SHUN_SECONDS

    def connect(self) -> Connection:
        connection = self._connection
        if connection is None:
            connection = self._connection = self._open()
        return connection

    def start_call(self, request: Message, timeout: float) -> Any:
        """For a call that nobody waits for. Gives gRPC's future."""
        connection = self.connect()

        def note_failure(call: Any) -> None:
            if call.code() != grpc.StatusCode.OK:
                self.explain(call, connection)

        future = connection.method(method_of(request)).future(
            request.SerializeToString(), timeout, connection.headers()
        )
        future.add_done_callback(note_failure)
        return future

    def explain(self, failure: Any, used: Connection) -> ServerError:
        """Turns gRPC's error into ours, and starts afresh where that can help the next call."""
        code, details = failure.code().name, failure.details() or ""
        # A server that stops cancels the calls that it will not finish.
        lost = code in ("UNAVAILABLE", "CANCELLED")
        never_left = lost and details.startswith(_NEVER_LEFT)
        if lost:
            self._failed_at = time.monotonic()
        self.layers = None  # another server may have taken its address
        # A new channel reads the files again, and does not wait out the old one's backoff.
        if (never_left or code == "UNAUTHENTICATED") and self._connection is used:
            self._connection = None
        if never_left:
            return UnreachableError(f"cannot reach a moed server at {self.address}: {details}")
        if lost:
            return UnavailableError(f"{self.address}: {details}")
        return error_for(code, details)

    def _open(self) -> Connection:
        options: dict[str, int | str] = {
            # The server sets the limits.
            "grpc.max_receive_message_length": -1,
            # Despite its name, this is the time that one attempt to connect may take.
            "grpc.min_reconnect_backoff_ms": max(round(self._connect_timeout * 1000), 100),
            "grpc.max_reconnect_backoff_ms": 1000,
            # A shell's http_proxy is meant for the internet, not for a server in the cluster.
            "grpc.enable_http_proxy": 0,
            # Finds out a host that has vanished in the middle of a call.
            "grpc.keepalive_time_ms": 20_000,
            "grpc.use_local_subchannel_pool": 1,
        }
        if self.is_balanced:
            options["grpc.lb_policy_name"] = "round_robin"
        tls, headers = self._credentials.read_tls(), self._credentials.read_headers()
        if tls is None or self.address.startswith(("unix:", "unix-abstract:")):
            return Connection(grpc.insecure_channel(self.address, [*options.items()]), headers)
        if self._credentials.tls_server_name is not None:
            options["grpc.ssl_target_name_override"] = self._credentials.tls_server_name
        return Connection(grpc.secure_channel(self.address, tls, [*options.items()]), headers)
