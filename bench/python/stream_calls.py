"""What the Python client adds to a small call on a stream. Start `moed` first.

Bare grpcio sends the same server an empty message, and then the very bytes that the client sends,
without making or reading a message. The ways take turns, so that a busy machine slows them alike.
"""

import argparse
import queue
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import ml_dtypes
import numpy as np

import moed
from moed.client._api import message_type

ROUNDS = 40
CALLS_IN_A_TURN = 100
WIDTH = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    flags = parser.parse_args()

    y, slot_rows = np.ones((1, WIDTH), ml_dtypes.bfloat16), np.zeros((1, 1), np.int32)
    unpermute = {
        "y": {"dtype": "DTYPE_BF16", "shape": y.shape, "data": y.tobytes()},
        "slot_rows": {"dtype": "DTYPE_I32", "shape": slot_rows.shape, "data": slot_rows.tobytes()},
    }
    request = message_type("ExchangeRequest")(unpermute=unpermute).SerializeToString()

    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    channel = grpc.insecure_channel(flags.server)
    exchange: Any = channel.stream_stream("/moed.v1.Moe/Exchange")
    answers: Iterator[bytes] = exchange(iter(requests.get, None))

    def bare(message: bytes) -> bytes:
        requests.put(message)
        return next(answers)

    assert y.tobytes() in bare(request)
    stream = moed.Client(flags.server).stream()
    ways: dict[str, Callable[[], object]] = {
        "bare grpcio, empty": lambda: bare(b""),
        "bare grpcio, Unpermute": lambda: bare(request),
        "moed, empty": lambda: stream.ping().result(),
        "moed, Unpermute": lambda: stream.unpermute(y, slot_rows).result(),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            for _ in range(CALLS_IN_A_TURN):
                start = time.perf_counter()
                way()
                seconds[name].append(time.perf_counter() - start)
    stream.close()
    requests.put(None)
    assert not [*answers]  # grpcio can hang at exit while a stream is ending
    print(f"Median µs for a call. Unpermute takes and gives 1 x {WIDTH} BF16 values.")
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:24}{median * 1e6:8.0f}{median / medians['bare grpcio, empty']:8.2f} times")


if __name__ == "__main__":
    main()
