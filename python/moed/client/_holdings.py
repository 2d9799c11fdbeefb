"""What each server holds of a model, and which servers make up a layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from moed.client._errors import ServerError

_MOST_NAMED_EXPERTS = 8


@dataclass(frozen=True, eq=False)
class Part:
    """What one server holds of one layer."""

    shard: int
    shards: int
    experts: tuple[int, ...]
    adds_shared: bool
    num_experts: int
    has_shared: bool  # whether the layer has a shared expert, on whichever server

    @property
    def name(self) -> str:
        return f"shard {self.shard}/{self.shards}"


@dataclass(frozen=True, eq=False)
class Holding:
    """A server without a model has no fingerprint and no parts."""

    fingerprint: str
    digest: str  # the API's `holding`
    moe_layers: frozenset[int]
    parts: Mapping[int, Part]

    @staticmethod
    def from_info(info: Mapping[str, Any]) -> "Holding":
        if (model := info["model"]) is None:
            return Holding("", "", frozenset(), {})
        parts = {
            layer["index"]: Part(
                model["shard"],
                model["shards"],
                tuple(layer["experts"]),
                layer["adds_shared"],
                layer["num_experts"],
                layer["shared_inner_size"] > 0,
            )
            for layer in model["layers"]
        }
        return Holding(
            model["fingerprint"], model["holding"], frozenset(model["moe_layers"]), parts
        )


@dataclass(frozen=True)
class Split:
    """Parts that cover a layer, in the order of their sum. The first adds what is not routed."""

    parts: tuple[Part, ...]
    replicas: tuple[list[str], ...]  # the addresses that hold each part


class UncoveredError(ServerError):
    """The servers that are known lack some of a layer."""

    code = "FAILED_PRECONDITION"


def split_of(layer: int, holdings: Mapping[str, Holding]) -> Split:
    """Servers that hold the whole layer are preferred to shards."""
    return _split_of(layer, tuple(holdings.items()))


@lru_cache(maxsize=1024)
def _split_of(layer: int, holdings: tuple[tuple[str, Holding], ...]) -> Split:
    parts = {at: part for at, held in holdings if (part := held.parts.get(layer))}
    if not parts:
        runs = "; ".join(f"{at} runs {sorted(held.parts)}" for at, held in holdings)
        raise UncoveredError(f"layer: is {layer}, which no server runs: {runs}")
    parts = {at: part for at, part in parts.items() if part.shards == 1} or parts

    # While a placement is being changed, old and new shards are copies of each other's experts.
    replicas: dict[tuple[object, ...], list[str]] = {}
    for at in sorted(parts, key=lambda at: (parts[at].shard, parts[at].shards, parts[at].experts)):
        replicas.setdefault((parts[at].experts, parts[at].adds_shared), []).append(at)
    distinct = tuple(parts[first] for first, *_ in replicas.values())
    lacking = set(range(distinct[0].num_experts)).difference(*(part.experts for part in distinct))
    if lacking or not distinct[0].adds_shared:
        raise UncoveredError(f"layer: is {layer}, {_what_lacks(parts, sorted(lacking))}")
    return Split(distinct, tuple(replicas.values()))


def _what_lacks(parts: Mapping[str, Part], experts: list[int]) -> str:
    present = {(part.shards, part.shard) for part in parts.values()}
    counts = sorted({count for count, _ in present})
    absent = [f"shard {i}/{n}" for n in counts for i in range(n) if (n, i) not in present]
    held = ", ".join(f"{at} is {part.name}" for at, part in parts.items())
    if absent:
        return f"but no server holds its {' or '.join(absent)} ({held})"
    named = ", ".join(map(str, experts[:_MOST_NAMED_EXPERTS]))
    more = ", ..." * (len(experts) > _MOST_NAMED_EXPERTS)
    return (
        f"but no shard holds its experts {named}{more} ({held}); give all servers the same "
        "--placement"
    )
