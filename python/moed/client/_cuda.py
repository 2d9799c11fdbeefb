"""CUDA IPC through the driver, which is there wherever a GPU is and belongs to no framework."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

_LAZY_ENABLE_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"sharing GPU memory needs NVIDIA's driver: {error}") from error


def _call(function: str, *arguments: object) -> None:
    status = getattr(_driver(), function)(*arguments)
    if status != 0:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{function}: {(text.value or b'unknown error').decode()}")


def _device(index: int) -> c_int:
    device = c_int()
    _call("cuDeviceGet", byref(device), index)
    return device


@cache
def _primary_context(index: int) -> c_void_p:
    """The device's primary context, which PyTorch uses too. It is never released."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(index))
    return context


@contextlib.contextmanager
def _on(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def device_uuid(index: int) -> bytes:
    uuid = ctypes.create_string_buffer(16)
    _call("cuDeviceGetUuid_v2", uuid, _device(index))
    return uuid.raw


def find_device(uuid: bytes) -> int:
    _call("cuInit", 0)
    count = c_int()
    _call("cuDeviceGetCount", byref(count))
    for index in range(count.value):
        if device_uuid(index) == uuid:
            return index
    raise RuntimeError(f"the server's GPU, {uuid.hex()}, is not visible to this process")


def open_allocation(index: int, ipc_handle: bytes) -> int:
    address = c_uint64()
    with _on(index):
        handle = _IpcHandle.from_buffer_copy(ipc_handle)
        _call("cuIpcOpenMemHandle_v2", byref(address), handle, _LAZY_ENABLE_PEER_ACCESS)
    return address.value


def close_allocation(index: int, address: int) -> None:
    with _on(index):
        _call("cuCtxSynchronize")  # kernels may outlive the tensors that they were given
        _call("cuIpcCloseMemHandle", c_uint64(address))


def export_allocation(index: int, address: int) -> tuple[bytes, int]:
    """The IPC handle of the allocation that holds the address, and the offset in it."""
    base, handle = c_uint64(), _IpcHandle()
    with _on(index):
        _call("cuMemGetAddressRange_v2", byref(base), byref(c_size_t()), c_uint64(address))
        _call("cuIpcGetMemHandle", byref(handle), base)
    return bytes(handle), address - base.value
