"""Forward through the clients, on servers that hold the seeded checkpoints."""

import asyncio

import pytest
import torch
from layer_cases import TOLERANCES, assert_answers, model_of, tokens_of, tuned_copy
from served import assert_same, assert_same_bits

import moed
from moed.client import ServerError

pytest_plugins = ["client_fixtures"]


@pytest.fixture
def mixtral(serve_model, device):
    with moed.Client(serve_model(model_of("mixtral"), device=device.type).unix) as client:
        yield client


@pytest.mark.parametrize("case", TOLERANCES)
def test_gives_the_answer_of_transformers_and_the_local_bits(case, serve_model, device):
    client = moed.Client(serve_model(model_of(case), device=device.type).unix)
    layer, x = moed.load_layer(model_of(case), 1, device), tokens_of(case, device)
    assert_answers(case, client.forward(x, layer=1).x)

    options = {"want": ["x", "ids", "weights"], "x_dtype": torch.float32, "routed_only": True}
    chosen = client.forward(x, layer=1, **options)
    assert_same(chosen, layer(x, **options))
    choices = chosen.ids.flip(0), chosen.weights
    assert_same(client.forward(x, *choices, layer=1), layer(x, *choices))


def test_streams_and_asyncio(serve_model):
    address, x = serve_model(model_of("mixtral")).unix, tokens_of("mixtral")

    async def both():
        async with moed.AsyncClient(address) as client, client.stream() as stream:
            return await asyncio.gather(client.forward(x, layer=1), stream.forward(x, layer=1))

    with moed.Client(address).stream() as stream:
        first, second = stream.forward(x, layer=0), stream.forward(x.float().numpy(), layer=1)
    assert_answers("mixtral", torch.from_numpy(second.result().x))
    assert_same(first.result(), moed.load_layer(model_of("mixtral"), 0)(x))
    for result in asyncio.run(both()):
        assert_answers("mixtral", result.x)


def test_buffers_shared_memory_and_out(mixtral, device):
    x = tokens_of("mixtral")
    want = mixtral.forward(x, layer=1).x
    with mixtral.create_shared_buffer(x.nbytes) as shared, mixtral.create_buffer(x.nbytes) as kept:
        mapped, answer = shared.torch(x.shape, x.dtype).copy_(x), kept.remote(x.shape, x.dtype)
        assert mixtral.forward(mapped, layer=1, out={"x": answer}).x == answer
        assert_same_bits(mixtral.read(answer, like=x), want)

    ids = torch.full((len(x), 2), -1, dtype=torch.int32)
    assert_same_bits(mixtral.forward(x, layer=1, out={"ids": ids}).x, want)
    assert ids.min() >= 0


def test_info_describes_the_model(serve_model, start_server):
    model = moed.Client(serve_model(model_of("mixtral"), "--layers=1-1").unix).get_info()["model"]
    assert (model["type"], model["moe_layers"], model["loaded"]) == ("mixtral", [0, 1], True)
    (layer,) = model["layers"]
    assert (layer["index"], layer["inner_size"], layer["weight_format"]) == (1, 80, "bf16")
    assert moed.Client(start_server().unix).get_info()["model"] is None


def test_finds_the_server_of_each_layer(serve_model):
    spans = ("0-0", "1-1", "1-1")
    servers = [serve_model(model_of("mixtral"), f"--layers={span}") for span in spans]
    client, x = moed.Client([server.unix for server in servers]), tokens_of("mixtral")
    layers = [moed.load_layer(model_of("mixtral"), index) for index in (0, 1)]

    def check():
        for layer in layers * 3:
            assert_same(client.forward(x, layer=layer.index), layer(x))

    check()
    with pytest.raises(ServerError, match=r"^layer: "):
        client.forward(x, layer=2)
    servers[1].stop()
    check()
    assert client.get_infos().keys() == {servers[0].unix, servers[2].unix}


@pytest.mark.parametrize("on_stream", [False, True])
def test_never_mixes_checkpoints(serve_model, tmp_path, on_stream):
    server, x = serve_model(model_of("granite")), tokens_of("granite")
    client = moed.Client(server.unix)
    client.forward(x, layer=1)
    server.stop()
    server.flags = [f"--model={tuned_copy('granite', tmp_path)}"]
    server.start()
    server.await_model()
    with pytest.raises(ServerError, match=f"{server.unix} holds another .* earlier answers"):
        client.stream().forward(x, layer=1).result() if on_stream else client.forward(x, layer=1)


def test_bad_calls(mixtral, start_server):
    x = tokens_of("mixtral")
    with pytest.raises(TypeError, match="layer"):
        mixtral.forward(x)
    with pytest.raises(TypeError, match=r"^layer: "):
        mixtral.forward(x, layer="1")
    with pytest.raises(ServerError, match=r"^fingerprint: "):
        mixtral.forward(x, layer=1, fingerprint="another")
    with pytest.raises(ServerError, match="--model"):
        moed.Client(start_server().unix).forward(x, layer=1)
