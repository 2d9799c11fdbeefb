"""Makes an op's function from its signature, which is a function with an empty body.

Like `dataclasses`, this writes the function's source. A wrapper that takes `*args` would add
about a microsecond to a call that takes seven.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_origin

from moed import _results  # noqa: F401 (the source that is written below uses these)
from moed._call import call  # noqa: F401
from moed._op_list import OPS, dtype_name  # noqa: F401
from moed._options import check_router_inputs  # noqa: F401

Signature = TypeVar("Signature", bound=Callable[..., Any])

_SOURCE = """
def {op}{parameters}:
    arguments = {{{arguments}}}
    if {has_router}:
        check_router_inputs(arguments)
    result = call("{op}", arguments, _results.{result_type})
    return result._without_weights() if {weighs_rows} else result
"""


def result_type_of(signature: Callable[..., Any]) -> Any:
    return get_origin(signature.__annotations__["return"])


def local_op(signature: Signature) -> Signature:
    """Gives the function that runs the op of the same name in this process."""
    op, parameters = signature.__name__, inspect.signature(signature).parameters
    values = {name: name for name in parameters}
    for name, kind in OPS[op].options.items():
        if kind == "dtype":
            values[name] = f"None if {name} is None else dtype_name({name})"
    weighs_rows = "weigh_input" in parameters and "row_weights" in OPS[op].default_outputs
    source = _SOURCE.format(
        op=op,
        parameters=inspect.Signature([p.replace(annotation=p.empty) for p in parameters.values()]),
        arguments=", ".join(f'"{name}": {value}' for name, value in values.items()),
        has_router="router" in parameters,
        result_type=result_type_of(signature).__name__,
        weighs_rows="weigh_input and not want" if weighs_rows else False,
    )
    made: dict[str, Any] = {}
    exec(compile(source, f"<moed.{op}>", "exec"), globals(), made)
    return cast(Signature, functools.wraps(signature)(made[op]))
