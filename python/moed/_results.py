"""What the ops return: an attribute for each output that the call made."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from moed._frameworks import torch_aliaser

Array = TypeVar("Array")
_Self = TypeVar("_Self", bound="Result[Any]")


class Result(Generic[Array]):
    """Reading an output that the call did not make is an AttributeError."""

    # The native module makes a result without `__init__`, by setting its `__dict__`.
    _given: tuple[str, ...] = ()
    _applied: tuple[str, ...] = ()
    _tables: Mapping[str, tuple[Any, int, tuple[int, ...]]] = MappingProxyType({})

    def __init__(self, **outputs: Array) -> None:
        self._given = tuple(outputs)  # Dynamo cannot read `__dict__` in PyTorch 2.11
        for name, output in outputs.items():
            setattr(self, name, output)

    def as_dict(self) -> dict[str, Array]:
        """The outputs by name."""
        return {name: getattr(self, name) for name in self._names()}

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name}={output!r}" for name, output in self.as_dict().items())
        return f"{type(self).__name__}({outputs})"

    def _names(self) -> list[str]:
        names = self._given or {**self.__dict__, **self._tables}
        return [name for name in names if not name.startswith("_") and name not in self._applied]

    def _without_weights(self: _Self) -> _Self:
        """Hides weights that have already multiplied the rows, so nobody applies them twice."""
        self._applied = ("weights", "row_weights")
        for name in self._applied:
            setattr(self, name, None)
        return self

    def _read_table(self, name: str) -> Any:
        # A plan's tables share one allocation, since making a tensor takes about as long as a
        # launch and most callers read two of the seven. Each becomes a tensor when first read.
        if name not in self._tables:
            raise AttributeError(
                f"{name} is not among this call's outputs ({', '.join(self._names())}); "
                "`want` selects them"
            )
        block, start, shape = self._tables[name]
        width = shape[1] if len(shape) == 2 else 1
        if hasattr(block, "as_strided"):
            table = torch_aliaser()(block, shape, (width, 1)[: len(shape)], start)
        else:
            table = block[start : start + shape[0] * width].reshape(shape)
        setattr(self, name, table)
        return table

    if not TYPE_CHECKING:  # a type checker should still catch a misspelt output
        __getattr__ = _read_table


class PlanResult(Result[Array]):
    """The outputs up to `row_experts` are made by default. All but `token_ranks` are int32."""

    counts: Array  # [L]
    offsets: Array  # [L + 1]
    num_rows: Array  # [1]
    num_dropped: Array  # [1]
    slot_rows: Array  # [T, K]
    row_tokens: Array  # [R]
    row_experts: Array  # [R]
    ends: Array  # [L]
    expert_rows: Array  # [T, L]
    row_slots: Array  # [R]
    tile_experts: Array  # [R / align]
    tile_limits: Array  # [R / align]
    num_tiles: Array  # [1]
    rank_counts: Array  # [ranks]
    token_ranks: Array  # [T, ranks] bool


class RouteResult(PlanResult[Array]):
    """The outputs up to `residual_weights` are made by default. A layout adds the plan."""

    ids: Array  # [T, K]
    weights: Array  # [T, K] float32
    residual_weights: Array  # [T] float32, with zero experts
    packed: Array  # [T, K] int32
    dense_weights: Array  # [T, E] float32
    mask: Array  # [T, E] bool
    expert_load: Array  # [E] int64; added to when it is given in `out`
    balance_loss: Array  # [1] float32; this and the next two are made by default with `losses`
    z_loss: Array  # [1] float32
    balance_counts: Array  # [sequences, E] int32


class PermuteResult(PlanResult[Array]):
    """The rows, and the plan unless an earlier one was given."""

    y: Array  # [R, H]
    row_weights: Array  # [R] float32, with weights
    row_scales: Array  # with x_scales or computed scales


class DispatchResult(RouteResult[Array], PermuteResult[Array]):
    """The outputs of Route and of Permute."""


class UnpermuteResult(Result[Array]):
    x: Array  # [T, H]


class ExpertsResult(Result[Array]):
    x: Array  # [T, H]


class ForwardResult(Result[Array]):
    """The gate's choices come when `want` names them."""

    x: Array  # [T, H]
    ids: Array  # [T, K] int32
    weights: Array  # [T, K] float32


class QuantizeResult(Result[Array]):
    y: Array  # [T, H], or [T * K, H]
    scales: Array  # where they are computed


class SortChunksResult(Result[Array]):
    y: Array  # [T, H]
    row_weights: Array  # [T] float32, with weights
    slot_rows: Array  # [T, 1] int32, with which Unpermute undoes the sort
