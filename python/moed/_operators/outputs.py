"""Which outputs a call returns. torch.compile must know that without running native code."""

from moed._op_list import OPS
from moed._options import Arguments

_PLAN = OPS["plan"].default_outputs


def selected(op: str, arguments: Arguments) -> list[str]:
    want = arguments.get("want")
    if isinstance(want, str):
        return [want]
    return list(dict.fromkeys(want)) if want else _defaults(op, arguments)


def _defaults(op: str, arguments: Arguments) -> list[str]:
    """Only an op whose default outputs depend on its arguments needs a case here."""
    given = [name for name, value in arguments.items() if value is not None]
    if op == "route":
        return _choices(arguments) + (_PLAN if "layout" in given else [])
    if op == "permute":
        rows = _rows(arguments, weighted="weights" in given or "packed" in given)
        return rows + ([] if "slot_rows" in given else _PLAN)
    if op == "dispatch":
        return _rows(arguments, weighted=True) + _choices(arguments) + _PLAN
    if op == "quantize":
        return ["y", "scales"] if _computes_scales(arguments) else ["y"]
    if op == "sort_chunks":
        return [*_rows(arguments, weighted="weights" in given), "slot_rows"]
    return list(OPS[op].default_outputs)


def _choices(arguments: Arguments) -> list[str]:
    has_residual = getattr(arguments["router"], "zero_experts", 0)
    losses = [] if arguments.get("losses") is None else ["balance_loss", "z_loss", "balance_counts"]
    return ["weights", "ids"] + (["residual_weights"] if has_residual else []) + losses


def _computes_scales(arguments: Arguments) -> bool:
    return getattr(arguments.get("quantization"), "scaling", None) not in ("static", "per_expert")


def _rows(arguments: Arguments, weighted: bool) -> list[str]:
    quantizes = arguments.get("quantization") is not None
    scaled = _computes_scales(arguments) if quantizes else arguments.get("x_scales") is not None
    return ["y"] + (["row_weights"] if weighted else []) + (["row_scales"] if scaled else [])
