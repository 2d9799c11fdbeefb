"""The ops as PyTorch sees them: operators with shapes and gradients. Imported on first need."""

from typing import Any

import torch
from torch import Tensor

from moed import _native
from moed._call import Arguments
from moed._frameworks import torch_recorders
from moed._operators import gradients, library, outputs

_RECORDERS = torch_recorders()


def call_in_torch(op: str, arguments: Arguments) -> dict[str, Tensor]:
    """Runs a call that is traced, needs gradients or has tensors of a subclass."""
    if arguments.get("out"):
        raise ValueError(
            "out: cannot go with gradients, torch.compile or subclasses of torch.Tensor"
        )
    names = outputs.selected(op, arguments)
    made = names + [name for name in gradients.outputs_to_save(op, arguments) if name not in names]
    inputs = [arguments.get(name) for name in library.INPUTS[op]]
    for name, tensor in zip(library.INPUTS[op], inputs, strict=True):
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name}: is a {type(tensor).__name__}; expected a PyTorch tensor, "
                "as this call needs gradients or is traced"
            )
        needs_gradient = tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
        if needs_gradient and op in gradients.INFERENCE_OPS:
            raise ValueError(
                f"{name}: requires grad, but the fused experts have no gradient; call them under "
                "torch.no_grad(), or train with permute and unpermute"
            )
    if _needs_operator(inputs):
        results = library.call_operator(op, arguments, made)
    else:
        results = {}
        _Differentiated.apply(op, {**arguments, "want": made}, results, *inputs)  # type: ignore[no-untyped-call]
    return {name: results[name] for name in names}


def _needs_operator(inputs: list[Any]) -> bool:
    if torch.compiler.is_compiling() or any(records() for records in _RECORDERS):
        return True
    return any(
        type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta
        for tensor in inputs
        if tensor is not None
    )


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
        return None, None, None, *gradients.backward(ctx, by_name, ctx.needs_input_grad[3:])
