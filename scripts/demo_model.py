"""Generates text with a model's experts on a moed server, and in plain transformers.

`scripts/demo --model=...` runs this. Alone it needs the moed package, PyTorch, transformers and
the server's program; given a folder, it needs no network. Other arguments go to the server.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import moed
from moed.client import UnavailableError

RUNS = 5


@dataclass
class Generated:
    text: str
    tokens_per_second: float
    weight_bytes: int


class Clock:
    """A streamer for `generate`, which gives it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]

    def tokens_per_second(self) -> float:
        """After the first token, whose time goes to the prompt."""
        return (len(self.times) - 1) / (self.times[-1] - self.times[0])


@functools.cache
def load(folder: str, dtype: str, device: str, address: str | None) -> Any:
    import transformers

    import moed.torch

    transformers.logging.disable_progress_bar()
    if address is None:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    return moed.torch.load_remote(folder, address, dtype=dtype).to(device)


@functools.cache
def load_tokenizer(folder: str) -> Any:
    """None for a checkpoint that has none."""
    import transformers

    if not Path(folder, "tokenizer.json").exists():
        return None
    return transformers.AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False)


def generate(flags: argparse.Namespace, device: str, address: str | None) -> Generated:
    import torch

    model = load(flags.model, flags.dtype, device, address)
    tokenizer = load_tokenizer(flags.model)
    ids = tokenizer(flags.prompt).input_ids if tokenizer else [*range(3, 12)]
    prompt = torch.tensor([ids], device=device)
    clock = Clock()
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=flags.tokens,
        max_new_tokens=flags.tokens,
        do_sample=False,
        streamer=clock,
    )[0].tolist()
    return Generated(
        text=tokenizer.decode(tokens) if tokenizer else f"token ids {tokens}",
        tokens_per_second=clock.tokens_per_second(),
        weight_bytes=sum(tensor.nbytes for tensor in model.parameters()),
    )


def compare(flags: argparse.Namespace, info: dict[str, Any], address: str) -> None:
    """Each way has its own process. They take turns, so that a busy machine slows them alike."""
    spawn = multiprocessing.get_context("spawn")
    device = info["device"]["name"]
    with ProcessPoolExecutor(1, spawn) as remote, ProcessPoolExecutor(1, spawn) as plain:
        ways: dict[str, Callable[[], Generated]] = {
            "through moed": lambda: remote.submit(generate, flags, device, address).result(),
            "plain transformers": lambda: plain.submit(generate, flags, device, None).result(),
        }
        for name, way in ways.items():
            say(f"Generating: {name}")
            print(way().text)
        say(f"{flags.tokens} tokens in {flags.dtype} on {info['device']['description']}")
        runs = [{name: way() for name, way in ways.items()} for _ in range(RUNS)]
    print(f"{'':20}{'tokens a second':>16}{'weights in the process':>25}")
    for name in ways:
        speed = statistics.median(run[name].tokens_per_second for run in runs)
        print(f"{name:20}{speed:16.1f}{runs[0][name].weight_bytes / 1e6:22.0f} MB", flush=True)


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Gives the server's address and its info, once its weights are in."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/moed.sock"
        with subprocess.Popen([*command, f"--listen={address}"]) as server:
            try:
                yield address, wait_until_loaded(server, address)
            finally:
                server.terminate()


def wait_until_loaded(server: subprocess.Popen[bytes], address: str) -> dict[str, Any]:
    with moed.Client(address) as client:
        while server.poll() is None:
            with contextlib.suppress(UnavailableError):
                if (info := client.get_info())["model"]["loaded"]:
                    return info
            time.sleep(0.1)
    sys.exit("error: the server did not start")


def download(name: str) -> str:
    import huggingface_hub

    say(f"Fetching {name}")
    try:
        patterns = ["*.json", "model*.safetensors"]
        return str(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        sys.exit(f"error: --model: {name} is no folder, and the hub does not give it: {error}")


def say(heading: str) -> None:
    print(f"\n== {heading}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True, help="a checkpoint's folder, or a hub name")
    parser.add_argument("--server", default="build/moed", help="the server's program")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--prompt", default="The three primary colours of light are")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    flags, server_flags = parser.parse_known_args()
    if flags.tokens < 2:
        parser.error("--tokens: expected 2 or more")
    if not os.path.isdir(flags.model):
        flags.model = download(flags.model)

    say("Starting moed")
    with serving([flags.server, f"--model={flags.model}", *server_flags]) as (address, info):
        compare(flags, info, address)


if __name__ == "__main__":
    main()
