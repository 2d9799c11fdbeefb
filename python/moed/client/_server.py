"""One server's address, and the connection to it."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import grpc

from moed.client import _addresses
from moed.client._api import Message, method_of
from moed.client._connection import Connection
from moed.client._credentials import Credentials
from moed.client._errors import ServerError, UnavailableError, UnreachableError, error_for
from moed.client._holdings import Holding

PROBE_SECONDS = 0.25

# The two messages of grpc.health.v1, serialized.
_HEALTH_REQUEST = b"\n\x0bmoed.v1.Moe"
_SERVING = b"\x08\x01"


class Server:
    def __init__(self, address: str, credentials: Credentials, connect_timeout: float) -> None:
        self.address = address
        self.is_balanced = _addresses.is_balanced(address)
        # Set by a failure or a timeout, and cleared when the server passes a health check.
        self.is_down = False
        # What it held when it last said so. None until then.
        self.holding: Holding | None = None
        self._credentials = credentials
        self.connect_timeout = connect_timeout
        self._next_probe = 0.0
        self._connection: Connection | None = self._open()  # reports a bad file at once

    def members(self, known: Mapping[str, "Server"]) -> list["Server"]:
        """Gives a Server for each address that gRPC spreads the calls over, new unless known."""
        if not self.is_balanced:
            return [self]
        addresses, credentials = _addresses.resolve(self.address), self._credentials
        if not addresses:
            raise UnreachableError(f"cannot list the servers at {self.address}")
        if credentials.uses_tls and credentials.tls_server_name is None:
            host, _ = _addresses.hosts_of(self.address)[0]
            credentials = dataclasses.replace(credentials, tls_server_name=host)
        return [known.get(at) or Server(at, credentials, self.connect_timeout) for at in addresses]

    def suspect(self, used: Connection) -> None:
        """Checks on the server after a call was given up. The deadline may only have been short."""
        if not self.is_balanced:
            self.is_down = True
            self.probe()
        elif used.has_answered and self._connection is used:
            # A new channel leaves out a frozen server, which never finishes the handshake.
            self._connection = None

    def probe(self) -> None:
        """Asks in the background whether it serves again, unless it was asked a moment ago."""
        if time.monotonic() < self._next_probe:
            return
        self._next_probe = time.monotonic() + self.connect_timeout + PROBE_SECONDS
        try:
            connection = self.connect()
        except (OSError, ValueError):  # a bad credentials file, which the next call will report
            return

        def conclude(call: Any) -> None:
            if call.code() != grpc.StatusCode.OK:
                self.explain(call, connection)
            elif call.result() == _SERVING:
                self.is_down = False
            self._next_probe = time.monotonic() + PROBE_SECONDS * self.is_down

        check = connection.check_health.future(_HEALTH_REQUEST, self.connect_timeout)
        check.add_done_callback(conclude)

    def connect(self) -> Connection:
        connection = self._connection
        if connection is None:
            connection = self._connection = self._open()
        return connection

    def start_call(self, request: Message, timeout: float) -> Any:
        """Starts a call that nobody waits for, and gives gRPC's future."""
        connection = self.connect()

        def conclude(call: Any) -> None:
            if call.code() != grpc.StatusCode.OK:
                self.explain(call, connection)

        future = connection.method(method_of(request)).future(
            request.SerializeToString(), timeout, connection.headers()
        )
        future.add_done_callback(conclude)
        return future

    def explain(self, failure: Any, used: Connection, sent: bool = True) -> ServerError:
        """Turns gRPC's error into ours, and starts afresh where that can help the next call."""
        code, details = failure.code().name, failure.details() or ""
        # A server that stops cancels the calls that it will not finish.
        lost = code in ("UNAVAILABLE", "CANCELLED")
        if lost:
            self.is_down = True
        # A new channel reads the files again, and does not wait out the old one's backoff.
        stale = code == "UNAUTHENTICATED" or (lost and not used.is_ready())
        if stale and self._connection is used:
            self._connection = None
        if lost and not sent:
            return UnreachableError(f"cannot reach a moed server at {self.address}: {details}")
        if lost:
            return UnavailableError(f"{self.address}: {details}")
        return error_for(code, details)

    def _open(self) -> Connection:
        options: dict[str, int | str] = {
            # The server sets the limits.
            "grpc.max_receive_message_length": -1,
            # Despite its name, this is the time that one attempt to connect may take.
            "grpc.min_reconnect_backoff_ms": max(round(self.connect_timeout * 1000), 100),
            "grpc.max_reconnect_backoff_ms": 1000,
            # A shell's http_proxy is meant for the internet, not for a server in the cluster.
            "grpc.enable_http_proxy": 0,
            # Finds out a host that has vanished in the middle of a call.
            "grpc.keepalive_time_ms": 20_000,
            # By default gRPC stops after two pings, and so in the middle of a long call.
            "grpc.http2.max_pings_without_data": 0,
            "grpc.use_local_subchannel_pool": 1,
        }
        if self.is_balanced:
            options["grpc.lb_policy_name"] = "round_robin"
        tls, headers = self._credentials.read_tls(), self._credentials.read_headers(self.address)
        if tls is None or _addresses.is_unix_socket(self.address):
            channel = grpc.insecure_channel(self.address, [*options.items()])
        else:
            if self._credentials.tls_server_name is not None:
                options["grpc.ssl_target_name_override"] = self._credentials.tls_server_name
            channel = grpc.secure_channel(self.address, tls, [*options.items()])
        return Connection(self.address, channel, headers, self.connect_timeout)
