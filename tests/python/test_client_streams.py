"""A stream's answers arrive however they are waited for, and reach the right calls."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from served import eventually

import moed
from moed.client import UnavailableError

pytest_plugins = ["client_fixtures"]

ROWS = np.zeros((1, 1), np.int32)


def echo(caller, number):
    return caller.unpermute(np.float32([[number]]), ROWS)


def by_callback(future):
    called = threading.Event()
    future.add_done_callback(lambda _: called.set())
    assert called.wait(30)


WAYS_TO_WAIT = [
    lambda future: future.result(),
    lambda future: future.result(30),
    lambda future: future.exception(),
    lambda future: wait([future], 30),
    lambda future: eventually(future.done),
    by_callback,
]


def test_any_way_to_wait_may_follow_any_other(client):
    with client.stream() as stream:
        ways = [way for a in WAYS_TO_WAIT for b in WAYS_TO_WAIT for way in (a, a, b)]
        for number, way in enumerate(ways):
            way(future := echo(stream, number))
            assert future.done()
            assert future.result().x == number


def test_an_answer_that_nobody_asks_about_is_read_in_time(client):
    out = np.zeros((1, 1), np.float32)
    with client.stream() as stream:
        assert echo(stream, 1).result().x == 1
        stream.unpermute(np.float32([[2]]), ROWS, out={"x": out})
        eventually(lambda: out == 2)


def test_threads_may_share_a_stream(client):
    def call(number):
        futures = [echo(stream, number + i / 4) for i in range(1 + number % 3)]
        WAYS_TO_WAIT[number % 4](futures[-1])
        return [future.result().x.item() - number for future in futures]

    with client.stream() as stream, ThreadPoolExecutor(4) as threads:
        for offsets in threads.map(call, range(400)):
            assert offsets == [0, 0.25, 0.5][: len(offsets)]


def test_an_interrupted_wait_ends_the_stream_and_mixes_no_answers(start_server):
    server = start_server()
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with moed.Client(server.unix).stream() as stream:
        assert echo(stream, 1).result().x == 1
        server.freeze()
        threading.Timer(0.3, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(KeyboardInterrupt):
            (interrupted := echo(stream, 2)).result()
        signal.signal(signal.SIGUSR1, previous)
        server.process.send_signal(signal.SIGCONT)
        # It goes on if the stream's own thread happened to be the reader.
        failure = interrupted.exception()
        assert isinstance(failure, UnavailableError) or interrupted.result().x == 2
        assert echo(stream, 3).result().x == 3


def test_an_idle_stream_notices_that_its_server_has_gone(start_server):
    server = start_server()
    before = set(threading.enumerate())
    with moed.Client(server.unix).stream() as stream:
        for number in range(3):
            assert echo(stream, number).result().x == number
        own = [t for t in set(threading.enumerate()) - before if t.name.startswith("moed-stream")]
        server.stop(signal.SIGKILL)
        eventually(lambda: own and not any(thread.is_alive() for thread in own))
        server.start()
        assert echo(stream, 3).result().x == 3


def test_answers_of_one_size_may_differ_in_form(client):
    """The rows in use vary from call to call, and the elements look like the bytes around them."""
    random = np.random.default_rng(0)
    with client.stream() as stream:
        for _ in range(200):
            x = random.integers(0, 27, (2, random.integers(1, 3)), np.uint8)
            given = x, random.integers(-1, 2, (2, 1), np.int32), moed.Layout(2)
            want = ["y", "counts"][: random.integers(1, 3)]
            streamed, alone = (each.permute(*given, want=want) for each in (stream, client))
            np.testing.assert_equal(streamed.result().as_dict(), alone.as_dict())


def test_a_call_like_an_earlier_one_shares_nothing_with_it(client):
    y = np.float32([[1, 2]])
    first = client.unpermute(y, ROWS).x
    assert client.unpermute(y + 1, ROWS).x.tolist() == [[2, 3]]
    assert first.tolist() == [[1, 2]]
    assert client.unpermute(y.astype(np.float16), ROWS).x.dtype == np.float16
    assert client.unpermute(y.T, ROWS).x.tolist() == [[1]]
    assert client.unpermute(np.float32([[1, 0, 2, 0]])[:, ::2], ROWS).x.tolist() == [[1, 2]]
    for _ in range(2):
        assert client.unpermute(y, ROWS.astype(np.int8)).x.tolist() == [[1, 2]]

    tensor, rows = torch.tensor(y), torch.tensor(ROWS)
    assert isinstance(client.unpermute(tensor, rows).x, torch.Tensor)
    with pytest.raises(ValueError, match="requires grad"):
        client.unpermute(tensor.requires_grad_(), rows)
    for values in ([1, 2], [3, 4]):
        parameter = torch.nn.Parameter(torch.tensor([values]).float(), requires_grad=False)
        assert client.unpermute(parameter, rows).x.tolist() == [values]
