"""Mixture-of-Experts layers and their stages, on NumPy and PyTorch tensors."""

import pkgutil
from typing import TYPE_CHECKING

from moed._faults import check_faults
from moed._layers import Layer, load_layer
from moed._models import ModelOptions, load_model_config
from moed._native import (
    __version__,
    built_with_cuda,
    get_num_threads,
    known_model_types,
    set_num_threads,
)
from moed._ops import dispatch, experts, permute, plan, quantize, route, sort_chunks, unpermute
from moed._options import Layout, Losses, Quantization, Router
from moed._results import (
    DispatchResult,
    ExpertsResult,
    ForwardResult,
    PermuteResult,
    PlanResult,
    QuantizeResult,
    Result,
    RouteResult,
    SortChunksResult,
    UnpermuteResult,
)

# Stubs that protoc generates from our files are the package moed.v1, wherever they were put.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from moed.client import AsyncClient, Client
else:

    def __getattr__(name: str) -> object:
        # On first use, so that the local ops do not load gRPC.
        if name in ("Client", "AsyncClient"):
            from moed import client

            return getattr(client, name)
        raise AttributeError(f"module 'moed' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AsyncClient",
    "Client",
    "DispatchResult",
    "ExpertsResult",
    "ForwardResult",
    "Layer",
    "Layout",
    "Losses",
    "ModelOptions",
    "PermuteResult",
    "PlanResult",
    "Quantization",
    "QuantizeResult",
    "Result",
    "RouteResult",
    "Router",
    "SortChunksResult",
    "UnpermuteResult",
    "__version__",
    "built_with_cuda",
    "check_faults",
    "dispatch",
    "experts",
    "get_num_threads",
    "known_model_types",
    "load_layer",
    "load_model_config",
    "permute",
    "plan",
    "quantize",
    "route",
    "set_num_threads",
    "sort_chunks",
    "unpermute",
]
