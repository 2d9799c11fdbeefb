"""The ops as methods. Their parameters are taken from the local functions, so they cannot drift.

`forward` has no local function, since its weights are the server's. It is only declared here.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar, get_origin, get_type_hints

from moed import _ops as local
from moed._results import Array, ForwardResult, Result

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Op:
    name: str  # "sort_chunks"
    method: str  # "SortChunks"
    result_type: type[Result[Any]]


def forward(  # type: ignore[empty-body]
    x: Array,
    ids: Array | None = None,
    weights: Array | None = None,
    *,
    layer: int,
    routed_only: bool = False,
    fingerprint: str | None = None,
    x_dtype: object = None,
    want: Sequence[str] = (),
    out: Mapping[str, Array] | None = None,
) -> ForwardResult[Array]:
    """Runs `x` [T, H] through one MoE layer of the server's model, as a `moed.Layer` would.

    With a `fingerprint`, a server that holds other weights refuses the call.
    """


def _as_method(function: Callable[..., Any]) -> Any:
    signature = inspect.signature(function)
    parameters = signature.parameters
    positional = [name for name, each in parameters.items() if each.kind != each.KEYWORD_ONLY]
    required = {name for name, each in parameters.items() if each.default is each.empty}
    result_type: Any = get_origin(get_type_hints(function)["return"])
    op = Op(function.__name__, function.__name__.title().replace("_", ""), result_type)

    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(positional, args, strict=False), **kwargs)
        if len(arguments) < len(args) + len(kwargs) or not (
            required <= arguments.keys() <= parameters.keys()
        ):
            signature.bind(*args, **kwargs)  # too slow for every call, but it raises Python's words
        return self._call_op(op, arguments)

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__dict__["__signature__"] = inspect.Signature([own, *parameters.values()])
    return method


# These three differ only in what they tell a type checker.


def _blocking(function: Callable[P, R]) -> Callable[Concatenate[Any, P], R]:
    return _as_method(function)  # type: ignore[no-any-return]


def _pending(function: Callable[P, R]) -> Callable[Concatenate[Any, P], Future[R]]:
    return _as_method(function)  # type: ignore[no-any-return]


def _awaitable(function: Callable[P, R]) -> Callable[Concatenate[Any, P], Awaitable[R]]:
    return _as_method(function)  # type: ignore[no-any-return]


class BlockingOps:
    forward = _blocking(forward)
    route = _blocking(local.route)
    plan = _blocking(local.plan)
    permute = _blocking(local.permute)
    unpermute = _blocking(local.unpermute)
    quantize = _blocking(local.quantize)
    dispatch = _blocking(local.dispatch)
    sort_chunks = _blocking(local.sort_chunks)


class PendingOps:
    forward = _pending(forward)
    route = _pending(local.route)
    plan = _pending(local.plan)
    permute = _pending(local.permute)
    unpermute = _pending(local.unpermute)
    quantize = _pending(local.quantize)
    dispatch = _pending(local.dispatch)
    sort_chunks = _pending(local.sort_chunks)


class AwaitableOps:
    forward = _awaitable(forward)
    route = _awaitable(local.route)
    plan = _awaitable(local.plan)
    permute = _awaitable(local.permute)
    unpermute = _awaitable(local.unpermute)
    quantize = _awaitable(local.quantize)
    dispatch = _awaitable(local.dispatch)
    sort_chunks = _awaitable(local.sort_chunks)
