"""Times a placement from one text's load against one by index, on another text.

    placement.py record --model=GRANITE --text=FILE --out=CHOICES      once for each text
    placement.py replay --learn=CHOICES --test=CHOICES

`record` needs transformers and a Granite MoE model. `replay` runs the recorded choices on seeded
weights of the same shapes, with a quarter of the experts on a GPU and the rest on the CPU.
"""

import argparse
import contextlib
import json
import statistics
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
def serve(flags: argparse.Namespace, folder: Path, name: str, *more: str) -> Iterator[str]:
    address = f"unix:{folder / name}.sock"
    command = [flags.programs / "moed", f"--model={folder}", f"--listen={address}", *more]
    with subprocess.Popen([*command, "--log-level=error", "--drain-seconds=0"]) as server:
        try:
            client = moed.Client(address, wait_for_server=True)
            while not client.get_info()["model"]["loaded"]:
                time.sleep(0.05)
            yield address
        finally:
            server.terminate()


@contextlib.contextmanager
def serve_shards(flags: argparse.Namespace, folder: Path, placement: Path) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        addresses = []
        for shard, device in enumerate([flags.fast_device, "cpu"]):
            more = f"--shard={shard}/2", f"--device={device}", f"--placement={placement}"
            name = f"{placement.stem}-{shard}"
            addresses.append(stack.enter_context(serve(flags, folder, name, *more)))
        yield ",".join(addresses)


def write_placement_by_index(flags: argparse.Namespace, folder: Path, path: Path) -> None:
    with serve(flags, folder, "whole", "--device=cpu", "--layers=0-0") as address:
        model = moed.Client(address).get_info()["model"]
    ids = [*range(model["layers"][0]["num_experts"])]
    layer = {"num_experts": len(ids), "shards": [ids[: len(ids) // 4], ids[len(ids) // 4 :]]}
    layers = [{"index": index, **layer} for index in model["moe_layers"]]
    header = {"format": "moed-placement", "version": 1, "fingerprint": model["fingerprint"]}
    path.write_text(json.dumps({**header, "layers": layers}))


def walk(client: moed.Client, x: torch.Tensor, ids: torch.Tensor) -> float:
    """Runs the tokens through all layers, and gives the µs that one takes."""
    weights = torch.full(ids.shape[1:], 1 / ids.shape[2])
    start = time.perf_counter()
    for layer, chosen in enumerate(ids):
        client.forward(x, chosen, weights, layer=layer)
    return (time.perf_counter() - start) * 1e6 / len(ids)


def compare(clients: list[moed.Client], ids: torch.Tensor, hidden: int, seconds: float) -> None:
    print("Median µs for a layer: by index / placed = gain")
    for tokens in (1, 4, 16, 128):
        x = torch.randn(tokens, hidden).bfloat16()
        times: list[list[float]] = [[] for _ in clients]
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            # Tokens from all over the text, as the sequences of one batch are.
            batch = ids[:, torch.randperm(ids.shape[1])[:tokens]].contiguous()
            for client, own in zip(clients, times, strict=True):
                own.append(walk(client, x, batch))
        old, new = map(statistics.median, times)
        print(f"T {tokens:3}: {old:6.0f} / {new:6.0f} = {old / new:.2f} ({len(times[0])} batches)")


def replay(flags: argparse.Namespace) -> None:
    torch.manual_seed(0)
    with safetensors.safe_open(flags.learn, "pt") as file:
        config, learned = json.loads(file.metadata()["config"]), file.get_tensor("ids").int()
    tested = safetensors.torch.load_file(flags.test)["ids"].int()
    hidden = config["hidden_size"]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        by_index, by_load = folder / "index.json", folder / "load.json"
        write_seeded_checkpoint(config, folder)
        torch.set_num_threads(1)  # its idle threads would spin on the CPU server's cores
        write_placement_by_index(flags, folder, by_index)
        first = stack.enter_context(serve_shards(flags, folder, by_index))
        clients = [moed.Client(first)]
        walk(clients[0], torch.randn(learned.shape[1], hidden).bfloat16(), learned)
        place = [flags.programs / "moectl", "place", f"--server={first}", "--speeds=20,1"]
        subprocess.run([*place, f"--out={by_load}"], check=True)
        second = stack.enter_context(serve_shards(flags, folder, by_load))
        clients.append(moed.Client(second))

        for path, client in zip([by_index, by_load], clients, strict=True):
            walk(client, torch.randn(16, hidden).bfloat16(), tested[:, :16].contiguous())
            fast = [layer["shards"][0] for layer in json.loads(path.read_text())["layers"]]
            hits = [torch.isin(*each) for each in zip(tested, map(torch.tensor, fast), strict=True)]
            share = torch.stack(hits).float().mean()
            print(f"By {path.stem}, shard 0 gets {share:.1%} of the other text's choices")
        compare(clients, tested, hidden, flags.seconds)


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
    replaying.add_argument("--programs", default="build", type=Path, help="has moed and moectl")
    replaying.add_argument("--fast-device", default="cuda:0")
    replaying.add_argument("--seconds", default=4, type=float, help="for each batch size")
    replaying.set_defaults(run=replay)
    flags = parser.parse_args()
    flags.run(flags)


if __name__ == "__main__":
    main()
