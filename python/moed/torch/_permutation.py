"""Transformer Engine's permutation API on moed's ops. A `row_id_map` is a plan's `slot_rows`."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moed._faults import require
from moed._ops import permute, sort_chunks, unpermute
from moed._options import Layout

MapType = Literal["mask", "index"]

_MOST_EXPERTS = 4096


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: MapType = "mask",
) -> tuple[Tensor, Tensor]:
    """Groups the tokens `inp` [T, H] by expert. Returns the rows and a map for `moe_unpermute`.

    `routing_map` is a mask [T, E] or ids [T, K]. `num_out_tokens` is the number of rows: for a mask
    at least its sum (-1 counts it, and waits for the device); for ids, the choices past it are
    dropped (0 or -1 keeps all). `max_token_num` is unused. An id outside [0, 4096) gets no row.
    """
    if _is_mask(map_type):
        layout = _mask_layout(routing_map, num_out_tokens)
        result = permute(inp, None, layout, mask=_as_bool(routing_map), want=("y", "slot_rows"))
        return result.y, result.slot_rows
    if routing_map.dtype == torch.bool:
        raise ValueError("routing_map: is bool, but map_type='index' takes ids; use 'mask'")
    ids = routing_map[:, None] if routing_map.dim() == 1 else routing_map
    rows = _count(num_out_tokens)
    keeps_all = guard_or_false(rows <= 0) or ids.shape[0] == 0
    if not keeps_all and torch.compiler.is_compiling():
        # The layout is fixed while compiling, so a count computed later cannot mean "keep all".
        torch._check(rows > 0)
    layout = cached_layout(_MOST_EXPERTS, None if keeps_all else rows, truncate=True)
    result = permute(inp, ids, layout, want=("y", "slot_rows"))
    return result.y, result.slot_rows


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask, also of `probs` [T, E]. Returns rows, their probs and the map."""
    layout = _mask_layout(routing_map, num_out_tokens)
    return _permute_with_probs(inp, probs, _as_bool(routing_map), layout)


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`moe_permute_with_probs` with each expert's rows padded by zeros to `align_size`.

    Also returns the padding that precedes each expert, and each expert's padded count. The number
    of rows is read from `tokens_per_expert` [E], which waits for the GPU if it is there.
    """
    if tokens_per_expert is None:
        raise ValueError("tokens_per_expert: is missing")
    if not isinstance(tokens_per_expert, Tensor):
        kind = type(tokens_per_expert).__name__
        raise TypeError(f"tokens_per_expert: is a {kind}; expected a PyTorch tensor")
    if align_size <= 0:
        raise ValueError(f"align_size: is {align_size}; expected at least 1")
    if tokens_per_expert.shape != routing_map.shape[-1:]:
        shape, experts = list(tokens_per_expert.shape), routing_map.shape[-1]
        raise ValueError(f"tokens_per_expert: has shape {shape}; expected [{experts}]")
    counts, mask = tokens_per_expert.long(), _as_bool(routing_map)
    agrees = (mask.sum(0) == counts.to(mask.device, non_blocking=mask.is_cuda)).all()
    mask = _checked(mask, agrees, "tokens_per_expert: differs from the sums of routing_map")
    padding = -counts % align_size
    padded_counts = counts + padding
    pad_offsets = padding.cumsum(0) - padding
    rows = padded_counts.sum().item()
    torch._check(rows >= 0, lambda: "tokens_per_expert: has negative counts")
    layout = Layout(routing_map.shape[-1], align=align_size, rows=rows)  # type: ignore[arg-type]
    return (
        *_permute_with_probs(inp, probs, mask, layout),
        pad_offsets.to(inp.device, non_blocking=inp.is_cuda),
        padded_counts.to(inp.device, non_blocking=inp.is_cuda),
    )


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: MapType = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
    routing_map: Tensor | None = None,
) -> Tensor:
    """Sums each token's rows of `inp`, weighed by `merging_probs`, which is shaped like the map.

    An index map with neither `merging_probs` nor `restore_shape` gives each choice a row of its
    own, by token and then slot. The map already holds what `pad_offsets` and `routing_map` say.
    """
    if probs is not None:
        if merging_probs is not None:
            raise ValueError("probs: is the old name of merging_probs; give only one of them")
        if not torch.compiler.is_compiling():
            warnings.warn("probs is deprecated; use merging_probs", stacklevel=2)
        merging_probs = probs
    slot_rows = row_id_map
    if not _is_mask(map_type) and merging_probs is None and restore_shape is None:
        slot_rows = row_id_map.view(-1, 1)
    if merging_probs is not None and merging_probs.shape != slot_rows.shape:
        if merging_probs.numel() or slot_rows.numel():
            given, expected = list(merging_probs.shape), list(slot_rows.shape)
            raise ValueError(f"merging_probs: is {given}, but routing_map was {expected}")
        merging_probs = merging_probs.view(slot_rows.shape)
    merging_probs = None if merging_probs is None else _narrowed(merging_probs)
    x = unpermute(inp, slot_rows, merging_probs).x
    if restore_shape is not None and tuple(restore_shape) != x.shape:
        raise ValueError(f"restore_shape: is {list(restore_shape)}; the map gives {list(x.shape)}")
    return x


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts `inp` into chunks of `split_sizes` rows, and joins them in the order `sorted_index`."""
    return sort_chunks(inp, split_sizes, sorted_index, want=("y",)).y


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index`, also of `probs` [T]."""
    result = sort_chunks(
        inp, split_sizes, sorted_index, _narrowed(probs), want=("y", "row_weights")
    )
    return result.y, result.row_weights.to(probs.dtype)


_recent_layouts = lru_cache(maxsize=256)(Layout)


def cached_layout(num_experts: int, rows: int | None = None, truncate: bool = False) -> Layout:
    """Making a Layout takes a third as long as a whole call, and a model repeats its layouts."""
    plain = type(num_experts) is int and (rows is None or type(rows) is int)
    if torch.compiler.is_compiling() or not plain:
        return Layout(num_experts, rows=rows, truncate=truncate)
    return _recent_layouts(num_experts, rows=rows, truncate=truncate)


def _is_mask(map_type: str) -> bool:
    if map_type not in ("mask", "index"):
        raise ValueError(f"map_type: is {map_type!r}; expected 'mask' or 'index'")
    return map_type == "mask"


@torch.library.custom_op("moed::checked", mutates_args=())
def _checked(mask: Tensor, condition: Tensor, message: str) -> Tensor:
    """Returns a copy of `mask`, since a compiler would drop a check that has no result."""
    require(condition, message)
    return mask.clone()


_checked.register_fake(lambda mask, condition, message: torch.empty_like(mask))


def _as_bool(routing_map: Tensor) -> Tensor:
    if routing_map.dtype == torch.bool:
        return routing_map
    mask = routing_map != 0
    is_mask = (routing_map == mask).all()
    if routing_map.is_floating_point():  # dense weights serve as a mask, but ids do not
        is_mask = is_mask | (routing_map != routing_map.round()).any()
    message = (
        "routing_map: has values other than 0 and 1, so it is no mask; "
        "ids need moe_permute with map_type='index'"
    )
    checked: Tensor = _checked(mask, is_mask, message)
    return checked


def _narrowed(probs: Tensor) -> Tensor:
    """Megatron's router can give F64 probabilities, and the kernels weigh in F32."""
    return probs.float() if probs.dtype == torch.float64 else probs


def _count(num_out_tokens: Any) -> Any:
    """An int, or a symbol under torch.compile."""
    if isinstance(num_out_tokens, (Tensor, np.generic, np.ndarray)):
        num_out_tokens = num_out_tokens.item()
    if not isinstance(num_out_tokens, (int, torch.SymInt)):
        raise TypeError(
            f"num_out_tokens: is {num_out_tokens!r}; expected the number of rows, or -1 for all"
        )
    return num_out_tokens


def _mask_layout(routing_map: Tensor, num_out_tokens: int) -> Layout:
    rows = _count(num_out_tokens)
    if routing_map.shape[0] == 0:
        rows = 0
    elif guard_or_false(rows < 0):
        rows = routing_map.count_nonzero().item()
    return cached_layout(routing_map.shape[-1], rows)


def _permute_with_probs(
    inp: Tensor, probs: Tensor, mask: Tensor, layout: Layout
) -> tuple[Tensor, Tensor, Tensor]:
    want = ("y", "row_weights", "slot_rows")
    result = permute(inp, None, layout, mask=mask, weights=_narrowed(probs), want=want)
    return result.y, result.row_weights.to(probs.dtype), result.slot_rows
