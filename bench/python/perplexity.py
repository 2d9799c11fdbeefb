"""Measures what `--quantize` costs in a model's perplexity, with its experts on a CPU server.

    perplexity.py --model=ibm-granite/granite-3.1-1b-a400m-instruct --text=FILE

The text is cut into pieces of 512 tokens, each scored by itself. The model runs in BF16.
"""

import argparse
import math
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

import moed
import moed.torch

CONTEXT = 512


def mean_loss(flags: argparse.Namespace, pieces: torch.Tensor, more_flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/socket"
        command = [flags.server, "--device=cpu", f"--listen={address}", f"--model={flags.model}"]
        with subprocess.Popen([*command, "--drain-seconds=0", *more_flags]) as server:
            try:
                client = moed.Client(address, wait_for_server=True)
                model = moed.torch.load_remote(flags.model, client, dtype="bfloat16")
                losses = [model(piece, labels=piece).loss.item() for piece in pieces.split(1)]
            finally:
                server.terminate()
    return float(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--pieces", type=int, default=64)
    parser.add_argument("--server", default="build/moed")
    flags = parser.parse_args()

    tokens = transformers.AutoTokenizer.from_pretrained(flags.model)(
        flags.text.read_text()
    ).input_ids
    count = min(flags.pieces, len(tokens) // CONTEXT)
    if count == 0:
        parser.error(f"--text: has {len(tokens)} tokens; expected {CONTEXT} or more")
    pieces = torch.tensor(tokens[: count * CONTEXT]).view(count, CONTEXT)
    for more_flags in ([], ["--quantize=fp8"], ["--quantize=int4"]):
        perplexity = math.exp(mean_loss(flags, pieces, more_flags))
        print(f"{' '.join(more_flags) or 'as stored':16}{perplexity:.3f}", flush=True)


if __name__ == "__main__":
    main()
