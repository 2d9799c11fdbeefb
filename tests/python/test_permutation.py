"""Transformer Engine's permutation API."""

import numpy as np
import plain_moe
import pytest
import torch
from plain_moe import assert_same_with_gradients

import moed
import moed.torch as te

TOKENS, EXPERTS, TOP_K, WIDTH = 19, 6, 2, 40
ROWS = TOKENS * TOP_K


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def x(request, device):
    return torch.randn(TOKENS, WIDTH).to(device, request.param).requires_grad_()


@pytest.fixture
def ids(device):
    return plain_moe.random_ids(TOKENS, EXPERTS, TOP_K, device)


@pytest.fixture
def mask(ids):
    return plain_moe.mask_of(ids, EXPERTS)


@pytest.fixture
def probs(x):
    return torch.rand(TOKENS, EXPERTS).to(x).detach().requires_grad_()


def gathered(x, tokens):
    return x.float()[tokens].to(x.dtype)


def summed(y, tokens, row_probs):
    rows = y.float() * row_probs.float()[:, None]
    return rows.new_zeros(TOKENS, WIDTH).index_add(0, tokens, rows).to(y.dtype)


@pytest.mark.parametrize("num_out_tokens", [ROWS, -1, 0, np.int32(ROWS - 5)])
def test_index_map(x, ids, num_out_tokens):
    weights = torch.rand(TOKENS, TOP_K, device=x.device, requires_grad=True)
    y, row_id_map = te.moe_permute(x, ids.int(), num_out_tokens, -1, "index")
    out = te.moe_unpermute(y, row_id_map, weights, map_type="index")
    slots = plain_moe.row_slots(ids)[: num_out_tokens if num_out_tokens > 0 else None]
    want_y = gathered(x, slots // TOP_K)
    want = summed(want_y, slots // TOP_K, weights.flatten()[slots])
    assert_same_with_gradients([y, out], [want_y, want], [x, weights])


def test_index_map_without_probs(x, ids):
    y, row_id_map = te.moe_permute(x, ids, ROWS, map_type="index")
    apart = te.moe_unpermute(y, row_id_map, map_type="index")
    assert torch.equal(apart, x.repeat_interleave(TOP_K, 0))
    assert torch.equal(te.moe_unpermute(y, row_id_map, None, x.shape, "index"), TOP_K * x)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int32])
@pytest.mark.parametrize("num_out_tokens", [ROWS, -1, torch.tensor(ROWS), np.int64(ROWS)], ids=repr)
def test_mask_map(x, mask, probs, mask_dtype, num_out_tokens):
    y, row_id_map = te.moe_permute(x, mask.to(mask_dtype), num_out_tokens)
    out = te.moe_unpermute(y, row_id_map, probs, x.shape, routing_map=mask)
    experts, tokens = mask.T.nonzero().T
    want_y = gathered(x, tokens)
    want = summed(want_y, tokens, probs[tokens, experts])
    assert_same_with_gradients([y, out], [want_y, want], [x, probs])


@pytest.mark.parametrize("experts", [33, 256, 600])
@pytest.mark.parametrize("map_dtype", [torch.int32, torch.int64], ids=str)
def test_wide_masks_from_empty_to_full(experts, map_dtype, device):
    x, probs = (torch.randn(TOKENS, n, device=device, requires_grad=True) for n in (WIDTH, experts))
    mask = (torch.rand(TOKENS, experts) < torch.linspace(0, 1, TOKENS)[:, None] ** 3).to(device)
    y, row_probs, row_id_map = te.moe_permute_with_probs(x, probs, mask)
    out = te.moe_unpermute(y, row_id_map.to(map_dtype), probs)
    chosen, tokens = mask.T.nonzero().T
    want = [x[tokens], probs[tokens, chosen], summed(x[tokens], tokens, probs[tokens, chosen])]
    assert_same_with_gradients([y, row_probs, out], want, [x, probs], rtol=1e-4, atol=1e-3)


def test_permute_with_probs(x, mask, probs):
    y, row_probs, _ = te.moe_permute_with_probs(x, probs, mask, num_out_tokens=ROWS)
    experts, tokens = mask.T.nonzero().T
    want = [gathered(x, tokens), probs[tokens, experts]]
    assert_same_with_gradients([y, row_probs], want, [x, probs])


