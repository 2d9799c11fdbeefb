# mypy: disable-error-code="empty-body"
"""The signatures of the ops, which the local functions and the clients' methods share.

Tensors are NumPy arrays or PyTorch tensors on one device. Outputs are of the same kind as the first
tensor, or in `dispatch` as `logits`. `want` names the outputs to make instead of the default ones,
and `out` gives tensors to write into. docs/ops.md says what each op computes.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

from moed._options import ExpertActivation, Layout, Losses, Quantization, Router
from moed._results import (
    Array,
    DispatchResult,
    ExpertsResult,
    PermuteResult,
    PlanResult,
    QuantizeResult,
    RouteResult,
    SortChunksResult,
    UnpermuteResult,
)
from moed._signatures import local_op

UnusedRows = Literal["zero", "unwritten"]


@local_op
def experts(
    x: Array,
    ids: Array,
    weights: Array,
    gate_up: Array,
    down: Array,
    *,
    gate_up_scales: Array | None = None,
    down_scales: Array | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    gate_up_row_scales: Array | None = None,
    down_row_scales: Array | None = None,
    gate_up_zero_points: Array | None = None,
    down_zero_points: Array | None = None,
    gate_up_order: Array | None = None,
    down_order: Array | None = None,
    activation: ExpertActivation = "silu",
    limit: float = 0.0,
    alpha: float = 1.702,
    interleaved: bool = False,
    transposed: bool = False,
    weigh_input: bool = False,
    first_expert: int = 0,
    x_dtype: object = None,
    want: Sequence[str] = (),
    out: Mapping[str, Array] | None = None,
) -> ExpertsResult[Array]:
    """Runs `x` [T, H] through the experts in `ids` [T, K], and sums their answers by weight.

    `gate_up` is [E, 2 I, H] and `down` is [E, H, I]. They are read in place, and so must be
    contiguous. `x_dtype` is x's (the default) or float32. There is no gradient.
    """


@local_op
def route(
    logits: Array,
    router: Router,
    layout: Layout | None = None,
    *,
    bias: Array | None = None,
    forced_ids: Array | None = None,
    active_tokens: Array | None = None,
    expert_scales: Array | None = None,
    replicas: Array | None = None,
    expert_map: Array | None = None,
    padding_mask: Array | None = None,
    losses: Losses | None = None,
    total_counts: Array | None = None,
    ids_dtype: object = None,
    want: Sequence[str] = (),
    out: Mapping[str, Array] | None = None,
) -> RouteResult[Array]:
    """Picks each token's experts from `logits` [T, E] and weighs them.

    With a layout it also plans their rows, and with `losses` it gives those that train a router.
    `ids_dtype` is int32 (the default) or int64.
    """


@local_op
def plan(
    ids: Array | None = None,
    layout: Layout | None = None,
    *,
    packed: Array | None = None,
    mask: Array | None = None,
    weights: Array | None = None,
    expert_map: Array | None = None,
    want: Sequence[str] = (),
    out: Mapping[str, Array] | None = None,
) -> PlanResult[Array]:
    """Gives a row to each choice in `ids` [T, K], `packed` [T, K] or `mask` [T, E]."""


@local_op
def permute(
    x: Array,
    ids: Array | None = None,
    layout: Layout | None = None,
    *,
    packed: Array | None = None,
    mask: Array | None = None,
    weights: Array | None = None,
    expert_map: Array | None = None,
    slot_rows: Array | None = None,
    row_tokens: Array | None = None,
    num_rows: Array | None = None,
    x_scales: Array | None = None,
    scales: Array | None = None,
    quantization: Quantization | None = None,
    weigh_input: bool = False,
    transpose_scales: bool = False,
    unused_rows: UnusedRows = "zero",
    want: Sequence[str] = (),
    out: Mapping[str, Array] | None = None,
) -> PermuteResult[Array]:
    """Copies the tokens `x` [T, H] to their experts' rows, and may quantize them on the way.

    It plans as `plan` does, or follows an earlier plan's `slot_rows` and `row_tokens`. That plan
    has fixed the rows, so options of `layout` such as `align` are then refused.
    """


@local_op
def unpermute(
    y: Array,
    slot_rows: Array,
    weights: Array | None = None,
    *,
    residual: Array | None = None,
    residual_weights: Array | None = None,
    x_dtype: object = None,
    want: Sequence[str] = (),
    out: Mapping[str, Array] | None = None,
) -> UnpermuteResult[Array]:
    """Sums each token's rows of `y` [R, H] by weight. `x_dtype` is y's (the default) or float32."""


@local_op
def quantize(
    x: Array,
    quantization: Quantization | None = None,
    *,
    scales: Array | None = None,
    ids: Array | None = None,
    counts: Array | None = None,
    skip_padding: bool = False,
    want: Sequence[str] = (),
    out: Mapping[str, Array] | None = None,
) -> QuantizeResult[Array]:
    """Stores `x` [T, H] in 8 or 4 bits: by default FP8 E4M3, with a scale for each 128 values.

    With `counts` [L], each of L experts has T / L rows, of which only the first are read. The rest
    give zeros, or with `skip_padding` stay unwritten.
    """


@local_op
def dispatch(
    x: Array,
    logits: Array,
    router: Router,
    layout: Layout | None = None,
    *,
    bias: Array | None = None,
    forced_ids: Array | None = None,
    active_tokens: Array | None = None,
    expert_scales: Array | None = None,
    replicas: Array | None = None,
    expert_map: Array | None = None,
    padding_mask: Array | None = None,
    losses: Losses | None = None,
    total_counts: Array | None = None,
    x_scales: Array | None = None,
    scales: Array | None = None,
    quantization: Quantization | None = None,
    weigh_input: bool = False,
    transpose_scales: bool = False,
    unused_rows: UnusedRows = "zero",
    ids_dtype: object = None,
    want: Sequence[str] = (),
    out: Mapping[str, Array] | None = None,
) -> DispatchResult[Array]:
    """`route` and `permute` in one call, with the same bits."""


@local_op
def sort_chunks(
    x: Array,
    sizes: Array,
    order: Array,
    weights: Array | None = None,
    *,
    want: Sequence[str] = (),
    out: Mapping[str, Array] | None = None,
) -> SortChunksResult[Array]:
    """Cuts `x` [T, H] into chunks of `sizes` rows; the i-th chunk of `y` is chunk `order[i]`."""
