"""Sends a call straight to the kernels, or through PyTorch where that must see it."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from moed import _native
from moed._conversions import convert_inputs
from moed._faults import pending, raise_pending
from moed._options import Arguments
from moed._results import Result

AnyResult = TypeVar("AnyResult", bound=Result[Any])


def call(op: str, arguments: Arguments, result_type: type[AnyResult]) -> AnyResult:
    # PyTorch's dispatcher takes longer than most of the kernels, so a plain call goes around it.
    # Its submodules are quicker to reach through `sys.modules` than as its attributes.
    has_torch = "torch" in sys.modules
    if not has_torch or not sys.modules["torch.compiler"].is_dynamo_compiling():
        if pending:
            raise_pending()
        if has_torch and sys.modules["torch.autograd.forward_ad"]._current_level >= 0:
            _refuse_tangents(arguments)
        try:
            result = _native.try_run(op, arguments, result_type)
        except ValueError:
            # Looking at the dtypes only after a refusal keeps that cost out of all other calls.
            if not convert_inputs(op, arguments)[0]:
                raise
            result = None
        if result is not None:
            if has_torch and arguments.get("out"):
                _mark_written(arguments["out"])
            return result

    replaced, output_dtypes = convert_inputs(op, arguments)
    if replaced:
        result = call(op, {**arguments, **replaced}, result_type)
        for name, dtype in output_dtypes.items():
            if name in result._names():
                setattr(result, name, getattr(result, name).view(dtype))
        return result
    from moed._operators.calls import call_in_torch

    return result_type(**call_in_torch(op, arguments))


def _mark_written(out: Mapping[str, Any]) -> None:
    """Tells autograd, which may have saved one of these tensors for a backward pass."""
    torch = sys.modules["torch"]
    tensors = [tensor for tensor in out.values() if isinstance(tensor, torch.Tensor)]
    torch.autograd.graph.increment_version(tensors)


def _refuse_tangents(arguments: Arguments) -> None:
    torch = sys.modules["torch"]
    unpack = torch.autograd.forward_ad.unpack_dual
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and unpack(value).tangent is not None:
            raise NotImplementedError(
                f"{name}: has a tangent, but moed's ops have no forward-mode derivative"
            )
