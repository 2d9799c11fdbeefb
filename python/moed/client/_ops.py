# mypy: disable-error-code="empty-body"
"""Gives the clients a method for each op that has a signature and an RPC.

The signatures are those of the local functions. `forward` has no local function, since its weights
are the server's, so its signature is here.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from moed import _ops as local
from moed._op_list import OPS
from moed._results import Array, ForwardResult, Result
from moed._signatures import result_type_of
from moed.client._api import METHODS

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Op:
    name: str  # "sort_chunks"
    result_type: type[Result[Any]]


def forward(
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


def _as_method(op: Op, signature: Callable[..., Any]) -> Any:
    parameters = inspect.signature(signature).parameters
    names = tuple(parameters)

    @functools.wraps(signature)
    def method(self: Any, /, *positional: Any, **arguments: Any) -> Any:
        signature(*positional, **arguments)  # raises Python's own errors for a wrong call
        for index, value in enumerate(positional):
            arguments[names[index]] = value
        return self._call_op(op, arguments)

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__dict__["__signature__"] = inspect.Signature([own, *parameters.values()])
    return method


def _methods() -> dict[str, Any]:
    methods = {}
    for name in OPS:
        if name.title().replace("_", "") in METHODS:
            signature = forward if name == "forward" else inspect.unwrap(getattr(local, name))
            methods[name] = _as_method(Op(name, result_type_of(signature)), signature)
    return methods


if not TYPE_CHECKING:
    BlockingOps = PendingOps = AwaitableOps = type("Ops", (), _methods())
else:
    # A type checker cannot follow that loop, so this tells it what each kind of client returns.
    def _blocking(signature: Callable[P, R]) -> Callable[Concatenate[Any, P], R]: ...
    def _pending(signature: Callable[P, R]) -> Callable[Concatenate[Any, P], Future[R]]: ...
    def _awaitable(signature: Callable[P, R]) -> Callable[Concatenate[Any, P], Awaitable[R]]: ...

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
