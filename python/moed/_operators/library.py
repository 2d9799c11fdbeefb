"""Defines torch.ops.moed: an operator for each native op, with a schema made from its fields.

    torch.ops.moed.route(logits, want="weights,ids", router_top_k=2) -> [weights, ids]

The tensors come first, then `want`, then the options; None leaves an option at its default.
"""

from dataclasses import fields
from functools import partial
from inspect import formatannotation
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from moed import _native
from moed._faults import raise_pending
from moed._op_list import OPS
from moed._operators import gradients, shapes
from moed._options import GROUPS, Arguments

# By the name of the type in Python. Any other option is a string.
_SCHEMA_TYPES = {"int": "SymInt", "int | None": "SymInt", "float": "float", "bool": "bool"}
_GROUP_FIELDS = {
    name: {each.name: formatannotation(each.type) for each in fields(group) if each.compare}
    for name, group in GROUPS.items()
}
# A schema may have 64 arguments, so Forward takes its layer's tensors as one list, first.
_LISTED = {op: OPS[op].resident if op == "forward" else [] for op in OPS}
_NAMED = {op: [name for name in OPS[op].inputs if name not in _LISTED[op]] for op in OPS}


def call_operator(op: str, arguments: Arguments, want: list[str]) -> dict[str, Tensor]:
    flat: list[Any] = [[arguments.get(name) for name in _LISTED[op]]] if _LISTED[op] else []
    flat += [arguments.get(name) for name in _NAMED[op]] + [",".join(want)]
    for name in OPS[op].options:
        option = arguments.get(name)
        if name not in GROUPS:
            flat.append(option)
        elif option is None:
            flat += [None] * len(_GROUP_FIELDS[name])
        elif isinstance(option, GROUPS[name]):
            flat += [getattr(option, field) for field in _GROUP_FIELDS[name]]
        else:
            raise TypeError(f"{name}: is {option!r}; expected a moed.{GROUPS[name].__name__}")
    return dict(zip(want, getattr(torch.ops.moed, op).default(*flat), strict=True))


def _arguments(op: str, flat: tuple[Any, ...]) -> Arguments:
    """Undoes call_operator. The dispatcher leaves out trailing defaults."""
    values = iter(flat)
    arguments = dict(zip(_LISTED[op], next(values), strict=True)) if _LISTED[op] else {}
    arguments.update({name: next(values, None) for name in _NAMED[op]})
    arguments["want"] = (next(values, None) or "").split(",")
    for name in OPS[op].options:
        if name in GROUPS:
            pairs = zip(_GROUP_FIELDS[name], values, strict=False)
            given = {field: _fixed(field, value) for field, value in pairs if value is not None}
            arguments[name] = GROUPS[name](**given) if given else None
        else:
            arguments[name] = _fixed(name, next(values, None))
    return arguments


def _fixed(field: str, value: Any) -> Any:
    symbolic = isinstance(value, torch.SymInt) and field not in shapes.SYMBOLIC_OPTIONS
    return int(value) if symbolic else value


def _schema(op: str) -> str:
    parameters = [f"Tensor? {name}" for name in _NAMED[op]] + ["str? want"]
    for name, kind in OPS[op].options.items():
        kinds = {name: kind}
        if name in GROUPS:
            kinds = {f"{name}_{field}": kind for field, kind in _GROUP_FIELDS[name].items()}
        parameters += [f"{_SCHEMA_TYPES.get(kinds[each], 'str')}? {each}" for each in kinds]
    layer = "Tensor?[] layer, " if _LISTED[op] else ""
    return f"({layer}{', '.join(f'{parameter}=None' for parameter in parameters)}) -> Tensor[]"


def _run(op: str, *flat: Any) -> list[Tensor]:
    raise_pending()
    arguments = _arguments(op, flat)
    results = _native.run(op, arguments)
    return [results[name] for name in arguments["want"]]


def _fake(op: str, *flat: Any) -> list[Tensor]:
    return shapes.fake_outputs(op, _arguments(op, flat))


def _save(op: str, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    arguments = _arguments(op, inputs)
    results = dict(zip(arguments["want"], output, strict=True))
    differentiable = gradients.differentiable_outputs(op, arguments, results)
    ctx.mark_non_differentiable(*(results[name] for name in results if name not in differentiable))
    ctx.returned = arguments["want"]
    gradients.save(ctx, op, arguments, results)


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    found = gradients.backward(
        ctx, dict(zip(ctx.returned, grads, strict=True)), needed, call_operator
    )
    return tuple(grad for grad, _ in zip_longest(found[: len(needed)], needed))


def _define(op: str) -> None:
    name = f"moed::{op}"
    torch.library.define(name, _schema(op), tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, ["cpu", "cuda"], partial(_run, op))
    torch.library.register_fake(name, partial(_fake, op))
    torch.library.register_autograd(name, _backward, setup_context=partial(_save, op))


for _op in OPS:
    _define(_op)
