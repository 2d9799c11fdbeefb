import asyncio
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from served import eventually

import moed
from moed.client import (
    AccessError,
    DeadlineExceededError,
    NotFoundError,
    UnavailableError,
    UnreachableError,
)

pytest_plugins = ["client_fixtures"]

LOGITS = np.float32([[0, 3, 1, 2]])


def route(client):
    return client.route(LOGITS, moed.Router(2))


def answers(client):
    return route(client).ids.tolist() == [[1, 3]]


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Self-signed certificates. Saved as on Windows."""
    folder = tmp_path_factory.mktemp("pem")
    for name in ("server", "client"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj "
            f"/CN={name} -addext subjectAltName=DNS:moed.test -keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    for path in folder.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    return folder


def tls_flags(pem):
    return f"--tls-cert={pem}/server.crt", f"--tls-key={pem}/server.key"


def test_tls_checks_the_server(start_server, pem):
    server = start_server(*tls_flags(pem))
    right = {"tls_ca": pem / "server.crt", "tls_server_name": "moed.test"}
    assert answers(moed.Client(server.tcp, **right))
    assert answers(moed.Client(server.unix, **right))
    for wrong in ({}, right | {"tls_ca": pem / "client.crt"}, right | {"tls_server_name": "other"}):
        with pytest.raises(UnreachableError, match="cannot reach"):
            route(moed.Client(server.tcp, **wrong))


def test_mutual_tls_checks_the_client(start_server, pem):
    server = start_server(*tls_flags(pem), f"--tls-client-ca={pem}/client.crt")
    trust = {"tls_ca": pem / "server.crt", "tls_server_name": "moed.test"}
    known = {"tls_cert": pem / "client.crt", "tls_key": pem / "client.key"}
    assert answers(moed.Client(server.tcp, **trust, **known))
    for wrong in ({}, {"tls_cert": pem / "server.crt", "tls_key": pem / "server.key"}):
        with pytest.raises(UnavailableError):
            route(moed.Client(server.tcp, **trust, **wrong))


def test_token_goes_with_every_kind_of_call_and_is_read_again(start_server, tmp_path):
    (tmp_path / "tokens").write_text("first\nsecond\n")
    server = start_server(f"--token-file={tmp_path}/tokens")
    with pytest.raises(AccessError, match="Bearer"):
        route(moed.Client(server.tcp))
    token = tmp_path / "token"
    token.write_text("old")
    client = moed.Client(server.tcp, token_file=token)
    with pytest.raises(AccessError) as refusal:
        route(client)
    assert refusal.value.code == "UNAUTHENTICATED"

    token.write_text("# rotated\nsecond\n", encoding="utf-8-sig", newline="\r\n")
    assert answers(client)
    with client.stream() as stream:
        assert route(stream).result().ids.tolist() == [[1, 3]]
    client.create_buffer(1).close()
    assert client.get_info()["buffers"]["buffers"] == 0


def test_bad_settings_are_named_at_once(pem, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "words").write_text("Bearer abc")
    (tmp_path / "huge").write_text("x" * ((4 << 20) + 1))
    (tmp_path / "cut").write_bytes((pem / "server.crt").read_bytes()[:200])
    for error, text, settings in [
        (FileNotFoundError, "missing", {"tls_ca": tmp_path / "missing"}),
        (ValueError, "cut: holds no whole PEM", {"tls_ca": tmp_path / "cut"}),
        (ValueError, "go together", {"tls_cert": pem / "client.crt"}),
        (ValueError, "empty: holds no token", {"token_file": tmp_path / "empty"}),
        (ValueError, "words: its first token is not one word", {"token_file": tmp_path / "words"}),
        (ValueError, "huge: is larger than 4 MiB", {"token_file": tmp_path / "huge"}),
        (ValueError, "huge: is larger than 4 MiB", {"tls_ca": tmp_path / "huge"}),
        (ValueError, "timeout: is 0", {"timeout": 0}),
        (ValueError, "address: is empty", {"address": " , "}),
    ]:
        with pytest.raises(error, match=text):
            moed.Client(**{"address": f"unix:{tmp_path}/socket", **settings})


def test_request_id_reaches_the_log(start_server):
    server = start_server("--log-level=debug")
    route(moed.Client(server.unix).with_options(request_id="batch-7"))
    assert "batch-7" in [line.get("request_id") for line in server.log()]


@pytest.mark.parametrize("transport", ["unix", "tcp"])
def test_reconnects_to_a_restarted_server_whose_buffers_are_gone(start_server, transport):
    server = start_server()
    client = moed.Client(getattr(server, transport))
    with client.create_buffer(1) as buffer, client.stream() as stream:
        stream.ping().result()
        server.stop(signal.SIGKILL)
        with pytest.raises(UnreachableError, match="cannot reach"):
            route(client)
        with pytest.raises(NotFoundError, match="its server is gone"):
            client.read(buffer.remote([1], "uint8"))
        assert isinstance(stream.ping().exception(), UnavailableError)

        server.start()
        assert answers(client)
        assert stream.ping().exception() is None
        with pytest.raises(NotFoundError):
            client.read(buffer.remote([1], "uint8"))


def test_waits_for_the_server_if_asked(start_server):
    server = start_server()
    server.stop()
    client = moed.Client(server.unix, wait_for_server=True)
    with pytest.raises(DeadlineExceededError, match="no answer within"):
        route(client.with_options(timeout=0.1))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(answers, client)
        server.start()
        assert waiting.result()


def test_frozen_server_times_out_and_cancels(start_server):
    server = start_server()
    client = moed.Client(server.unix)
    assert answers(client)
    server.freeze()
    with pytest.raises(DeadlineExceededError):
        route(client.with_options(timeout=0.1))
    with client.with_options(timeout=0.1).stream() as stream:
        first = stream.ping()
    assert isinstance(first.exception(), DeadlineExceededError)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(route(moed.AsyncClient(server.unix, timeout=None)), 0.1))


@pytest.mark.parametrize("counted", [False, True])
def test_interrupted_call_is_repeated_only_if_that_is_safe(start_server, counted):
    servers = start_server(), start_server()
    client = moed.AsyncClient([server.unix for server in servers])

    async def main():
        await route(client), await route(client)  # one connects to each
        servers[0].freeze()
        caller = client.with_options(load_counter="layer0" if counted else None)
        calls = [asyncio.ensure_future(route(caller)) for _ in servers]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.sleep(0.1)
        servers[0].stop(signal.SIGKILL)
        return await asyncio.gather(*calls, return_exceptions=True)

    failures = [each for each in asyncio.run(main()) if isinstance(each, Exception)]
    assert [type(each) for each in failures] == [UnavailableError] * counted


def test_restarting_each_of_three_servers_loses_no_call(start_server):
    servers = [start_server() for _ in range(3)]
    client = moed.Client(",".join(server.tcp for server in servers))
    stop = threading.Event()

    def call():
        while not stop.wait(0.001):
            assert answers(client)

    def has_served(server):
        return moed.Client(server.unix).get_info()["graphs"]["eager_runs"] > 0

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call) for _ in range(3)]
        try:
            for server in servers:
                eventually(lambda server=server: has_served(server))
                server.stop()
                server.start()
        finally:
            stop.set()
    assert [caller.exception() for caller in callers] == [None] * 3


def test_buffers_calls_find_their_server(start_server):
    servers = start_server(), start_server()
    client = moed.Client([server.unix for server in servers])
    for owner in (client, *(moed.Client(server.unix) for server in servers)):
        with owner.create_buffer(16) as buffer:
            logits = buffer.remote((1, 4), "float32")
            client.write(logits, LOGITS)
            for _ in servers:
                assert client.route(logits, moed.Router(1)).ids.tolist() == [[1]]


def test_grpc_balances_its_own_lists_which_take_no_buffers(start_server):
    servers = start_server(), start_server()
    client = moed.Client("ipv4:" + ",".join(server.tcp for server in servers))
    seen = set()
    eventually(lambda: seen.add(client.get_info()["server_id"]) or len(seen) == 2)
    with pytest.raises(ValueError, match="a buffer belongs to one"):
        client.create_buffer(1)
    client.close()
    with pytest.raises(ValueError, match="the client is closed"):
        route(client)
