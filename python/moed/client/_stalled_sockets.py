"""Ends calls to a frozen server.

gRPC cannot cancel a write that its socket has half taken, so that call and those behind it overrun
their deadlines. Closing the channel waits for the write too. Only the socket itself can end it.
"""

import contextlib
import fcntl
import os
import select
import socket
import stat
import termios
import time
from collections.abc import Iterator
from urllib.parse import unquote

from moed.client import _addresses

_WATCH_SECONDS = 0.1
# Given this type, Python leaves a descriptor's own blocking mode as it is.
_UNCHANGED = socket.SOCK_STREAM | socket.SOCK_NONBLOCK


def cut_sockets(address: str) -> None:
    """Shuts down all of the process's sockets to `address`."""
    for each in _copy_sockets(_peers_at(address)):
        with each, contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def cut_stalled_sockets(address: str) -> None:
    """Shuts down the process's sockets to `address` that are full and stand still."""
    with contextlib.ExitStack() as copies:
        peers = _peers_at(address)
        sockets = [copies.enter_context(each) for each in _copy_sockets(peers)]
        backlogs = [_backlog_of_full(each) for each in sockets]
        time.sleep(_WATCH_SECONDS)
        for each, backlog in zip(sockets, backlogs, strict=True):
            if backlog is not None and backlog == _backlog_of_full(each):
                with contextlib.suppress(OSError):  # the server has closed it first
                    each.shutdown(socket.SHUT_RDWR)


def _peers_at(address: str) -> list[object]:
    if not _addresses.is_unix_socket(address):
        return [*_addresses.resolve(address)]
    scheme, _, path = unquote(address).partition(":")
    name = path if scheme == "unix" else f"\0{path}"
    # The peer has the name that the server bound, which need not be how we spell it.
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, _UNCHANGED) as probe:
        probe.connect(name)
        return [name, probe.getpeername()]
    return [name]


def _copy_sockets(peers: list[object]) -> Iterator[socket.socket]:
    """Duplicates each descriptor, since gRPC may close it and reuse its number at any time."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_wanted:
            if not stat.S_ISSOCK(os.stat(number).st_mode):
                continue
            copy = socket.socket(type=_UNCHANGED, fileno=os.dup(number))
            peer = unless_wanted.enter_context(copy).getpeername()
            if copy.family in (socket.AF_INET, socket.AF_INET6):
                peer = _addresses.ip_and_port(peer)
            if peer in peers:
                unless_wanted.pop_all()
                yield copy


def _backlog_of_full(connected: socket.socket) -> bytes | None:
    """How much waits in a socket, if it can take no more."""
    writable = select.poll()
    writable.register(connected, select.POLLOUT)
    return None if writable.poll(0) else fcntl.ioctl(connected, termios.TIOCOUTQ, bytes(4))
