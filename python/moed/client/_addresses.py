"""What a gRPC target says about where its servers are."""

import errno
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

Address = str | os.PathLike[str]

_IP_LISTS = ("ipv4:", "ipv6:")


def split(address: Address | Sequence[Address]) -> list[str]:
    """Lists the addresses, and puts "unix:" in front of a socket's path."""
    if isinstance(address, os.PathLike):
        address = [address]
    elif isinstance(address, str):
        # gRPC's own lists, ipv4:A,B and ipv6:A,B, are one address to us.
        address = [address] if address.startswith(_IP_LISTS) else address.split(",")
    addresses = [_with_scheme(each) for each in address if os.fspath(each).strip()]
    if not addresses:
        raise ValueError("address: is empty; expected HOST:PORT or a socket's path")
    return addresses


def _with_scheme(address: Address) -> str:
    text = os.fspath(address).strip()
    is_path = (
        isinstance(address, os.PathLike)
        or text.startswith(("/", "."))
        or (":" not in text and ("/" in text or text.endswith(".sock") or Path(text).is_socket()))
    )
    return "unix:" + quote(text, safe="/:") if is_path else text


def is_unix_socket(address: str) -> bool:
    return address.startswith(("unix:", "unix-abstract:"))


def is_balanced(address: str) -> bool:
    """Whether gRPC spreads the calls over all that the address stands for."""
    return address.startswith("dns:") or (address.startswith(_IP_LISTS) and "," in address)


def hosts_of(address: str) -> list[tuple[str, str]]:
    """The hosts and ports. A Unix socket has none, nor has an address that names a resolver."""
    rest = re.sub("^(dns|ipv4|ipv6):(///)?", "", address)
    if is_unix_socket(address) or "/" in rest:
        return []
    hosts = []
    for each in rest.split(","):
        found = re.fullmatch(r"(\[.*\]|[^:]*):(.*)", each) if "::" not in each[:2] else None
        host, port = found.groups() if found else (each, "443")
        hosts.append((host.strip("[]"), port))
    return hosts


def stays_on_host(address: str) -> bool:
    """Whether the address is a Unix socket or on loopback. No name is resolved to decide it."""
    hosts = hosts_of(address)
    return is_unix_socket(address) or (bool(hosts) and all(_is_loopback(*each) for each in hosts))


def _is_loopback(host: str, port: str) -> bool:
    try:
        return port.isdigit() and (
            host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
        )
    except ValueError:
        return False


def resolve(address: str) -> list[str]:
    """Each IP:PORT that a TCP address stands for now."""
    resolved = []
    for host, port in hosts_of(address):
        try:
            found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, 0, socket.AI_ADDRCONFIG)
        except socket.gaierror:
            return []
        resolved += [ip_and_port(place) for *_, place in found]
    return resolved


def nobody_listens(address: str, patience: float) -> bool:
    """Whether each socket that the address stands for refuses a connection, or does not exist."""
    if is_unix_socket(address):
        scheme, path = unquote(address).split(":", 1)
        return _refuses(socket.AF_UNIX, path if scheme == "unix" else "\0" + path, patience)
    places = [place for each in resolve(address) for place in hosts_of(each)]
    return bool(places) and all(
        _refuses(socket.AF_INET6 if ":" in ip else socket.AF_INET, (ip, int(port)), patience)
        for ip, port in places
    )


def _refuses(family: int, place: str | tuple[str, int], patience: float) -> bool:
    with socket.socket(family) as probe:
        probe.settimeout(patience)
        return probe.connect_ex(place) in (errno.ECONNREFUSED, errno.ENOENT)


def ip_and_port(place: tuple[Any, ...]) -> str:
    ip = place[0].removeprefix("::ffff:")  # gRPC reaches IPv4 through IPv6 sockets
    return f"[{ip}]:{place[1]}" if ":" in ip else f"{ip}:{place[1]}"
