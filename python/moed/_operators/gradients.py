"""Each op's gradient. The choice of experts is held fixed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moed._op_list import OPS
from moed._options import Arguments

Tensors = dict[str, Tensor]
Runner = Callable[[str, Arguments, list[str]], Tensors]  # gives an op's outputs by name

_LOSSES = ("balance_loss", "z_loss")
_DIFFERENTIABLE = frozenset(
    ["weights", "residual_weights", "dense_weights", "row_weights", *_LOSSES]
)
_CODES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)  # floats that can hold no gradient
_ROUTE_SAVES = ("logits", "expert_scales", "ids")
_PADDING_INPUTS = ("active_tokens", "padding_mask")
_CHOOSING_INPUTS = ("bias", "forced_ids", *_PADDING_INPUTS)


def refuse_lost_gradients(op: str, arguments: Arguments, trained: list[str]) -> None:
    """`trained` names the inputs that require a gradient."""
    if trained and op not in (*_FORMULAS, "quantize") and not op.endswith("_gradient"):
        raise ValueError(
            f"{trained[0]}: requires grad, but moed's {op} has no gradient; call it under "
            "torch.no_grad(), or train with permute and unpermute"
        )
    lost: tuple[str, ...] = ("x_scales", "scales")
    if op == "quantize" or arguments.get("quantization") is not None:
        weighing = ("weights", "logits", "expert_scales") if arguments.get("weigh_input") else ()
        lost += ("x", *weighing)
    for name in trained:
        if name in lost:
            raise ValueError(
                f"{name}: requires grad, but quantized rows and their scales have no gradient; "
                "detach it, or call this under torch.no_grad()"
            )


def outputs_to_save(op: str, arguments: Arguments) -> list[str]:
    counts_itself = arguments.get("losses") is not None and arguments.get("total_counts") is None
    routed = ["ids", "balance_counts"] if counts_itself else ["ids"]
    if op == "route":
        return routed
    if op == "dispatch":
        return [*routed, "slot_rows"] + (["weights"] if arguments.get("weigh_input") else [])
    if op in ("permute", "sort_chunks") and arguments.get("slot_rows") is None:
        return ["slot_rows"]
    return []


def differentiable_outputs(op: str, arguments: Arguments, results: Tensors) -> list[str]:
    """Includes a gradient op's outputs, so that a second derivative raises and is not zero."""
    if op == "quantize":
        return []
    rows = () if arguments.get("quantization") is not None else ("x", "y")
    return [
        name
        for name, output in results.items()
        if name in _DIFFERENTIABLE
        or name.startswith("grad_")
        or (name in rows and output.is_floating_point() and output.dtype not in _CODES)
    ]


def save(ctx: Any, op: str, arguments: Arguments, results: Tensors) -> None:
    """Keeps only what the gradient reads, since rows are a layer's largest tensors."""
    known = {**results, **{name: value for name, value in arguments.items() if value is not None}}
    names: tuple[str, ...] = ()
    if op in ("route", "dispatch"):
        names += _ROUTE_SAVES + ((*_CHOOSING_INPUTS, "replicas") if "replicas" in known else ())
        names += (*_PADDING_INPUTS, "total_counts", "balance_counts") if "losses" in known else ()
    if op in ("permute", "dispatch", "sort_chunks"):
        names += ("slot_rows",) + (("x", "weights", "packed") if known.get("weigh_input") else ())
    if op == "unpermute":
        names += ("slot_rows", "weights", "residual", "residual_weights")
        names += ("y",) if "weights" in known and known["weights"].requires_grad else ()
        ctx.rows_like = known["y"].shape[0], known["y"].dtype
    ctx.op = op
    ctx.options = {name: known.get(name) for name in ("router", "losses", "weigh_input")}
    ctx.saved_names = [name for name in dict.fromkeys(names) if name in known]
    ctx.save_for_backward(*(known[name] for name in ctx.saved_names))
    ctx.set_materialize_grads(False)


def backward(
    ctx: Any, grads: dict[str, Tensor | None], needs_grad: Sequence[bool], run: Runner
) -> list[Tensor | None]:
    """The gradient of each of the op's inputs, in their order. Autograd gives it their dtype."""
    if ctx.op.endswith("_gradient"):
        raise NotImplementedError("moed's ops have no second derivative")
    if ctx.op not in _FORMULAS:
        raise NotImplementedError(f"moed's {ctx.op} has no gradient")
    inputs = OPS[ctx.op].inputs
    needed = {name for name, needs in zip(inputs, needs_grad, strict=False) if needs}
    saved = {**ctx.options, **dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))}
    if ctx.op == "unpermute":
        saved["rows_like"] = ctx.rows_like
    given = {name: grad for name, grad in grads.items() if grad is not None}
    found = _FORMULAS[ctx.op](run, saved, given, needed) if given else {}
    return [found.get(name) if name in needed else None for name in inputs]


def _outputs(run: Runner, op: str, arguments: Arguments, want: list[str]) -> Tensors:
    results = run(op, arguments, want) if want else {}
    return {name.removeprefix("grad_"): results[name] for name in want}


