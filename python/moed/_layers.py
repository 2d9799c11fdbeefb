"""A checkpoint's MoE layers, run in this process."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from moed import _native
from moed._call import call
from moed._frameworks import framework_of
from moed._op_list import dtype_name
from moed._options import ExpertOptions, Router
from moed._results import Array, ForwardResult


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """One MoE block with its weights. Threads may share it."""

    index: int
    hidden_size: int
    num_experts: int
    weight_format: str  # of the routed experts: bf16, f16, f32, fp8, mxfp4, nvfp4 or int4
    weight_bytes: int
    # Empty where moed can run the layer's gate. Otherwise, why each call must give its choices.
    needs_choices: str
    router: Router = field(repr=False)
    experts: ExpertOptions = field(repr=False)
    shared: ExpertOptions = field(repr=False)
    tensors: dict[str, Any] = field(repr=False)  # named as Forward's inputs

    def __call__(
        self,
        x: Array,
        ids: Array | None = None,
        weights: Array | None = None,
        *,
        routed_only: bool = False,
        x_dtype: object = None,
        want: Sequence[str] = (),
        out: Mapping[str, Array] | None = None,
    ) -> ForwardResult[Array]:
        """What the model's MoE block returns for `x` [T, H], without the residual.

        `ids` and `weights` [T, K] replace the gate. `routed_only` leaves the shared expert out.
        `x_dtype` is x's (the default) or float32.
        """
        if self.needs_choices and ids is None:
            raise ValueError(f"ids: is missing; {self.needs_choices}")
        arguments = {
            "x": x,
            "ids": ids,
            "weights": weights,
            **self.tensors,
            "router": self.router,
            "experts": self.experts,
            "shared": self.shared,
            "routed_only": routed_only,
            "x_dtype": None if x_dtype is None else dtype_name(x_dtype),
            "want": want,
            "out": out,
        }
        return call("forward", arguments, ForwardResult)


def load_layer(
    path: str | os.PathLike[str],
    index: int,
    device: object = "cpu",
    *,
    quantize: Literal["fp8", "int4"] | None = None,
) -> Layer:
    """Reads one MoE layer from a checkpoint's folder, or from a hub name in the local cache.

    `index` is the layer's number in the checkpoint. `device` is "cpu" or a CUDA device as PyTorch
    names it. The weights are PyTorch tensors if that has been imported, and else NumPy arrays.
    `quantize` rounds routed experts of BF16, F16 or F32 to that format.
    """
    import numpy as np

    torch_device = _torch_device(device)
    checkpoint = _native.Checkpoint(os.fsencode(path), quantize)
    layer = checkpoint.describe_layer(index)
    room = np.empty(layer["weight_bytes"] + _native.LAYER_ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _native.LAYER_ALIGNMENT
    block = room[start : start + layer["weight_bytes"]]
    checkpoint.read_layer(index, block)

    tensors = {}
    for name, (dtype, shape, offset, size) in layer.pop("tensors").items():
        raw: Any = block[offset : offset + size]
        if torch_device is not None:
            raw = sys.modules["torch"].from_numpy(raw).to(torch_device)
        framework = framework_of(type(raw))
        assert framework is not None
        tensors[name] = raw.view(framework.dtype(dtype)).reshape(shape)
    return Layer(
        router=Router(**layer.pop("router")),
        experts=ExpertOptions(**layer.pop("experts")),
        shared=ExpertOptions(**layer.pop("shared")),
        tensors=tensors,
        **layer,
    )


def _torch_device(device: Any) -> Any:
    """Gives None if NumPy is to hold the weights. A bad device fails before anything is read."""
    if "torch" not in sys.modules and device == "cpu":
        return None
    import torch

    found = torch.device(device)
    if found.type not in ("cpu", "cuda"):
        raise ValueError(f"device: is {found}; expected the CPU or CUDA")
    if found.type == "cuda" and not _native.built_with_cuda():
        raise ValueError(f"device: is {found}, but this build of moed has no CUDA kernels")
    return torch.empty(0, device=found).device
