"""What only the Python clients do on shards. The rest is in test_client_scenarios.py."""

import asyncio
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from layer_cases import model_of, relative_error, tokens_of
from safetensors.torch import load_file
from served import PROGRAM, Server, assert_same_bits
from test_checkpoints import SETTINGS
from tiny_models import HIDDEN, save, tiny_model

import moed
from moed.client import DeadlineExceededError, InvalidArgumentError, UnavailableError
from moed.client._api import message_type
from moed.client._holdings import Part
from moed.client._shards import holders_of

pytest_plugins = ["client_fixtures"]

GRANITE, X = model_of("granite"), tokens_of("granite")


@pytest.fixture(scope="module")
def shards(repository):
    """Two, with copies of some experts."""
    placement = f"--placement={repository}/tests/cases/placements/granite-v1.json"
    servers = [Server(f"--model={GRANITE}", f"--shard={i}/2", placement) for i in range(2)]
    for server in servers:
        server.await_model()
    yield [server.unix for server in servers]
    for server in servers:
        server.close()


@pytest.fixture(scope="module")
def whole():
    return moed.load_layer(GRANITE, 1)


def test_the_holder_of_a_copy_follows_the_formula():
    held = [(0, 1, 2, 3), (2, 3, 4), (3, 5)]
    parts = tuple(Part(i, 3, experts, i == 0, 6, False) for i, experts in enumerate(held))
    ids = np.random.default_rng(0).integers(-1, 8, (200, 4))
    ids[0, 0] = 2**40
    for token, holders in zip(ids.tolist(), holders_of(ids, parts).tolist(), strict=True):
        mixed = sum((id % 2**32 + 1) * (2 * k + 1) for k, id in enumerate(token))
        for expert, holder in zip(token, holders, strict=True):
            copies = [i for i, each in enumerate(held) if expert in each] or [-(expert < 0)]
            assert holder == copies[((mixed + expert) * 2654435761 % 2**32 >> 16) % len(copies)]


