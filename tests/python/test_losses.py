"""A router's losses, against the answers that scripts/generate_loss_cases.py saved."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from served import PROGRAM, assert_same

import moed
from moed import Layout, Losses, Router

pytest_plugins = ["client_fixtures"]

SAVED = Path(__file__).parents[1] / "cases/losses.safetensors"
with safe_open(SAVED, "pt") as file:
    CASES = json.loads(file.metadata()["cases"])


@pytest.mark.parametrize(
    "index", range(len(CASES)), ids=["-".join(map(str, case.values())) for case in CASES]
)
def test_matches_megatron_core(index, device):
    case = CASES[index]
    saved = {name: t[index].to(device) for name, t in load_file(SAVED).items()}
    logits = saved["logits"].requires_grad_()
    ranks, _, batch, _ = logits.shape
    grouping = {"groups": 4, "top_groups": 2} if case["score"] == "sigmoid" else {}
    router = Router(case["top_k"], score=case["score"].replace("sqrt", "sqrt_"), **grouping)
    losses = Losses(batch if case["loss"] == "seq_aux_loss" else 1, interleaved=True)

    def route(rank, **more):
        padding = saved["padding"][rank].flatten() if case["padded"] else None
        own = logits[rank].flatten(0, 1)
        return moed.route(own, router, losses=losses, padding_mask=padding, **more)

    total = sum(route(rank).balance_counts for rank in range(ranks)) if case["summed"] else None
    name = "z_loss" if case["loss"] == "z_loss" else "balance_loss"
    got = torch.cat([getattr(route(rank, total_counts=total), name) for rank in range(ranks)])
    got.sum().backward()
    torch.testing.assert_close(got, saved["loss"], rtol=1e-6, atol=0)
    largest = saved["gradient"].abs().max()
    torch.testing.assert_close(logits.grad, saved["gradient"], rtol=0, atol=2e-6 * largest)


def trained_layer(x, logits, padding, bias):
    router = Router(2, score="sigmoid")
    rows = moed.dispatch(x, logits, router, bias=bias, padding_mask=padding, losses=Losses(2))
    combined = moed.unpermute(rows.y.tanh(), rows.slot_rows, rows.weights).x
    return combined.sum() + 3 * rows.balance_loss + 0.5 * rows.z_loss


def plain_layer(x, logits, padding, bias):
    real, scores = ~padding[:, None], logits.sigmoid()
    weights = scores.gather(1, (scores + bias).topk(2).indices)
    combined = x.tanh() * weights.sum(1, keepdim=True) * real
    chosen = torch.zeros_like(logits).scatter(1, logits.topk(2).indices, 1)
    counts, sums = (
        (each * real).view(2, -1, 8).sum(1) for each in (chosen, scores / scores.sum(1, True))
    )
    balance = 8 / (2 * (real.sum() // 2) ** 2) * (counts * sums).sum(1).mean()
    return combined.sum() + 3 * balance + 0.5 * logits[~padding].logsumexp(1).square().mean()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_trains_with_both_losses(compiled, device):
    layer = trained_layer
    if compiled:
        layer = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (10, 26):
        with device:
            x, logits = torch.randn(tokens, 4), torch.randn(tokens, 8)
            padding, bias = torch.rand(tokens) < 0.3, torch.rand(8)
        given = x.requires_grad_(), logits.requires_grad_(), padding, bias
        got, want = layer(*given), plain_layer(*given)
        torch.testing.assert_close(got[0], want)
        torch.testing.assert_close(*(torch.autograd.grad(y, (x, logits)) for y in (got, want)))


def test_padding_gets_no_expert_and_no_gradient_even_with_nan(device):
    with device:
        logits = torch.tensor([[0.0, 1, 2], [torch.nan] * 3, [2, 1, 0]], requires_grad=True)
        padding, load = torch.tensor([False, True, False]), torch.zeros(3, dtype=torch.int64)
    routed = moed.route(
        logits,
        Router(1),
        Layout(3),
        replicas=torch.arange(3, device=device)[:, None],
        padding_mask=padding,
        losses=Losses(),
        out={"expert_load": load},
    )
    (routed.weights.sum() + routed.balance_loss + routed.z_loss).backward()
    assert routed.ids.flatten().tolist() == [2, -1, 0]
    assert load.tolist() == routed.counts.tolist() == routed.balance_counts[0].tolist() == [1, 0, 1]
    assert logits.grad[1].tolist() == [0, 0, 0]
    assert logits.grad[0].tolist() == pytest.approx(logits.grad[2].flip(0).tolist())


def test_a_server_gives_the_same_losses(client, server, tmp_path, device):
    with device:
        given = {"logits": torch.randn(12, 8), "padding_mask": torch.rand(12) < 0.3}
    want = moed.route(**given, router=Router(2), losses=Losses(3))
    assert_same(client.route(**given, router=Router(2), losses=Losses(3)), want)

    save_file(given, tmp_path / "in")
    options = '--options={"router": {"top_k": 2}, "losses": {"sequences": 3}}'
    files = [f"--in={tmp_path}/in", f"--out={tmp_path}/out"]
    moectl = Path(PROGRAM).with_name("moectl")
    subprocess.run([moectl, "route", f"--server={server.unix}", options, *files], check=True)
    assert_same(moed.RouteResult(**load_file(tmp_path / "out", device=str(device))), want)
