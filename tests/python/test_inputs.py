"""Ordinary inputs are read as they are meant, or refused."""

import ml_dtypes
import numpy as np
import pytest
import torch

import moed
from moed import Layout, Router


@pytest.fixture(params=["plain", "trained", "compiled"])
def run(request):
    """Runs a function of a float tensor on each of the paths that a call can take."""

    def call(function, values):
        if request.param == "compiled":
            torch.compiler.reset()
            function = torch.compile(function, fullgraph=True, backend="aot_eager")
        return function(values.requires_grad_(request.param != "plain"))

    return call


def test_a_negated_view_keeps_its_sign(run, device):
    rows = torch.zeros(1, 1, dtype=torch.int32, device=device)
    y = torch.tensor([[1.0, 2.0]], device=device)
    assert run(lambda y: moed.unpermute(y._neg_view(), rows).x, y).tolist() == [[-1, -2]]


def test_a_conjugates_imaginary_part_keeps_its_sign(device):
    y = torch.tensor([[2j]], device=device).conj().imag
    assert y.is_neg() and y.is_contiguous()
    assert moed.unpermute(y, torch.tensor([[0]], device=device)).x.tolist() == [[-2]]
    with pytest.raises(ValueError, match=r"x: the tensor in `out` .* is negated"):
        moed.unpermute(y + 1, torch.tensor([[0]], device=device), out={"x": y})


def test_refuses_a_masked_array():
    with pytest.raises(TypeError, match="logits: is a MaskedArray"):
        moed.route(np.ma.array(np.eye(2, dtype="f"), mask=np.eye(2)), Router(1))


@pytest.mark.parametrize("meta", ["logits", "bias"])
@pytest.mark.parametrize("trains", [False, True])
def test_refuses_a_meta_tensor_among_real_ones(meta, trains, device):
    given = {"logits": torch.ones(2, 4, device=device), "bias": torch.ones(4, device=device)}
    given[meta] = given[meta].to("meta")
    given["logits"].requires_grad_(trains)
    with pytest.raises(ValueError, match=r"^bias: "):
        moed.route(router=Router(2), **given)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16], ids=str)
def test_takes_narrow_ids(dtype, run, device):
    logits, ids = torch.randn(2, 256, device=device), torch.tensor([[255, 3], [128, 0]]).to(device)
    narrow = ids.to(dtype)
    weights = run(lambda values: moed.route(values, Router(2), forced_ids=narrow).weights, logits)
    torch.testing.assert_close(weights, logits.softmax(1).gather(1, ids))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32"])
def test_takes_narrow_ids_and_counts_from_numpy(dtype):
    layout = Layout(np.int64(2), align=np.int32(2))
    assert moed.plan(np.array([[1], [0]], dtype), layout).slot_rows.tolist() == [[2], [0]]


def test_narrow_integers_are_not_read_as_packed_choices():
    with pytest.raises(ValueError, match=r"^packed: "):
        moed.plan(packed=np.ones((2, 1), np.int16), layout=Layout(2))


def test_moves_fp4_rows_with_their_byte_scales(device):
    x = torch.arange(32, dtype=torch.uint8, device=device).view(2, 16)
    scales, y = torch.tensor([[120], [130]]).to(x), torch.zeros_like(x)
    rows = moed.permute(
        x.view(torch.float4_e2m1fn_x2),
        torch.tensor([[1], [0]], device=device),
        Layout(2),
        x_scales=scales.view(torch.float8_e8m0fnu),
        out={"y": y.view(torch.float4_e2m1fn_x2)},
    )
    assert (rows.y.dtype, rows.row_scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    assert torch.equal(y, x.flip(0))
    assert torch.equal(rows.row_scales.view(torch.uint8), scales.flip(0))


def test_moves_byte_scales_from_numpy():
    scales = np.array([[0.5], [4]], ml_dtypes.float8_e8m0fnu)
    rows = moed.permute(np.ones((2, 32), "u1"), np.array([[1], [0]]), Layout(2), x_scales=scales)
    assert rows.row_scales.astype("f").tolist() == [[4], [0.5]]


def test_keeps_a_running_load(run, device):
    logits = torch.tensor([[0.0, 3, 1, 2], [4, 0, 0, 1]], device=device)
    load = torch.ones(4, dtype=torch.int64, device=device)
    weights = run(lambda v: moed.route(v, Router(2), out={"expert_load": load}).weights, logits)
    assert weights.requires_grad == logits.requires_grad
    assert load.tolist() == [2, 2, 1, 3]


def test_a_given_plan_refuses_the_options_that_it_would_override(device):
    x = torch.ones(2, 4, device=device)
    plan = moed.plan(torch.tensor([[1], [0]], device=device), Layout(2))
    tables = {"slot_rows": plan.slot_rows, "row_tokens": plan.row_tokens}
    with pytest.raises(ValueError, match="layout"):
        moed.permute(x, layout=Layout(2, align=4), **tables)
