"""Times a placement from one text's load against one by index, on another text.

    placement.py record --model=GRANITE --text=FILE --out=CHOICES      once for each text
    placement.py replay --learn=CHOICES --test=CHOICES

`record` needs transformers and a Granite MoE model. `replay` runs the recorded choices on seeded
weights of the same shapes, with a quarter of the experts on a GPU and the rest on the CPU. The
C++ client makes the timed calls, because Python's own time would hide a small layer's.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

import moed

CONTEXT = 512


def record(flags: argparse.Namespace) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    text = tokenizer(flags.text.read_text(), return_tensors="pt").input_ids[:, : flags.tokens]
    top_k, chosen = model.config.num_experts_per_tok, []
    with torch.inference_mode():
        for piece in text.split(CONTEXT, dim=1):
            logits = model(piece, output_router_logits=True, logits_to_keep=1).router_logits
            chosen.append(torch.stack(logits).topk(top_k).indices.to(torch.uint8))
    metadata = {"config": model.config.to_json_string()}
    safetensors.torch.save_file({"ids": torch.cat(chosen, dim=1)}, flags.out, metadata)


def write_seeded_checkpoint(config: dict[str, Any], folder: Path) -> None:
    experts, hidden = config["num_local_experts"], config["hidden_size"]
    shapes = {
        "input_linear": (experts, 2 * config["intermediate_size"], hidden),
        "output_linear": (experts, hidden, config["intermediate_size"]),
        "router.layer": (experts, hidden),
    }
    # The layers have equal values, but a server keeps each in memory of its own.
    values = {name: (torch.randn(shape) / 32).bfloat16() for name, shape in shapes.items()}
    tensors = {
        f"model.layers.{layer}.block_sparse_moe.{name}.weight": tensor.clone()
        for layer in range(config["num_hidden_layers"])
        for name, tensor in values.items()
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def serve(flags: argparse.Namespace, folder: Path, *more: str) -> Iterator[str]:
    address = f"unix:{tempfile.mkdtemp(dir=folder)}/socket"
    command = [flags.programs / "moed", f"--model={folder}", f"--listen={address}", *more]
    with subprocess.Popen([*command, "--log-level=error", "--drain-seconds=0"]) as server:
        try:
            client = moed.Client(address, wait_for_server=True)
            while not client.get_info()["model"]["loaded"]:
                time.sleep(0.05)
            yield address
        finally:
            server.terminate()


def write_placement_by_index(flags: argparse.Namespace, folder: Path, path: Path) -> None:
    with serve(flags, folder, "--device=cpu", "--layers=0-0") as address:
        model = moed.Client(address).get_info()["model"]
    ids = [*range(model["layers"][0]["num_experts"])]
    layer = {"num_experts": len(ids), "shards": [ids[: len(ids) // 4], ids[len(ids) // 4 :]]}
    layers = [{"index": index, **layer} for index in model["moe_layers"]]
    header = {"format": "moed-placement", "version": 1, "fingerprint": model["fingerprint"]}
    path.write_text(json.dumps({**header, "layers": layers}))


def send_load(servers: str, ids: torch.Tensor, hidden: int) -> None:
    client, weights = moed.Client(servers), torch.ones(ids.shape[1:])
    x = torch.randn(ids.shape[1], hidden).bfloat16()
    for layer, chosen in enumerate(ids):
        client.forward(x, chosen.int(), weights, layer=layer)


def share_of_first_shard(placement: Path, ids: torch.Tensor) -> float:
    held = [layer["shards"][0] for layer in json.loads(placement.read_text())["layers"]]
    hits = [torch.isin(row, torch.tensor(own)) for row, own in zip(ids, held, strict=True)]
    return torch.stack(hits).float().mean().item()


def replay(flags: argparse.Namespace) -> None:
    torch.manual_seed(0)
    with safetensors.safe_open(flags.learn, "pt") as file:
        config, learned = json.loads(file.metadata()["config"]), file.get_tensor("ids")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        by_index, by_load = folder / "index.json", folder / "load.json"

        @functools.cache
        def shard(placement: Path, number: int, *more: str) -> str:
            own = f"--placement={placement}", f"--shard={number}/2"
            return stack.enter_context(serve(flags, folder, *own, *more))

        def pool(placement: Path, threads: int) -> str:
            fast = shard(placement, 0, f"--device={flags.fast_device}")
            return f"{fast},{shard(placement, 1, '--device=cpu', f'--threads={threads}')}"

        write_seeded_checkpoint(config, folder)
        write_placement_by_index(flags, folder, by_index)
        first = pool(by_index, flags.threads[0])
        send_load(first, learned, config["hidden_size"])
        place = [flags.programs / "moectl", "place", f"--server={first}", "--speeds=20,1"]
        subprocess.run([*place, f"--out={by_load}"], check=True)

        tested = safetensors.torch.load_file(flags.test)["ids"]
        for path in by_index, by_load:
            share = share_of_first_shard(path, tested)
            print(f"By {path.stem}, shard 0 gets {share:.1%} of the other text's choices")
        for threads in flags.threads:
            pools = [pool(by_index, threads), pool(by_load, threads)]
            print(
                f"{threads} CPU threads. Median µs a layer (on the slower shard), by index | load"
            )
            for tokens in flags.batches:
                timing = [flags.programs / "moed_replay_choices", f"--choices={flags.test}"]
                timing += [f"--tokens={tokens}", f"--time={flags.seconds}s"]
                subprocess.run([*timing, *pools], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record")
    recording.add_argument("--model", required=True)
    recording.add_argument("--text", required=True, type=Path)
    recording.add_argument("--tokens", default=2048, type=int)
    recording.add_argument("--out", required=True)
    recording.set_defaults(run=record)
    replaying = commands.add_parser("replay")
    replaying.add_argument("--learn", required=True, help="the choices to place by")
    replaying.add_argument("--test", required=True, help="the choices to time")
    replaying.add_argument("--programs", default="build", type=Path, help="the build folder")
    replaying.add_argument("--fast-device", default="cuda:0")
    replaying.add_argument(
        "--threads", nargs="+", default=[os.cpu_count()], type=int, help="of the CPU's shard"
    )
    replaying.add_argument("--batches", nargs="+", default=[1, 4, 16, 128, 1024], type=int)
    replaying.add_argument("--seconds", default=2, type=float, help="for each batch size")
    replaying.set_defaults(run=replay)
    flags = parser.parse_args()
    flags.run(flags)


if __name__ == "__main__":
    main()
