"""A handle on a server, and the memory that it stands for in this process."""

import contextlib
import fcntl
import math
import mmap
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moed.client import _cuda, _keeper
from moed.client._api import Message, new_request
from moed.client._server import PROBE_SECONDS, Server

_DELETE_SECONDS = 5
_CLOSE_SECONDS = 10
_LEAST_RENEWAL_SECONDS = 0.05
# Both clients give their shared memory objects this prefix, and lock them until they unlink them.
_NAME_PREFIX = "moed-shared-"


@dataclass
class Mapping:
    address: int
    cuda_device: int | None = None
    read_only: bool = False
    # What keeps the address valid. It is dropped only once the server has let go.
    owner: object = None
    unmap: Callable[[], None] | None = None


def shared_memory_path(name: str) -> str:
    if "/" in name.removeprefix("/"):
        raise ValueError(f"name: is {name!r}; expected no slash but a leading one")
    return f"/dev/shm/{name.removeprefix('/')}"


def map_region(region: Message, read_only: bool = False) -> Mapping:
    if region.HasField("cuda_ipc"):
        device = _cuda.find_device(region.cuda_ipc.device_uuid)
        base = _cuda.open_allocation(device, region.cuda_ipc.ipc_handle)
        return Mapping(
            base + region.cuda_ipc.offset,
            device,
            unmap=lambda: _cuda.close_allocation(device, base),
        )
    shared = region.shared_memory
    lead = shared.offset % mmap.ALLOCATIONGRANULARITY
    path = shared_memory_path(shared.name)
    if not os.path.exists(path):
        raise FileNotFoundError(f"{path}: is not here; mapping needs the server's own /dev/shm")
    with open(path, "rb" if read_only else "r+b") as file:
        access = mmap.ACCESS_READ if read_only else mmap.ACCESS_WRITE
        pages = mmap.mmap(
            file.fileno(), lead + shared.size, access=access, offset=shared.offset - lead
        )
    return Mapping(np.frombuffer(pages, np.uint8).ctypes.data + lead, None, read_only, pages)


@contextlib.contextmanager
def new_shared_memory(size: int) -> Iterator[str]:
    """Gives the name of a new object, and then unlinks it."""
    _remove_orphans()
    name = _NAME_PREFIX + secrets.token_hex(16)
    file = os.open(shared_memory_path(name), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_SH)
        try:
            # Reserves the pages now, since touching one that does not fit would kill the process.
            os.posix_fallocate(file, 0, size)
        except OSError as error:
            raise OSError(error.errno, f"size: /dev/shm cannot hold {size} more bytes") from error
        yield name
    finally:
        Path(shared_memory_path(name)).unlink(missing_ok=True)
        os.close(file)


def _remove_orphans() -> None:
    """Unlinks the objects that killed clients have left behind."""
    for path in Path("/dev/shm").glob(f"{_NAME_PREFIX}*"):
        with contextlib.suppress(OSError), open(path, "rb", opener=_open_at_once) as file:
            # An empty one may be so new that its maker has yet to lock it.
            if file.read(1):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def give_back(server: Server, response: Message) -> None:
    """Deletes the handle in an answer that nobody has waited for."""
    _keeper.post(Lease(server, response.buffer).release)


class Lease:
    """Renewed until released. Its methods run on the keeper's thread, so none of them waits."""

    def __init__(self, server: Server, buffer: Message) -> None:
        self.server = server
        self.handle: str = buffer.handle
        self.size: int = buffer.size
        self.mapping: Mapping | None = None
        self.released = threading.Event()
        self._maker = _keeper.this_process()
        self._interval: float = max(buffer.lease_seconds / 3, _LEAST_RENEWAL_SECONDS)
        self.due = time.monotonic() + self._interval
        _keeper.start_renewing(self)

    @property
    def seconds_to_release(self) -> float:
        """How long it is worth waiting for `released`."""
        if self._maker is not _keeper.this_process():
            return 0  # a forked child leaves it to its parent
        return PROBE_SECONDS if self.server.is_down else _CLOSE_SECONDS

    def renew(self) -> None:
        self.due = time.monotonic() + self._interval
        request = new_request("ReadBuffer", slice={"handle": self.handle, "size": 0})
        self.server.start_call(request, self._interval)

    def release(self) -> None:
        try:
            if self.mapping is not None and self.mapping.unmap is not None:
                self.mapping.unmap()
        finally:
            self.delete_handle()

    def delete_handle(self) -> None:
        if self.due == math.inf:
            return
        self.due = math.inf
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(self._finish)
            request = new_request("DeleteBuffer", handle=self.handle)
            # Should it fail, the lease runs out.
            call = self.server.start_call(request, _DELETE_SECONDS)
            call.add_done_callback(lambda _: self._finish())
            unless_started.pop_all()

    def _finish(self) -> None:
        _keeper.stop_renewing(self)
        self.released.set()


class Memory:
    """What a buffer and the tensors in it refer to. The lease ends when the last one goes."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        _keeper.when_collected(self, lease.release)

    def host_view(self) -> Any:
        return np.asarray(_View(self, "__array_interface__"))

    def cuda_view(self) -> Any:
        import torch

        return torch.as_tensor(_View(self, "__cuda_array_interface__"))


class _View:
    """Offers the memory as bytes. Both frameworks keep the object that they took memory from."""

    def __init__(self, memory: Memory, protocol: str) -> None:
        self._memory = memory
        mapping = memory.lease.mapping
        assert mapping is not None
        data = (mapping.address, mapping.read_only)
        interface = {"version": 3, "typestr": "|u1", "shape": (memory.lease.size,), "data": data}
        setattr(self, protocol, interface)
