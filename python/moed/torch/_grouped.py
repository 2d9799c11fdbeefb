"""Multiplies each expert's rows by its matrix, with gradients and without waiting for a GPU."""

from typing import Any

import torch
from torch import Tensor

_MOST_GROUPS = 1023  # the limit of PyTorch's grouped GEMM on a GPU


def fits_grouped_mm(matrices: Tensor, dtype: torch.dtype) -> bool:
    """PyTorch's grouped GEMM waits for the GPU, except in BF16 on sm_90 and sm_100."""
    experts, *sizes = matrices.shape
    if experts > _MOST_GROUPS or any(size * dtype.itemsize % 16 for size in sizes):
        return False
    if not matrices.is_cuda:
        return dtype == torch.bfloat16 or not torch.compiler.is_compiling()
    major, _ = torch.cuda.get_device_capability(matrices.device)
    return dtype == torch.bfloat16 and major in (9, 10)


def tile_height(choices: int, experts: int) -> int:
    """A tile is no higher than an expert's mean count, so padding at most doubles the rows."""
    height = 1
    while 2 * height * experts <= choices:
        height *= 2
    return height


def tiled_mm(rows: Tensor, matrices: Tensor, tile_experts: Tensor, height: int) -> Tensor:
    """`rows` [R, in] are tiles of `height` rows, each with one of the `matrices` [E, in, out]."""
    tiles = rows.unflatten(0, (-1, height))
    products: Tensor = _TiledProduct.apply(tiles, matrices, tile_experts)  # type: ignore[no-untyped-call]
    return products.flatten(0, 1)


class _TiledProduct(torch.autograd.Function):
    """Autograd alone would keep each tile's copy of its matrix until the backward pass."""

    @staticmethod
    def forward(ctx: Any, tiles: Tensor, matrices: Tensor, tile_experts: Tensor) -> Tensor:
        ctx.save_for_backward(tiles, matrices, tile_experts)
        return torch.bmm(tiles, matrices[tile_experts])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        tiles, matrices, tile_experts = ctx.saved_tensors
        grad_tiles = grad_matrices = None
        if ctx.needs_input_grad[0]:
            grad_tiles = torch.bmm(grad, matrices[tile_experts].mT)
        if ctx.needs_input_grad[1]:
            # A GEMM adds up an expert's tiles in F32 and in a fixed order, unlike index_add.
            owners = torch.arange(len(matrices), device=grad.device)[:, None] == tile_experts
            per_tile = torch.bmm(tiles.mT, grad).flatten(1)
            # In that GEMM, 0 times one tile's infinity would spoil every other expert too.
            spoiled = (owners & ~per_tile.isfinite().all(1)).any(1, keepdim=True)
            sums = owners.to(grad.dtype) @ per_tile.nan_to_num_(0, 0, 0)
            grad_matrices = sums.masked_fill_(spoiled, torch.nan).view(matrices.shape)
        return grad_tiles, grad_matrices, None