def test_permute_and_pad(x, mask, probs):
    counts = mask.sum(0).cpu()
    y, row_probs, row_id_map, pad_offsets, padded_counts = te.moe_permute_and_pad_with_probs(
        x, probs, mask, counts, 8
    )
    out = te.moe_unpermute(y, row_id_map, probs, x.shape, pad_offsets=pad_offsets)

    def padded(rows):
        parts = rows.split(counts.tolist())
        return torch.cat([t for p in parts for t in (p, p.new_zeros(-len(p) % 8, *p.shape[1:]))])

    experts, tokens = mask.T.nonzero().T
    rows, weights = gathered(x, tokens), probs.float()[tokens, experts]
    want = [padded(rows), padded(weights).to(x.dtype), summed(rows, tokens, weights)]
    assert_same_with_gradients([y, row_probs, out], want, [x, probs], rtol=0.02, atol=0.02)
    assert padded_counts.tolist() == [(count + 7) // 8 * 8 for count in counts.tolist()]
    assert pad_offsets.tolist() == [0, *(padded_counts.cpu() - counts).cumsum(0).tolist()[:-1]]


def test_sort_chunks(x):
    probs = torch.rand(TOKENS).to(x).detach().requires_grad_()
    sizes, order = torch.tensor([[4, 0, 10, 5], [2, 0, 3, 1]], device=x.device, dtype=torch.int32)
    want = [torch.cat([t.split(sizes.tolist())[i] for i in order]) for t in (x, probs)]
    assert torch.equal(te.moe_sort_chunks_by_index(x, sizes, order), want[0])
    got = te.moe_sort_chunks_by_index_with_probs(x, probs, sizes, sorted_index=order)
    assert_same_with_gradients(got, want, [x, probs])


@pytest.mark.parametrize("map_type", ["mask", "index"])
def test_an_empty_batch_has_empty_gradients(x, ids, mask, map_type):
    x = x[:0].detach().requires_grad_()
    routing_map = (mask if map_type == "mask" else ids)[:0]
    probs = torch.rand(routing_map.shape, device=x.device, requires_grad=True)
    y, row_id_map = te.moe_permute(x, routing_map, 8, map_type=map_type)
    te.moe_unpermute(y, row_id_map, probs, x.shape, map_type).sum().backward()
    assert (y.shape, x.grad.shape, probs.grad.shape) == (x.shape, x.shape, probs.shape)


def test_fp8_rows_keep_their_bits(mask):
    x = torch.randn(TOKENS, WIDTH, device=mask.device).to(torch.float8_e4m3fn)
    y, _ = te.moe_permute(x, mask, ROWS)
    assert torch.equal(y.view(torch.uint8), x.view(torch.uint8)[mask.T.nonzero()[:, 1]])


def test_names_the_cause_of_a_bad_call():
    x, mask, probs = torch.ones(3, 4), torch.ones(3, 2, dtype=torch.bool), torch.ones(3, 2)
    y, row_id_map = te.moe_permute(x, mask, 6)
    with pytest.warns(UserWarning, match="merging_probs"):
        assert torch.equal(te.moe_unpermute(y, row_id_map, probs=probs), 2 * x)
    for call, message in [
        (lambda: te.moe_permute(x, mask, 6, map_type="dense"), "map_type: is 'dense'"),
        (lambda: te.moe_permute(x, mask, 5), "the choices need 6 rows"),
        (lambda: te.moe_permute(x[:2], mask, 6), "x: .* mask has 3 tokens"),
        (lambda: te.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0), 0), "align_size"),
        (lambda: te.moe_unpermute(y, row_id_map, probs, probs=probs), "only one"),
        (lambda: te.moe_unpermute(y, row_id_map, None, (4, 4)), r"restore_shape: is \[4, 4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.fixture(params=["eager", "compiled"])
def maybe_compile(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, backend="aot_eager", fullgraph=True)


def raises_by_the_next_call(call, message, device):
    with pytest.raises(ValueError, match=message):
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
            moed.quantize(torch.ones(1, 4, device=device))


def test_refuses_a_map_of_the_other_type(maybe_compile, device):
    x, ids = torch.ones(3, 4, device=device), torch.tensor([[0, 1], [2, 1], [0, 2]], device=device)
    permute = maybe_compile(lambda ids: te.moe_permute(x, ids, 6)[0])
    assert permute(ids % 2).sum() == 2 * 4
    raises_by_the_next_call(lambda: permute(ids), "routing_map: has values other than 0", device)
    assert permute(ids / 4).sum() == 4 * 4
    raises_by_the_next_call(lambda: permute(ids.float()), "routing_map: has values other", device)
    with pytest.raises(ValueError, match="routing_map: is bool"):
        te.moe_permute(x, ids > 0, 6, map_type="index")
    with pytest.raises(ValueError, match=r"ids: .*F32"):
        te.moe_permute(x, ids / 4, 6, map_type="index")


def test_refuses_counts_that_do_not_describe_the_rows(maybe_compile, device):
    x, mask = torch.ones(3, 4, device=device), torch.tensor([[1, 0], [1, 0], [1, 1]], device=device)
    permute = maybe_compile(lambda n: te.moe_permute_and_pad_with_probs(x, mask / 2, mask, n, 2))
    assert permute(torch.tensor([3, 1]))[-1].tolist() == [4, 2]
    swapped = torch.tensor([1, 3])
    raises_by_the_next_call(lambda: permute(swapped), "tokens_per_expert: differs", device)
    with pytest.raises(ValueError, match=r"tokens_per_expert: has shape \[1\]; expected \[2\]"):
        te.moe_permute_and_pad_with_probs(x, mask / 2, mask, torch.tensor([4]), 2)


def test_an_integer_mask_is_checked_without_a_wait(cuda):
    x, mask = torch.ones(3, 4, device=cuda), torch.ones(3, 2, dtype=torch.int32, device=cuda)
    with plain_moe.never_waiting(cuda):
        y, _ = te.moe_permute(x, mask, 6)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed, _ = te.moe_permute(x, mask, 6)
    graph.replay()
    assert torch.equal(replayed, y)


@pytest.mark.parametrize("map_type", ["mask", "index"])
def test_takes_a_sum_as_the_count(map_type, maybe_compile, ids, mask):
    x, routing_map = torch.randn(TOKENS, 4).to(ids.device), mask if map_type == "mask" else ids
    permute = maybe_compile(lambda m: te.moe_permute(x, routing_map, m.sum(), map_type=map_type)[0])
    assert torch.equal(permute(mask), x[mask.T.nonzero()[:, 1]])


def test_refuses_transposed_probs(x, ids):
    y, row_id_map = te.moe_permute(x, ids, map_type="index")
    with pytest.raises(ValueError, match=r"merging_probs: is \[2, 19\], but .* was \[19, 2\]"):
        te.moe_unpermute(y, row_id_map.clone(), torch.ones(TOP_K, TOKENS).to(x), map_type="index")


def test_takes_probs_in_f64(device):
    x, mask = torch.ones(1, 2, device=device), torch.tensor([[True, False, True]], device=device)
    probs = torch.tensor([[0.25, 0, 0.5]], dtype=torch.float64, device=device, requires_grad=True)
    y, row_probs, row_id_map = te.moe_permute_with_probs(x, probs, mask, 2)
    assert (row_probs.dtype, row_probs.tolist()) == (torch.float64, [0.25, 0.5])
    te.moe_unpermute(y, row_id_map, probs).sum().backward()
    assert probs.grad.tolist() == [[2, 0, 2]]


def test_names_a_count_of_the_wrong_type():
    x, mask = torch.ones(3, 4), torch.ones(3, 2, dtype=torch.int32)
    for map_type in ("mask", "index"):
        with pytest.raises(TypeError, match="num_out_tokens: is None"):
            te.moe_permute(x, mask, None, map_type=map_type)
    with pytest.raises(TypeError, match="tokens_per_expert: is a list"):
        te.moe_permute_and_pad_with_probs(x, mask.float(), mask, [3, 3], 4)
