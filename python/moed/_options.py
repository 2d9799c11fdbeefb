"""The options of the ops. Fields are named as in the server's API; docs/ops.md explains each."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

Arguments = dict[str, Any]  # of one call, by name


@dataclass(frozen=True, slots=True)
class Router:
    """How each token's experts are chosen and weighed."""

    top_k: int
    _: KW_ONLY
    score: Literal["softmax", "sigmoid", "sqrt_softplus", "sparse_mixer"] = "softmax"
    groups: int = 0
    top_groups: int = 0
    group_terms: int = 2
    renormalize: bool = False
    scale: float = 1.0
    norm_order: float = 1.0
    norm_epsilon: float = 0.0
    soft_cap: float = 0.0
    jitter: float = 0.0
    shared_experts: int = 0
    shared_weight: float = 1.0
    shared_logits: bool = False
    zero_experts: int = 0
    replica_rotation: int = 0
    # Inputs without which a call is refused, such as "bias". No kernel reads this field.
    needs: tuple[str, ...] = field(default=(), compare=False)


def check_router_inputs(arguments: Mapping[str, Any]) -> None:
    for name in getattr(arguments["router"], "needs", ()):
        # A bias only changes which experts are chosen, so forced ids make up for it.
        replaced = name == "bias" and arguments.get("forced_ids") is not None
        if arguments.get(name) is None and not replaced:
            raise ValueError(
                f"{name}: is missing, but this model's router needs it; give the checkpoint's "
                "tensor, or run the whole layer with moed.load_layer"
            )


@dataclass(frozen=True, slots=True)
class Losses:
    """Asks for a router's losses. The balance loss is the mean of that of each sequence."""

    sequences: int = 1
    _: KW_ONLY
    interleaved: bool = False


@dataclass(frozen=True, slots=True)
class Layout:
    """Which rows the choices get. Route and Dispatch take `num_experts` from the logits if 0."""

    num_experts: int = 0
    _: KW_ONLY
    first_expert: int = 0
    local_experts: int | None = None
    expert_stride: int = 1
    align: int = 1
    rows: int | None = None
    truncate: bool = False
    expert_capacity: int | None = None
    drop: Literal["last", "lightest"] = "last"
    pad_to_capacity: bool = False
    merge_duplicates: bool = False
    ranks: int = 0
    max_choices: int | None = None
    skip_padding: bool = False

    @classmethod
    def deepgemm(cls, num_experts: int = 0, *, align: int = 128) -> "Layout":
        """For DeepGEMM's contiguous GEMMs. `align` must be DeepGEMM's own, or it mixes experts."""
        return cls(num_experts, align=align, skip_padding=True)

    @classmethod
    def deepgemm_masked(cls, num_experts: int = 0, *, capacity: int) -> "Layout":
        """For DeepGEMM's masked GEMMs, which take `capacity` rows of each expert, and `counts`."""
        return cls(num_experts, expert_capacity=capacity, pad_to_capacity=True, skip_padding=True)


@dataclass(frozen=True, slots=True)
class Quantization:
    """How rows are stored in eight or four bits. The presets take any other field as a keyword."""

    format: Literal["fp8_e4m3", "fp8_e5m2", "int8", "mxfp8", "mxfp4", "nvfp4"] = "fp8_e4m3"
    _: KW_ONLY
    hadamard: int = 0
    hadamard_in_f32: bool = False
    scaling: Literal["per_group", "per_row", "static", "per_expert"] = "per_group"
    group_size: int = 128
    min_magnitude: float = 1e-10
    power_of_two: bool = False
    scale_layout: Literal["row_major", "transposed", "transposed_ue8m0", "swizzled"] = "row_major"
    activation: Literal[
        "none", "silu_mul", "swiglu_oai", "capped_silu", "gelu", "gelu_tanh", "relu_squared"
    ] = "none"
    rows_per_expert: int = 0
    limit: float = 0.0
    alpha: float = 1.702
    interleaved: bool = False

    @classmethod
    def mxfp8(cls, **options: Any) -> "Quantization":
        """E4M3, with an E8M0 scale for each 32 values."""
        return cls("mxfp8", **{"group_size": 32, **options})

    @classmethod
    def mxfp4(cls, **options: Any) -> "Quantization":
        """Pairs of E2M1, with an E8M0 scale for each 32 values."""
        return cls("mxfp4", **{"group_size": 32, **options})

    @classmethod
    def nvfp4(cls, **options: Any) -> "Quantization":
        """Pairs of E2M1, with an E4M3 scale for each 16 values, under the call's `scales`."""
        return cls("nvfp4", **{"group_size": 16, **options})


ExpertActivation = Literal["silu", "swiglu_oai", "capped_silu", "gelu", "gelu_tanh", "relu_squared"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertOptions:
    """What a layer's experts compute. `moed.experts` takes these as keywords."""

    activation: ExpertActivation = "silu"
    limit: float = 0.0
    alpha: float = 1.702
    interleaved: bool = False
    transposed: bool = False
    weigh_input: bool = False
    first_expert: int = 0


# By the name of the argument that takes each.
GROUPS: dict[str, type] = {
    "router": Router,
    "layout": Layout,
    "losses": Losses,
    "quantization": Quantization,
    "experts": ExpertOptions,
    "shared": ExpertOptions,
}
