"""Generates text with a model's experts on a moed server, and then in plain transformers.

`scripts/demo --model=...` runs this. Alone it needs the moed package, PyTorch, transformers and
the server's program; given a folder, it needs no network. Other arguments go to the server.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import moed
from moed.client import UnavailableError

RUNS = 3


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


def generate(flags: argparse.Namespace, device: str, address: str | None) -> Generated:
    import torch
    import transformers

    import moed.torch

    transformers.logging.disable_progress_bar()
    if address is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=flags.dtype)
    else:
        model = moed.torch.load_remote(flags.model, address, dtype=flags.dtype)
    model.to(device)

    tokenizer = None
    if Path(flags.model, "tokenizer.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            flags.model, clean_up_tokenization_spaces=False
        )
    ids = tokenizer(flags.prompt).input_ids if tokenizer else [*range(3, 12)]
    prompt = torch.tensor([ids], device=device)
    speeds = []
    for count in (2, *[flags.tokens] * RUNS):
        clock = Clock()
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            streamer=clock,
        )[0].tolist()
        speeds.append(clock.tokens_per_second())
    return Generated(
        text=tokenizer.decode(tokens) if tokenizer else f"token ids {tokens}",
        tokens_per_second=statistics.median(speeds[1:]),  # the first run warms up
        weight_bytes=sum(tensor.nbytes for tensor in model.parameters()),
    )


def generate_in_new_process(*arguments: Any) -> Generated:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        generated = process.submit(generate, *arguments).result()
    print(generated.text)
    return generated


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
        device = info["device"]["name"]
        say("Generating in a process that holds no expert weights")
        remote = generate_in_new_process(flags, device, address)
    say("Generating in plain transformers")
    plain = generate_in_new_process(flags, device, None)

    say(f"{flags.tokens} tokens in {flags.dtype} on {info['device']['description']}")
    print(f"{'':20}{'tokens a second':>16}{'weights in the process':>25}")
    for name, each in (("through moed", remote), ("plain transformers", plain)):
        print(f"{name:20}{each.tokens_per_second:16.1f}{each.weight_bytes / 1e6:22.0f} MB")


if __name__ == "__main__":
    main()
