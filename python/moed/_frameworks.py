"""What the native module needs to know of NumPy and PyTorch. Neither is imported before use."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

E2M1_PAIRS = "float4_e2m1fn_x2"  # NumPy has no such dtype, so uint8 stands for it


@dataclass(frozen=True)
class Framework:
    empty: Callable[..., Any]  # (shape, *, dtype, device)
    zeros: Callable[..., Any]
    dtype: Callable[[str], Any]
    contiguous: Callable[[Any], Any]
    # A framework has one of these two. The first is DLPack's table of C functions. The second gives
    # an array that exports the memory, the dtype's name, and whether the memory is writable.
    exchange_api: object = None
    expose: Callable[[Any], tuple[Any, str, bool]] | None = None
    # PyTorch may note a negation on a view and leave the memory as it was. DLPack cannot say so.
    is_negated: Callable[[Any], bool] | None = None
    is_grad_enabled: Callable[[], bool] | None = None
    recorders: tuple[Callable[[], object], ...] = ()
    # These allocate on the CPU and on the current GPU, from a shape, strides and a dtype. They are
    # quicker than `empty`.
    quick_empty: tuple[Any, Any] = (None, None)
    # A subclass of torch.Tensor may give an op its own meaning, or have no memory at all.
    overrides_ops: bool = False


def framework_of(tensor_type: type) -> Framework | None:
    if "torch" in sys.modules and issubclass(tensor_type, sys.modules["torch"].Tensor):
        return _torch(tensor_type)
    if "numpy" in sys.modules and issubclass(tensor_type, sys.modules["numpy"].ndarray):
        masked = sys.modules.get("numpy.ma")  # its memory also holds the values that it hides
        return None if masked and issubclass(tensor_type, masked.MaskedArray) else _numpy()
    return None


def torch_recorders() -> tuple[Callable[[], object], ...]:
    """Each says whether something, such as make_fx or torch.jit.trace, is recording the ops."""
    import torch

    return torch._C._len_torch_dispatch_stack, torch._C._is_tracing


def torch_aliaser() -> Callable[..., Any]:
    """Gives `as_strided`, but for an alias with a version counter of its own.

    Views share one, so autograd would take a write to any of them for a write to all.
    """
    torch = sys.modules["torch"]
    compiling = torch.compiler.is_dynamo_compiling()
    return torch.as_strided if compiling else torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[no-any-return]


def _torch(tensor_type: type) -> Framework:
    torch = sys.modules["torch"]
    if torch.__version__ < (2, 11):
        raise RuntimeError(f"moed needs PyTorch 2.11 or later, but this is {torch.__version__}")
    # Inductor's code allocates through these, which skip the argument parser and the dispatcher.
    guards = torch._C._dynamo.guards
    return Framework(
        empty=torch.empty,
        zeros=torch.zeros,
        dtype=lambda name: getattr(torch, name),
        contiguous=lambda tensor: tensor.resolve_neg().contiguous(),
        exchange_api=torch.Tensor.__dlpack_c_exchange_api__,
        is_negated=torch.Tensor.is_neg,
        is_grad_enabled=torch.is_grad_enabled,
        recorders=torch_recorders(),
        quick_empty=(guards._empty_strided_cpu, guards._empty_strided_cuda),
        overrides_ops=tensor_type not in (torch.Tensor, torch.nn.Parameter),
    )


def _numpy() -> Framework:
    import numpy as np

    name_of = cache(str)

    def dtype_of(name: str) -> Any:
        if name == E2M1_PAIRS:
            return np.dtype(np.uint8)
        if hasattr(np, name):
            return np.dtype(name)
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))

    def expose(array: Any) -> tuple[Any, str, bool]:
        name = name_of(array.dtype)
        if name.startswith(("bfloat16", "float8")):  # NumPy exports only its own dtypes
            array = array.view(f"u{array.itemsize}")
        return array, name, array.flags.writeable

    return Framework(
        empty=np.empty,
        zeros=np.zeros,
        dtype=dtype_of,
        contiguous=lambda array: array.copy(order="C"),
        expose=expose,
    )