def _route(run: Runner, saved: Arguments, grads: Tensors, needed: set[str]) -> Tensors:
    logits, router, ids = saved["logits"], saved["router"], saved["ids"]
    if "replicas" in saved:  # `ids` are physical, and the gradient needs the logical ones
        choosing = {name: saved.get(name) for name in ("logits", "router", *_CHOOSING_INPUTS)}
        ids = _outputs(run, "route", choosing, ["ids"])["ids"]
    experts = logits.shape[1] - (router.shared_experts if router.shared_logits else 0)

    terms = [grads["weights"]] if "weights" in grads else []
    if "dense_weights" in grads:
        terms.append(grads["dense_weights"].gather(1, ids.clamp(min=0).long()))
    if "residual_weights" in grads:
        is_zero_expert = (ids >= experts - router.zero_experts) & (ids < experts)
        terms.append(grads["residual_weights"][:, None] * is_zero_expert)
    arguments = {**saved, "ids": ids}
    if terms:
        arguments["grad_weights"] = sum(terms[1:], terms[0])
    elif grads.keys().isdisjoint(_LOSSES):
        return {}
    arguments |= {f"grad_{name}": grads.get(name) for name in _LOSSES}
    arguments.setdefault("total_counts", saved.get("balance_counts"))

    found = _outputs(
        run, "route_gradient", arguments, ["grad_logits"] if "logits" in needed else []
    )
    if "expert_scales" in needed and terms:
        found["expert_scales"] = _expert_scales(run, saved, ids, arguments["grad_weights"])
    return found


def _expert_scales(run: Runner, saved: Arguments, ids: Tensor, grad_weights: Tensor) -> Tensor:
    """A weight is linear in its expert's scale, so the derivative is the weight without it."""
    logits, router = saved["logits"], saved["router"]
    arguments = {"logits": logits, "router": router}
    if router.score != "sparse_mixer":  # which takes no forced ids, and no bias either
        arguments["forced_ids"] = ids[:, : router.top_k]
    unscaled = _outputs(run, "route", arguments, ["weights"])["weights"]
    columns = logits.shape[1]
    terms = torch.where((ids >= 0) & (ids < columns), grad_weights * unscaled, 0)
    per_token = terms.new_zeros(logits.shape)
    return per_token.scatter_add_(1, ids.clamp(0, columns - 1).long(), terms).sum(0)


def _permute(run: Runner, saved: Arguments, grads: Tensors, needed: set[str]) -> Tensors:
    if "slot_rows" not in saved:
        raise ValueError("want: must have slot_rows for the gradient")
    grad_y, grad_row_weights = grads.get("y"), grads.get("row_weights")
    weighs = bool(saved["weigh_input"]) and grad_y is not None
    arguments = {**saved, "weigh_input": weighs, "grad_row_weights": grad_row_weights}
    if weighs and "weights" not in saved:
        arguments["weights"] = (saved["packed"] << 16).view(torch.float32)
    want = ["grad_x"] if "x" in needed and grad_y is not None else []
    if "weights" in needed and (weighs or grad_row_weights is not None):
        want.append("grad_weights")
    if grad_y is None and grad_row_weights is not None:
        grad_y = grad_row_weights[:, None]  # stands in for the shape; its values are not read
    return _outputs(run, "permute_gradient", {**arguments, "grad_y": grad_y}, want)


def _sort_chunks(run: Runner, saved: Arguments, grads: Tensors, needed: set[str]) -> Tensors:
    found = _permute(run, saved, grads, needed)
    return {name: grad.squeeze(1) if name == "weights" else grad for name, grad in found.items()}


def _dispatch(run: Runner, saved: Arguments, grads: Tensors, needed: set[str]) -> Tensors:
    routes = not needed.isdisjoint(["logits", "expert_scales"])
    found = _permute(run, saved, grads, needed | {"weights"} if routes else needed)
    if "weights" in found:
        through_rows = found.pop("weights")
        total = through_rows + grads["weights"] if "weights" in grads else through_rows
        grads = {**grads, "weights": total}
    return {**found, **_route(run, saved, grads, needed)} if routes else found


def _unpermute(run: Runner, saved: Arguments, grads: Tensors, needed: set[str]) -> Tensors:
    grad_x = grads["x"]
    rows, dtype = saved["rows_like"]
    residual = saved.get("residual")
    if residual is not None and residual.dtype != dtype:
        dtype = torch.float32
    # The kernel takes one dtype. Where the call mixed them, only float32 loses nothing.
    dtype = torch.float32 if grad_x.dtype != dtype else dtype
    y = saved["y"] if "y" in saved else grad_x.new_empty((rows, grad_x.shape[1]), dtype=dtype)
    tensors = {"grad_x": grad_x, "y": y, "residual": residual}
    cast = {name: t.to(dtype) for name, t in tensors.items() if t is not None and t.dtype != dtype}
    want = [f"grad_{name}" for name in sorted(needed)]
    return _outputs(run, "unpermute_gradient", {**saved, **tensors, **cast}, want)


_FORMULAS: dict[str, Callable[[Runner, Arguments, Tensors, set[str]], Tensors]] = {
    "route": _route,
    "permute": _permute,
    "sort_chunks": _sort_chunks,
    "dispatch": _dispatch,
    "unpermute": _unpermute,
}
