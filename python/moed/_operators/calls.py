"""Runs a call that is traced, needs gradients or has tensors of a subclass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moed import _native
from moed._frameworks import torch_recorders
from moed._op_list import OPS
from moed._operators import gradients, library, outputs
from moed._options import Arguments
from moed._results import Result

_RECORDERS = torch_recorders()


def call_in_torch(op: str, arguments: Arguments) -> dict[str, Tensor]:
    inputs = {name: arguments.get(name) for name in OPS[op].inputs}
    given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    out = arguments.get("out") or {}
    for name, tensor in (*given.items(), *out.items()):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name}: is a {type(tensor).__name__}; expected a PyTorch tensor, "
                "as this call needs gradients or is traced"
            )
    if torch.is_grad_enabled():
        trained = [name for name, tensor in given.items() if tensor.requires_grad]
        gradients.refuse_lost_gradients(op, arguments, trained)
    names = outputs.selected(op, arguments)
    names += [name for name in out if name not in names]
    made = names + [name for name in gradients.outputs_to_save(op, arguments) if name not in names]

    distributed = {name: tensor for name, tensor in given.items() if hasattr(tensor, "full_tensor")}
    if distributed:
        results = _run_on_every_rank(op, {**arguments, "out": None, "want": names}, distributed)
    elif _needs_operator(given):
        results = library.call_operator(op, arguments, made)
    else:
        results, plain = {}, {**arguments, "out": None, "want": made}
        _Differentiated.apply(op, plain, results, *inputs.values())  # type: ignore[no-untyped-call]
    for name, target in out.items():
        results[name] = _write(op, name, results[name], target)
    return {name: results[name] for name in names}


def _needs_operator(tensors: Mapping[str, Any]) -> bool:
    if torch.compiler.is_compiling() or any(records() for records in _RECORDERS):
        return True
    return any(type(t) not in (Tensor, torch.nn.Parameter) or t.is_meta for t in tensors.values())


def _run_on_every_rank(op: str, arguments: Arguments, dtensors: Arguments) -> dict[str, Tensor]:
    """A plan depends on all tokens, so each rank runs the op on whole tensors."""
    first = next(iter(dtensors.values()))
    whole = {name: tensor.full_tensor() for name, tensor in dtensors.items()}
    results = call_in_torch(op, {**arguments, **whole})
    # Without placements, a DTensor is replicated.
    return {name: type(first).from_local(t, first.device_mesh) for name, t in results.items()}


def _write(op: str, name: str, result: Tensor, target: Tensor) -> Tensor:
    if result.requires_grad:
        raise ValueError(f"out: cannot go with gradients, and {name} has one")
    if (target.dtype, target.shape, target.device) != (result.dtype, result.shape, result.device):
        raise ValueError(
            f"{name}: is {target.dtype} {list(target.shape)} on {target.device}; "
            f"expected {result.dtype} {list(result.shape)} on {result.device}"
        )
    if hasattr(result, "full_tensor") and not hasattr(target, "full_tensor"):
        result = result.full_tensor()
    return target.add_(result) if name in OPS[op].added_to else target.copy_(result)


def _run_in_backward(op: str, arguments: Arguments, want: list[str]) -> dict[str, Tensor]:
    arguments = {**arguments, "want": want}
    result: Result[Tensor] | None = _native.try_run(op, arguments, Result)
    return call_in_torch(op, arguments) if result is None else vars(result)


class _Differentiated(torch.autograd.Function):
    """The operator's gradient without the cost of the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any, op: str, arguments: Arguments, results: dict[str, Tensor], *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        results.update(_native.run(op, arguments))
        ctx.returned = gradients.differentiable_outputs(op, arguments, results)
        gradients.save(ctx, op, arguments, results)
        # Autograd records these very tensors, so `results` holds them with their history.
        return tuple(results[name] for name in ctx.returned)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        by_name = dict(zip(ctx.returned, grads, strict=True))
        found = gradients.backward(ctx, by_name, ctx.needs_input_grad[3:], _run_in_backward)
        return None, None, None, *found
