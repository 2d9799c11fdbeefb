"""One token through each layer of a model: in this process, by unary calls and on a stream.

The ways take turns, so that a busy machine slows them alike. Start `moed --model=MODEL` first.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import moed

ROUNDS = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="the one that the server holds")
    parser.add_argument("--server", default="127.0.0.1:50051")
    flags = parser.parse_args()

    client = moed.Client(flags.server, wait_for_server=True)
    stream, info = client.stream(), client.get_info()
    device = info["device"]["name"]
    indices = [layer["index"] for layer in info["model"]["layers"]]
    layers = {index: moed.load_layer(flags.model, index, device) for index in indices}
    torch.manual_seed(0)
    width = layers[indices[0]].hidden_size
    tokens = torch.randn(ROUNDS, 1, width).to(device, torch.bfloat16)

    ways: dict[str, Callable[[torch.Tensor, int], moed.ForwardResult[torch.Tensor]]] = {
        "in this process": lambda x, index: layers[index](x),
        "unary": lambda x, index: client.forward(x, layer=index),
        "stream": lambda x, index: stream.forward(x, layer=index).result(),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for x in tokens:
        for name, way in ways.items():
            for index in indices:
                start = time.perf_counter()
                way(x, index).x.cpu()  # waits for a GPU
                seconds[name].append(time.perf_counter() - start)
    print(f"{info['device']['description']}, median µs for a layer")
    for name, times in seconds.items():
        print(f"{name:16}{statistics.median(times) * 1e6:8.0f}")


if __name__ == "__main__":
    main()
