import asyncio
import dataclasses
import inspect
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from served import ROUTER, assert_same, assert_same_bits

import moed
from moed.client import InvalidArgumentError, NotFoundError, ResourceExhaustedError, _api

pytest_plugins = ["client_fixtures"]

OPS = ["route", "plan", "permute", "unpermute", "quantize", "dispatch", "sort_chunks"]


@pytest.fixture
def calls(x, logits):
    """Each is an op's name and its arguments."""

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=x.device)

    aligned = moed.Layout(8, align=4)
    rows = moed.dispatch(x, logits, ROUTER, moed.Layout(8))
    grouped = moed.Router(3, groups=4, top_groups=2, shared_experts=1, shared_weight=0.0)
    capped = moed.Layout(8, expert_capacity=2, drop="lightest", ranks=2)
    int8 = moed.Quantization("int8", scaling="per_row", hadamard=32)
    fp8 = moed.Quantization(group_size=32, power_of_two=True)
    weighed = {"weigh_input": True, "want": ["y", "weights", "row_weights", "num_rows"]}
    return [
        ("route", {"logits": logits, "router": ROUTER}),
        ("route", {"logits": logits[:0], "router": ROUTER, "layout": aligned}),
        ("route", {"logits": logits, "router": grouped, "bias": logits[0], "ids_dtype": "int64"}),
        ("route", {"logits": logits.T, "router": ROUTER, "want": ["mask", "expert_load"]}),
        ("plan", {"ids": rows.ids, "layout": capped, "weights": rows.weights}),
        ("plan", {"mask": logits > 1, "layout": dataclasses.replace(aligned, max_choices=104)}),
        ("permute", {"x": x, "ids": rows.ids.long(), "layout": aligned, "weights": rows.weights}),
        ("permute", {"x": x, "slot_rows": rows.slot_rows, "row_tokens": rows.row_tokens}),
        ("unpermute", {"y": rows.y, "slot_rows": rows.slot_rows, "x_dtype": torch.float32}),
        ("quantize", {"x": x}),
        ("quantize", {"x": x[:12], "counts": ints(4, 0, 1)}),
        ("quantize", {"x": x.half(), "quantization": int8}),
        ("dispatch", {"x": x, "logits": logits, "router": ROUTER, **weighed}),
        ("dispatch", {"x": x, "logits": logits, "router": ROUTER, "quantization": fp8}),
        ("sort_chunks", {"x": x, "sizes": ints(6, 0, 7), "order": ints(2, 0, 1)}),
    ]


def assert_as_local(results, calls):
    for result, (op, arguments) in zip(results, calls, strict=True):
        wanted = getattr(moed, op)(**arguments)
        assert type(result) is type(wanted)
        assert_same(result, wanted)


@pytest.mark.parametrize("transport", ["unix", "tcp"])
def test_gives_the_local_ops_bits(server, calls, transport):
    client = moed.Client(getattr(server, transport))
    assert_as_local([getattr(client, op)(**arguments) for op, arguments in calls], calls)


def test_asyncio_gives_them_too(server, calls):
    async def main():
        async with moed.AsyncClient(server.unix) as client:
            return await asyncio.gather(*(getattr(client, op)(**given) for op, given in calls))

    assert_as_local(asyncio.run(main()), calls)


def test_stream_gives_them_too(client, calls):
    with client.stream() as stream:
        futures = [getattr(stream, op)(**arguments) for op, arguments in calls]
    assert_as_local([future.result(timeout=0) for future in futures], calls)


def test_asyncio_stream_gives_them_too(server, calls):
    async def main():
        async with moed.AsyncClient(server.unix).stream() as stream:
            await stream.ping()
            return await asyncio.gather(*(getattr(stream, op)(**given) for op, given in calls))

    assert_as_local(asyncio.run(main()), calls)


def test_threads_share_a_client(client, calls):
    with ThreadPoolExecutor(8) as pool:
        results = [*pool.map(lambda call: getattr(client, call[0])(**call[1]), calls * 4)]
    assert_as_local(results, calls * 4)


@pytest.mark.parametrize("op", OPS)
def test_every_argument_of_the_api_has_a_parameter(op):
    request = _api.message_type(op.title().replace("_", "") + "Request")
    fields = {*request.DESCRIPTOR.fields_by_name} - {"into", "timed", "load_counter"}
    local_only = {"out", "unused_rows", "skip_padding"}
    assert inspect.signature(getattr(moed, op)).parameters.keys() - local_only == fields


@pytest.mark.parametrize("options", [moed.Router, moed.Layout, moed.Quantization])
def test_every_option_of_the_api_has_a_field(options):
    local_only = {"max_choices", "skip_padding", "needs"}
    fields = {field.name for field in dataclasses.fields(options)} - local_only
    assert fields == {*_api.message_type(options.__name__).DESCRIPTOR.fields_by_name}