def test_the_bits_are_those_of_the_cpp_client(shards, tmp_path):
    files = f"--in={GRANITE.parent}/in.safetensors", f"--out={tmp_path}/answer.safetensors"
    moectl = Path(PROGRAM).with_name("moectl")
    subprocess.run(
        [moectl, "forward", f"--server={','.join(shards)}", "--layer=1", *files], check=True
    )
    want = load_file(tmp_path / "answer.safetensors")["x"]
    assert_same_bits(moed.Client(shards).forward(X, layer=1).x, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_sum_is_rounded_once(shards, whole, dtype):
    client, x = moed.Client(shards), X.to(dtype)
    exact = client.forward(x, layer=1, x_dtype=torch.float32).x
    assert relative_error(exact, whole(x, x_dtype=torch.float32).x) < 1e-6
    assert_same_bits(client.forward(x, layer=1).x, exact.to(dtype))


@pytest.mark.parametrize("want", [["x"], ["ids"], ["weights", "x"], ["x", "ids", "weights"]])
def test_gives_just_what_is_wanted(shards, whole, want):
    got, wanted = (
        each(X, want=want).as_dict()
        for each in (lambda x, want: moed.Client(shards).forward(x, layer=1, want=want), whole)
    )
    assert got.keys() == set(want)
    for name in set(want) - {"x"}:
        assert_same_bits(got[name], wanted[name])


def test_numpy_narrow_ids_and_out(shards, whole):
    x, ids, weights = X.float().numpy(), *whole(X, want=["ids", "weights"]).as_dict().values()
    client, out = moed.Client(shards), np.zeros_like(x)
    want = client.forward(x, layer=1).x
    for dtype in (np.uint8, np.int64):
        client.forward(x, ids.numpy().astype(dtype), weights.numpy(), layer=1, out={"x": out})
        assert np.array_equal(out, want)
        out[:] = 0


def test_a_token_that_is_not_finite_spoils_only_its_row(shards):
    client, x = moed.Client(shards), X.clone()
    x[0, 0], x[1, 0] = torch.nan, torch.inf
    got = client.forward(x, layer=1).x
    assert not got[:2].isfinite().all(dim=1).any()
    assert_same_bits(got[2:], client.forward(X, layer=1).x[2:])


def test_bad_calls_get_a_whole_servers_errors(shards, serve_model):
    ids, weights = torch.zeros(len(X), 2, dtype=torch.int32), torch.ones(len(X), 2)
    clients = moed.Client(shards), moed.Client(serve_model(GRANITE).unix)
    for tensors, options in [
        ((X[:, 1:],), {}),
        ((X[0],), {}),
        ((X.int(),), {}),
        ((X, ids), {}),
        ((X, None, weights), {}),
        ((X, ids[1:], weights[1:]), {}),
        ((X, ids, weights[:, 1:]), {}),
        ((X, ids.float(), weights), {}),
        ((X, ids, ids), {}),
        ((X, ids - 1, ids), {}),
        ((X, ids, weights), {"want": ["x", "ids"]}),
        ((X,), {"want": ["x", "y"]}),
        ((X,), {"x_dtype": torch.float16}),
    ]:
        fields = set()
        for client in clients:
            with pytest.raises(InvalidArgumentError) as refusal:
                client.forward(*tensors, layer=1, **options)
            fields.add(str(refusal.value).partition(":")[0])
        assert len(fields) == 1


def test_zero_experts_are_added_once(serve_model, tmp_path):
    save(tiny_model("longcat_flash", **SETTINGS.get("longcat_flash", {})), tmp_path)
    client = moed.Client([serve_model(tmp_path, f"--shard={i}/2").unix for i in range(2)])
    layer, x = moed.load_layer(tmp_path, 0), torch.randn(32, HIDDEN)
    want = layer(x, want=["x", "ids"])
    assert want.ids.max() >= layer.num_experts
    assert relative_error(client.forward(x, layer=0).x, want.x) < 1e-6


def test_calls_may_overlap(shards):
    client = moed.Client(shards)
    want = client.forward(X, layer=1).x

    async def gathered(caller):
        return await asyncio.gather(*(caller.forward(x, layer=1) for x in X.split(1)))

    with client.stream() as stream:
        pipelined = [stream.forward(x, layer=1) for x in X.split(1)]
    assert all(each.done() for each in pipelined)
    with ThreadPoolExecutor(4) as threads:
        threaded = [*threads.map(lambda x: client.forward(x, layer=1), X.split(1))]
    other = moed.AsyncClient(shards)
    awaited = [asyncio.run(gathered(each)) for each in (other, other.stream())]
    for results in ([each.result() for each in pipelined], threaded, *awaited):
        assert_same_bits(torch.cat([each.x for each in results]), want)


def test_a_frozen_shard_is_named_at_the_deadline_and_comes_back(serve_model):
    servers = [serve_model(GRANITE, f"--shard={i}/3") for i in range(3)]
    client, awaited = (kind([s.unix for s in servers]) for kind in (moed.Client, moed.AsyncClient))
    want = client.forward(X, layer=1).x
    asyncio.run(awaited.forward(X, layer=1))
    servers[1].freeze()
    hasty = client.with_options(timeout=1)
    with pytest.raises(DeadlineExceededError, match=r"^shard 1/3 of layer 1: "):
        hasty.forward(X, layer=1)
    with pytest.raises(DeadlineExceededError, match=r"^shard 1/3 of layer 1: "):
        hasty.stream().forward(X, layer=1).result()
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(awaited.forward(X, layer=1), 0.2))
    servers[1].process.send_signal(signal.SIGCONT)
    assert_same_bits(client.forward(X, layer=1).x, want)
    assert_same_bits(asyncio.run(awaited.forward(X, layer=1)).x, want)


def test_a_server_that_is_loading_counts_as_absent(shards, serve_model):
    real = grpc.insecure_channel(serve_model(GRANITE).unix).unary_unary("/moed.v1.Moe/GetInfo")
    info = message_type("GetInfoResponse").FromString(real(b""))
    info.model.loaded = False
    loading = grpc.server(ThreadPoolExecutor(1))
    for service, method, answer in [
        ("moed.v1.Moe", "GetInfo", info.SerializeToString()),
        ("grpc.health.v1.Health", "Check", b"\x08\x02"),  # NOT_SERVING
    ]:
        handler = grpc.unary_unary_rpc_method_handler(lambda *_, answer=answer: answer)
        handlers = grpc.method_handlers_generic_handler(service, {method: handler})
        loading.add_generic_rpc_handlers([handlers])
    address = f"127.0.0.1:{loading.add_insecure_port('127.0.0.1:0')}"
    loading.start()
    try:
        want = moed.Client(shards).forward(X, layer=1).x
        assert_same_bits(moed.Client([address, *shards]).forward(X, layer=1).x, want)
        with pytest.raises(UnavailableError, match=f"shard 1/2 .*{address}: is still loading"):
            moed.Client([address, shards[0]]).forward(X, layer=1)
    finally:
        loading.stop(None).wait()


def test_waits_for_a_shard_if_asked(serve_model, whole):
    servers = [serve_model(GRANITE, f"--shard={i}/2") for i in range(2)]
    servers[1].stop()
    client = moed.Client([server.unix for server in servers], wait_for_server=True)
    with pytest.raises(DeadlineExceededError, match="shard 1/2"):
        client.with_options(timeout=1).forward(X, layer=1)
    with client.stream() as stream:
        waiting = stream.forward(X, layer=1)
        servers[1].start()
    assert relative_error(waiting.result().x, whole(X).x) < 1e-2
