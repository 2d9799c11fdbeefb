"""Between NumPy arrays or PyTorch tensors and plain bytes. PyTorch is never imported first."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from moed import _native
from moed._conversions import is_narrow, widened
from moed._frameworks import framework_of
from moed._op_list import dtype_name
from moed.client._api import message_type


@dataclass(frozen=True, eq=False)  # there is one of each
class Dtype:
    name: str  # in both frameworks
    api_number: int
    size: int


_API_VALUES = message_type("Tensor").DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_name
_DTYPES = {
    name: Dtype(name, _API_VALUES[f"DTYPE_{api}"].number, size)
    for name, api, size in _native.dtypes()
}
BY_API_NUMBER = {dtype.api_number: dtype for dtype in _DTYPES.values()}

_name_of = cache(dtype_name)  # NumPy takes microseconds to spell a dtype


def find_dtype(field: str, dtype: Any) -> Dtype:
    name = _name_of(dtype)
    if name not in _DTYPES:
        raise ValueError(f"{field}: has dtype {name}; expected one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value)


def check_array(field: str, value: Any) -> None:
    if type(value) is np.ndarray:
        return
    if not is_array(value):
        raise TypeError(
            f"{field}: is a {type(value).__name__}; expected a NumPy array, a PyTorch tensor or a "
            "RemoteTensor"
        )
    if not is_torch(value):
        if np.ma.is_masked(value):
            raise ValueError(f"{field}: has masked elements, which moed would read; fill them")
        return
    torch = sys.modules["torch"]
    if value.is_meta:
        raise ValueError(f"{field}: is on the meta device, so it has no elements")
    if value.layout != torch.strided or value.is_nested:
        raise ValueError(f"{field}: is sparse or nested; expected a dense tensor")
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{field}: is a {type(value).__name__}, whose memory need not hold its elements; "
            "expected a plain tensor"
        )
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{field}: requires grad, but calls to a server have no gradients; detach it"
        )


def widen_indices(field: str, indices: Any) -> Any:
    dtype = _name_of(indices.dtype)
    return widened(indices, dtype) if is_narrow(field, dtype) else indices


def check_writable(field: str, array: Any) -> None:
    if address_of(array) is None:
        raise ValueError(f"{field}: is not contiguous")
    if not (is_torch(array) or array.flags.writeable):
        raise ValueError(f"{field}: is read-only")


def cuda_device(array: Any) -> int | None:
    return array.device.index if is_torch(array) and array.is_cuda else None


def address_of(array: Any) -> int | None:
    """None unless the elements lie there in row-major order."""
    if is_torch(array):
        return array.data_ptr() if array.is_contiguous() and not array.is_neg() else None
    return array.__array_interface__["data"][0] if array.flags.c_contiguous else None


def host_bytes(array: Any) -> Any:
    """The elements as a flat NumPy array of uint8, which is a view where that is possible."""
    if array.nbytes == 0:
        return np.empty(0, np.uint8)
    if is_torch(array):
        flat = array.detach().resolve_neg().contiguous().cpu()
        flat = flat.as_strided((flat.numel(),), (1,))
        return flat.view(sys.modules["torch"].uint8).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


# Running a layer evicts PyTorch's code from the CPU's caches, and each PyTorch op then takes tens
# of microseconds. Every call runs to_bytes and _tensor_from, so they use as few ops as they can.


def to_bytes(array: Any) -> bytes:
    if is_torch(array) and type(array) is sys.modules["torch"].Tensor:
        array = array if array.is_cpu else array.cpu()
        if address := address_of(array):
            return ctypes.string_at(address, array.nbytes)
    data: bytes = host_bytes(array).tobytes()
    return data


def maker(dtype: Dtype, shape: Sequence[int], like: Any) -> Callable[[bytearray], Any]:
    """Gives what turns elements into an array of the kind of `like` and on its device."""
    if not is_torch(like):
        array_type: Any = np.ndarray
        return partial(array_type, shape, numpy_dtype(dtype))
    return partial(_tensor_from, dtype, shape, like)


def _tensor_from(dtype: Dtype, shape: Sequence[int], like: Any, data: bytearray) -> Any:
    torch = sys.modules["torch"]
    if not data:
        return from_host_bytes(np.empty(0, np.uint8), dtype, shape, like)
    tensor = torch.frombuffer(data, dtype=getattr(torch, dtype.name)).view(shape)
    return tensor if like.is_cpu else tensor.to(like.device)


@cache
def _framework_dtype(tensor_type: type, name: str) -> Any:
    framework = framework_of(tensor_type)
    assert framework is not None
    return framework.dtype(name)


@cache
def numpy_dtype(dtype: Dtype) -> Any:
    return _framework_dtype(np.ndarray, dtype.name)


def reinterpret(raw: Any, dtype: Dtype, shape: Sequence[int]) -> Any:
    """A view of a flat array or tensor of uint8."""
    tensor_type: type = type(raw)
    element = _framework_dtype(tensor_type, dtype.name)
    if is_torch(raw) and raw.numel() == 0:
        return raw.new_empty(tuple(shape), dtype=element)
    return raw.view(element).reshape(tuple(shape))


def from_host_bytes(raw: Any, dtype: Dtype, shape: Sequence[int], like: Any) -> Any:
    """An array of the kind of `like` and on its device. It may keep `raw`, a NumPy array."""
    if is_torch(like):
        raw = sys.modules["torch"].from_numpy(raw).to(like.device)
    return reinterpret(raw, dtype, shape)