def test_numpy_in_gives_numpy_out(client):
    x = np.arange(12, dtype=np.float32).reshape(3, 4).astype(ml_dtypes.bfloat16)
    rows = client.permute(x[:, ::2], np.array([[1], [0], [1]]), moed.Layout(2))
    assert rows.y.dtype == ml_dtypes.bfloat16
    assert rows.y.flags.writeable
    assert rows.y.tolist() == [[4, 6], [0, 2], [8, 10]]


def test_message_passes_grpcs_default_limit(client):
    x = np.random.default_rng(0).random((1024, 1280), np.float32)
    swapped = client.sort_chunks(x, np.array([24, 1000]), np.array([1, 0]))
    assert np.array_equal(swapped.y, np.roll(x, -24, axis=0))


def test_out_is_filled_as_by_the_local_op(client, logits):
    def route(function):
        ids = torch.empty(13, 2, dtype=torch.int32, device=logits.device)
        load = torch.full((8,), 100, device=logits.device)
        result = function(logits, ROUTER, out={"ids": ids, "expert_load": load})
        assert_same_bits(ids, result.ids)
        assert load.sum() == 800 + 26
        return result

    assert_same(route(client.route), route(moed.route))


def test_mask_needs_no_bound_on_its_rows(client):
    ends = np.empty(2, np.int32)
    plan = client.plan(mask=np.bool_([[1, 1], [0, 1]]), layout=moed.Layout(2), out={"ends": ends})
    assert (plan.row_tokens.tolist(), ends.tolist()) == ([0, 0, 1], [1, 3])


def test_load_is_counted_by_name(client, logits):
    counted = client.with_options(load_counter="layer0")
    load = counted.route(logits, ROUTER, want="expert_load").expert_load
    counted.route(logits, ROUTER)
    client.route(logits, ROUTER)
    assert client.get_load("layer0", remove=True)["layer0"].tolist() == (2 * load).tolist()
    with pytest.raises(NotFoundError):
        client.get_load("layer0")


def test_info(client, device):
    info = client.get_info()
    assert info["device"]["kind"] == device.type
    assert info["limits"]["max_message_bytes"] == 2**31 - 1


def test_bad_input_names_its_field(client, x, logits):
    strided = torch.empty(2, 13, dtype=torch.int32, device=x.device).T
    for error, text, changes in [
        (InvalidArgumentError, "bias: has 7 values", {"bias": logits[0, :7]}),
        (InvalidArgumentError, "router.top_k", {"router": moed.Router(0)}),
        (InvalidArgumentError, "want", {"want": ["idz"]}),
        (ValueError, "router.score: is 'tanh'", {"router": moed.Router(1, score="tanh")}),
        (ValueError, "router.top_k", {"router": moed.Router(2**40)}),
        (TypeError, "router: is a dict", {"router": {"top_k": 2}}),
        (TypeError, "logits: is a list", {"logits": [[1.0]]}),
        (TypeError, "unexpected keyword argument 'biass'", {"biass": logits[0]}),
        (ValueError, "logits: has dtype complex64", {"logits": logits.cfloat()}),
        (ValueError, "logits: requires grad", {"logits": logits.clone().requires_grad_()}),
        (ValueError, r"out\['ids'\]: is not contiguous", {"out": {"ids": strided}}),
        (ValueError, r"out\['ids'\]: is torch.bfloat16", {"out": {"ids": x}}),
        (ValueError, r"\[2, 13\], but the output is", {"out": {"ids": strided.T}}),
        (ValueError, r"\[13, 4\], but the output is", {"out": {"ids": strided.new_empty(13, 4)}}),
        (ValueError, r"\[26\], but the output is", {"out": {"ids": strided.new_empty(26)}}),
    ]:
        with pytest.raises(error, match=text):
            client.route(**{"logits": logits, "router": ROUTER, **changes})
    assert_same(client.route(logits, ROUTER), moed.route(logits, ROUTER))


def test_limits_are_refused_before_any_copy(client, x, logits):
    with pytest.raises(ResourceExhaustedError, match=r"x: .* 2 GiB"):
        client.quantize(np.broadcast_to(np.float32(0), (2**16, 2**16)))
    with pytest.raises(ResourceExhaustedError, match="max_output_bytes"):
        client.dispatch(x, logits, ROUTER, moed.Layout(rows=2**30))


def test_bad_call_does_not_end_a_stream(client, logits):
    with client.stream() as stream:
        bad, good = stream.route(logits, moed.Router(99)), stream.route(logits, ROUTER)
    assert isinstance(bad.exception(), InvalidArgumentError)
    assert_same(good.result(), moed.route(logits, ROUTER))
    with pytest.raises(ValueError, match="the stream is closed"):
        stream.ping()
