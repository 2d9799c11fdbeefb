"""The rows and offsets go into torch._grouped_mm as they are."""

import plain_moe
import pytest
import torch

import moed
from moed.torch._grouped import tiled_mm

TOKENS, EXPERTS, WIDTH = 100, 8, 128


def dispatched(x, logits, layout):
    rows = moed.dispatch(x, logits, moed.Router(2), layout, unused_rows="unwritten")
    return rows, rows.ids, rows.weights


def routed_then_permuted(x, logits, layout):
    chosen = moed.route(logits, moed.Router(2))
    return moed.permute(x, chosen.ids, layout), chosen.ids, chosen.weights


@pytest.mark.parametrize("lay_out", [dispatched, routed_then_permuted])
@pytest.mark.parametrize("align", [1, 16])
@pytest.mark.parametrize("local", [EXPERTS, 3])
def test_matches_a_loop_over_experts(lay_out, align, local, device):
    x = torch.randn(TOKENS, WIDTH, device=device).bfloat16()
    logits = torch.randn(TOKENS, EXPERTS, device=device)
    logits[:, 1] = -100  # an expert without rows
    matrices = (torch.randn(local, WIDTH, WIDTH, device=device) / WIDTH**0.5).bfloat16()

    rows, ids, weights = lay_out(x, logits, moed.Layout(EXPERTS, local_experts=local, align=align))
    y = torch._grouped_mm(rows.y, matrices, offs=rows.offsets[1:])
    out = moed.unpermute(y.tanh(), rows.slot_rows, weights).x

    assert rows.counts[1] == 0
    for expert, matrix in enumerate(matrices):
        tokens = x[(ids == expert).any(1)]
        start = rows.offsets[expert].item()
        torch.testing.assert_close(y[start : start + len(tokens)], tokens @ matrix)
    want = plain_moe.layer(x.float(), ids, weights, matrices.float())
    torch.testing.assert_close(out.float(), want, rtol=0, atol=0.01)


def test_an_overflow_spoils_the_gradient_of_one_expert_only(device):
    rows = torch.ones(6, 3, device=device)
    rows[2, 0] = torch.inf
    matrices = torch.randn(3, 3, 4, device=device, requires_grad=True)
    tiled_mm(rows, matrices, torch.tensor([0, 1, 2], device=device), 2).sum().backward()
    assert (matrices.grad[[0, 2]] == 2).all()
    assert not matrices.grad[1, 0].isfinite().any()
