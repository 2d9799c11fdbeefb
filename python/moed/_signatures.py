"""Makes an op's function from its signature, which is a function with an empty body."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_origin

from moed._call import call
from moed._op_list import OPS, dtype_name
from moed._options import check_router_inputs

Signature = TypeVar("Signature", bound=Callable[..., Any])


def result_type_of(signature: Callable[..., Any]) -> Any:
    return get_origin(signature.__annotations__["return"])


def local_op(signature: Signature) -> Signature:
    """Runs the op of the same name. An argument that is left out gets the kernels' default."""
    op, result_type = signature.__name__, result_type_of(signature)
    parameters = tuple(inspect.signature(signature).parameters)
    dtypes = [name for name, kind in OPS[op].options.items() if kind == "dtype"]
    makes_rows = "row_weights" in OPS[op].default_outputs

    def run(*positional: Any, **arguments: Any) -> Any:
        signature(*positional, **arguments)  # raises Python's own errors for a wrong call
        for index, value in enumerate(positional):
            arguments[parameters[index]] = value
        for name in dtypes:
            if arguments.get(name) is not None:
                arguments[name] = dtype_name(arguments[name])
        if "router" in arguments:
            check_router_inputs(arguments)
        result = call(op, arguments, result_type)
        if makes_rows and arguments.get("weigh_input") and not arguments.get("want"):
            return result._without_weights()
        return result

    # torch.compile limits how often it compiles one code object, so the ops must not share one.
    run.__code__ = run.__code__.replace(co_name=op)
    return cast(Signature, functools.wraps(signature)(run))
