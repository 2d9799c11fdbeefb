"""Clients for the moed server. See docs/python-client.md."""

from moed.client._buffers import Buffer, RemoteTensor
from moed.client._clients import AsyncClient, Client
from moed.client._errors import (
    AccessError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    ServerError,
    UnavailableError,
    UnreachableError,
)
from moed.client._streams import AsyncStream, Stream

__all__ = [
    "AccessError",
    "AsyncClient",
    "AsyncStream",
    "Buffer",
    "Client",
    "DeadlineExceededError",
    "InvalidArgumentError",
    "NotFoundError",
    "RemoteTensor",
    "ResourceExhaustedError",
    "ServerError",
    "Stream",
    "UnavailableError",
    "UnreachableError",
]
