"""`experts_implementation="moed"`: the fused op, or else GEMMs between Permute and Unpermute."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moed._ops import experts as fused_experts
from moed._ops import permute, unpermute
from moed._options import Layout
from moed.torch._fused import FLOATS, fused_arguments
from moed.torch._grouped import fits_grouped_mm, tile_height, tiled_mm
from moed.torch._permutation import cached_layout


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """An id past the last expert, which marks another rank's, adds nothing."""
    x = hidden_states
    autocast = torch.is_autocast_enabled(x.device.type)
    if autocast:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if (arguments := fused_arguments(experts, x, top_k_weights)) is not None:
        if autocast and arguments["down"].dtype in FLOATS:
            arguments.update({name: arguments[name].to(x.dtype) for name in ("gate_up", "down")})
        answer = fused_experts(x, top_k_index, top_k_weights, **arguments).x
    else:
        if not autocast and experts.down_proj.dtype in FLOATS:
            x = x.to(experts.down_proj.dtype)
        answer = _in_stages(experts, x, top_k_index, top_k_weights)
    return answer if answer.dtype == hidden_states.dtype else answer.to(hidden_states.dtype)


def _in_stages(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    has_norm = getattr(experts, "has_post_expert_norm", False)
    want = ("y", "slot_rows") + (("row_experts",) if experts.has_bias or has_norm else ())
    grouped = fits_grouped_mm(experts.down_proj, x.dtype)
    if grouped:
        layout = cached_layout(experts.num_experts)
        rows = permute(x, ids, layout, unused_rows="unwritten", want=(*want, "ends"))
    else:
        layout = Layout(experts.num_experts, align=tile_height(ids.numel(), experts.num_experts))
        rows = permute(x, ids, layout, want=(*want, "tile_experts"))

    def project(inputs: Tensor, name: str) -> Tensor:
        inputs, matrices = inputs.to(x.dtype), _matrices(experts, name, x.dtype)
        if grouped:
            outputs = functional.grouped_mm(inputs, matrices, offs=rows.ends)
        else:
            outputs = tiled_mm(inputs, matrices, rows.tile_experts, layout.align)
        if not experts.has_bias:
            return outputs
        # Gathering in F32 makes the gradient add up in F32. Unused rows have the expert -1, and so
        # find a spare bias that is thrown away with its gradient.
        biases = functional.pad(getattr(experts, f"{name}_bias").float(), (0, 0, 0, 1))
        return outputs + biases[rows.row_experts].to(x.dtype)

    if experts.has_gate:
        inner = experts._apply_gate(project(rows.y, "gate_up_proj"))
    else:
        inner = experts.act_fn(project(rows.y, "up_proj"))
    y = project(inner, "down_proj")
    if has_norm:
        # Unused rows may hold NaN, which must not reach the gradient of the norm's own weights.
        y = torch.where(rows.row_experts[:, None] >= 0, y, 0)
        y = experts._apply_post_expert_norm(y, rows.row_experts.clamp(min=0).long())
    return unpermute(y, rows.slot_rows, weights).x


def _matrices(experts: Any, name: str, dtype: torch.dtype) -> Tensor:
    """[E, in, out] in `dtype`."""
    values: Tensor = getattr(experts, name)
    if values.dtype == torch.float8_e4m3fn:
        scales = getattr(experts, f"{name}_scale_inv").float()
        _, outputs, inputs = values.shape
        height, width = experts.block_size or (outputs // scales.shape[1], inputs)
        scales = scales.repeat_interleave(height, dim=1).repeat_interleave(width, dim=2)
        values = values.float() * scales[:, :outputs, :inputs]
    elif values.dtype not in FLOATS:
        raise ValueError(
            f'{name}: has dtype {values.dtype}, but experts_implementation="moed" takes '
            "BF16, F16, F32 or FP8"
        )
    return values.to(dtype) if experts.is_transposed else values.to(dtype).mT
