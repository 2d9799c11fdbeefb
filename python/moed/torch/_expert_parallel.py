"""Expert parallelism over torch.distributed.

A token travels once to each rank that has any of its experts. That rank copies it to their rows,
and later sums those rows by weight, so one row travels back.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moed._ops import permute, plan, unpermute
from moed._options import Layout

_MOST_EXPERTS = 4096
_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


@dataclass(frozen=True)
class _WayBack:
    group: "dist.ProcessGroup | None"
    send_rows: Tensor  # [T, K]: each token's rows among those sent
    weights: Tensor  # [N, K], of the N tokens received
    slot_rows: Tensor  # [N, K]: each received token's rows in y


@dataclass(frozen=True)
class RankDispatch:
    """This rank's share of a batch. Rows are ordered by local expert, source rank and token."""

    y: Tensor  # [R, H]
    offsets: Tensor  # [L + 1] int32: each local expert's first row
    row_experts: Tensor  # [R] int32; -1 in padding
    counts: list[int]  # real rows per local expert
    sent: list[int]  # tokens sent to each rank
    received: list[int]  # tokens received from each rank
    _way_back: _WayBack


def dispatch_to_ranks(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    num_experts: int,
    *,
    group: "dist.ProcessGroup | None" = None,
    align: int = 1,
) -> RankDispatch:
    """Sends the tokens `x` [T, H] to the ranks of their experts `ids` [T, K], and lays them out.

    The ranks of `group` hold consecutive shares of the experts. Where those cannot be equal, the
    first ranks hold one more. All must call it, with any T. It waits for the device once.
    """
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if num_experts < ranks:
        raise ValueError(f"num_experts: is {num_experts}; expected at least the {ranks} ranks")
    if align < 1:
        raise ValueError(f"align: is {align}; expected at least 1")
    # Weights are given so that they are checked before anything is sent.
    by_expert = plan(ids, Layout(num_experts), weights=weights.detach(), want=("counts",))
    if x.dim() != 2 or x.shape[0] != ids.shape[0]:
        raise ValueError(f"x: has shape {list(x.shape)}, but ids has {ids.shape[0]} tokens")
    ids = ids.long()
    share, larger = divmod(num_experts, ranks)
    owners = torch.maximum(ids // (share + 1), (ids - larger) // share) if larger else ids // share
    by_rank = plan(owners, Layout(ranks, merge_duplicates=True))

    settings = {
        "num_experts": num_experts,
        "the width of x": x.shape[1],
        "the dtype of x": _DTYPES.index(x.dtype),
        "the width of ids": ids.shape[1],
        "torch.is_grad_enabled()": int(torch.is_grad_enabled()),
    }
    needs_gradient = x.requires_grad or weights.requires_grad
    sent, received, counts, any_needs_gradient = _exchange_sizes(
        by_rank.counts, by_expert.counts, settings, needs_gradient, group
    )

    # Ids are sent with the weights, which saves a collective. Valid ids are exact in float32.
    choices = torch.cat([weights.float(), ids.clamp(-1, num_experts).float()], dim=1)
    send_rows, row_tokens = by_rank.slot_rows, by_rank.row_tokens[: sum(sent)]
    packs = [permute(part, slot_rows=send_rows, row_tokens=row_tokens).y for part in (x, choices)]
    # If one rank needs these gradients, all must take part in sending them back.
    anchor = torch.empty(0, requires_grad=any_needs_gradient)
    tokens, choices = _all_to_all(packs, sent, received, group, [anchor])
    their_weights, their_ids = choices.chunk(2, dim=1)

    layout = Layout(
        num_experts,
        first_expert=rank * share + min(rank, larger),
        local_experts=len(counts),
        align=align,
        rows=sum(count + -count % align for count in counts),
    )
    want = ("y", "offsets", "row_experts", "slot_rows")
    rows = permute(tokens, their_ids.int(), layout, want=want)
    way_back = _WayBack(group, send_rows, their_weights, rows.slot_rows)
    return RankDispatch(rows.y, rows.offsets, rows.row_experts, counts, sent, received, way_back)


def combine_from_ranks(y: Tensor, dispatch: RankDispatch) -> Tensor:
    """Sums the experts' output `y` by weight for each of this rank's tokens. Returns [T, H].

    All ranks must call it. A token's sum is rounded to y's dtype on each rank, and again at home.
    """
    if y.shape[:1] != dispatch.y.shape[:1]:
        raise ValueError(f"y: has shape {list(y.shape)}; expected {dispatch.y.shape[0]} rows")
    way = dispatch._way_back
    sums = unpermute(y, way.slot_rows, way.weights).x
    # A rank without tokens may have skipped its experts and so cut the graph. The others would
    # wait for it forever in the backward pass, unless its graph still leads to both exchanges.
    anchors = [dispatch.y, torch.empty(0, requires_grad=True)]
    (returned,) = _all_to_all([sums], dispatch.received, dispatch.sent, way.group, anchors)
    return unpermute(returned, way.send_rows).x


def _exchange_sizes(
    rank_counts: Tensor,
    expert_counts: Tensor,
    settings: dict[str, int],
    needs_gradient: bool,
    group: "dist.ProcessGroup | None",
) -> tuple[list[int], list[int], list[int], bool]:
    """Gives `sent`, `received`, `counts` and whether any rank needs a gradient.

    If the ranks differ in a setting, all of them raise, since some would otherwise wait forever.
    """
    ranks = len(rank_counts)
    share, larger = divmod(len(expert_counts), ranks)
    header = torch.tensor([needs_gradient, *settings.values()], dtype=torch.int32, device="cpu")
    # A row holds a rank's tokens, the header and its experts' counts. No setting changes its size.
    start = 1 + len(header)
    outgoing = rank_counts.new_zeros(ranks, start + _MOST_EXPERTS // ranks + 1)
    outgoing[:, 0] = rank_counts
    outgoing[:, 1:start] = header.to(outgoing.device, non_blocking=True)
    first, rest = expert_counts.tensor_split([larger * (share + 1)])
    outgoing[:larger, start : start + share + 1] = first.view(larger, share + 1)
    outgoing[larger:, start : start + share] = rest.view(ranks - larger, share)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent, received = torch.stack([outgoing, incoming]).cpu()

    for name, values in zip(settings, received[:, 2:start].T.tolist(), strict=True):
        if others := [rank for rank, value in enumerate(values) if value != values[0]]:
            raise ValueError(f"group: ranks 0 and {others[0]} differ in {name}")
    local = share + (dist.get_rank(group) < larger)
    counts = received[:, start : start + local].sum(0).tolist()
    return sent[:, 0].tolist(), received[:, 0].tolist(), counts, bool(received[:, 1].any())


def _all_to_all(
    parts: list[Tensor],
    sent: list[int],
    received: list[int],
    group: "dist.ProcessGroup | None",
    anchors: list[Tensor],
) -> tuple[Tensor, ...]:
    exchanged: tuple[Tensor, ...] = _AllToAll.apply(  # type: ignore[no-untyped-call]
        sent, received, group, len(parts), *parts, *anchors
    )
    return exchanged


class _AllToAll(torch.autograd.Function):
    """Exchanges several tensors in one node, so that every rank's backward keeps one order."""

    @staticmethod
    def forward(
        ctx: Any, sent: list[int], received: list[int], group: Any, count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.reverse = received, sent, group
        ctx.anchors = len(tensors) - count
        return tuple(_exchange(part, sent, received, group) for part in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        returned = [_exchange(grad, *ctx.reverse) for grad in grads]
        return None, None, None, None, *returned, *[None] * ctx.anchors


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    arrived = rows.new_empty((sum(received), rows.shape[1]))
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived
