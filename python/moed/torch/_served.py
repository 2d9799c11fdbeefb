"""A checkpoint's MoE layers on servers, for the engines that leave their experts there."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moed import _native

if TYPE_CHECKING:
    from moed.client import Client

# The settings of a config that a caller may change, since no MoE block reads them.
LOCAL_SETTING = re.compile(
    r"_.*|output_.*|return_dict|use_cache|.*dtype|quantization_config|transformers_version"
    r"|.*token_id|tie_word_embeddings|.*attention.*|.*rope.*|.*sliding_window.*"
    r"|max_position_embeddings|base_model_.._plan"
)
# Room in a message for all but the tensors' bytes.
_HEADER_BYTES = 1024
_POLL_SECONDS = 0.1

Infos = dict[str, dict[str, Any]]


class ServedLayer:
    """One layer on the servers. Copies of a model share it."""

    def __init__(
        self, client: "Client", fingerprint: str, described: dict[str, Any], most_bytes: int
    ) -> None:
        self.described = described  # as GetInfo's Layer
        self.index: int = described["index"]
        self.needs_choices: bool = described["needs_choices"]
        self._client = client
        self._fingerprint = fingerprint
        self._most_bytes = most_bytes

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, tensors: dict[str, Tensor], **options: Any) -> dict[str, Tensor]:
        """One call, unless the batch is too large for a message."""
        tokens, hidden = tensors["x"].shape
        choices = tensors["ids"].shape[1] if "ids" in tensors else self.described["top_k"]
        # A token in F32, and an I64 id and an F32 weight for each of its choices.
        most = max((self._most_bytes - _HEADER_BYTES) // (4 * hidden + 12 * choices), 1)
        if tokens <= most:
            arguments = {**tensors, **options}
            return self._client.forward(
                **arguments, layer=self.index, fingerprint=self._fingerprint
            ).as_dict()
        parts = [
            self({name: tensor[at : at + most] for name, tensor in tensors.items()}, **options)
            for at in range(0, tokens, most)
        ]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def __deepcopy__(self, memo: object) -> "ServedLayer":
        return self


def find_folder(checkpoint: str | os.PathLike[str], subfolder: str = "", **hub: Any) -> Path:
    """Downloads a hub name's config and weights. `hub` goes to `snapshot_download`."""
    name = os.fspath(checkpoint)
    if os.path.isdir(name):
        return Path(name, subfolder)
    if not isinstance(checkpoint, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FileNotFoundError(f"checkpoint: {name} is neither a folder nor a hub name")
    from huggingface_hub import snapshot_download

    patterns = [str(Path(subfolder, each)) for each in ("*.json", "model*.safetensors")]
    return Path(snapshot_download(name, allow_patterns=patterns, **hub), subfolder)


def served_layers(client: "Client", folder: Path, infos: Infos) -> dict[int, ServedLayer]:
    """Checks that the servers hold this very checkpoint, and each expert of each MoE layer."""
    checkpoint = _native.Checkpoint(os.fsencode(folder))
    fingerprint = checkpoint.fingerprint()
    described = {}
    served = {}
    for address, info in infos.items():
        if (model := info["model"]) is None:
            raise ValueError(f"servers: {address} was started without --model")
        # A server that quantizes its weights names the format after a hyphen.
        if model["fingerprint"].partition("-")[0] != fingerprint:
            raise ValueError(
                f"servers: {address} holds another checkpoint than {folder}: a "
                f"{model['type']} with fingerprint {model['fingerprint']}, not {fingerprint}"
            )
        served[model["fingerprint"]] = address
        described.update({layer["index"]: layer for layer in model["layers"]})
    if len(served) > 1:
        raise ValueError(f"servers: {' and '.join(served.values())} differ in --quantize")
    if missing := [index for index in checkpoint.moe_layers if index not in described]:
        raise ValueError(
            f"servers: none runs the MoE layers {missing}; those that answered are "
            + ", ".join(infos)
        )
    if gap := _first_gap(infos, described):
        raise ValueError(f"servers: {gap}")
    most_bytes = min(
        info["limits"][limit]
        for info in infos.values()
        for limit in ("max_message_bytes", "max_output_bytes")
    )
    return {
        index: ServedLayer(client, next(iter(served)), layer, most_bytes)
        for index, layer in described.items()
    }


def infos_once_loaded(client: "Client", layers: Iterable[int]) -> Infos:
    """Waits until servers that have read their weights cover the layers, or none is reading."""
    while True:
        infos = client.get_infos()
        models = {at: info for at, info in infos.items() if info["model"]}
        loaded = {at: info for at, info in models.items() if info["model"]["loaded"]}
        if len(loaded) == len(models) or not _first_gap(loaded, layers):
            return infos
        time.sleep(_POLL_SECONDS)


def shares_cpus_with_a_server(infos: Infos) -> bool:
    from moed.client._addresses import stays_on_host

    return any(stays_on_host(at) and info["device"]["name"] == "cpu" for at, info in infos.items())


def _first_gap(infos: Infos, layers: Iterable[int]) -> str:
    from moed.client._holdings import Holding, UncoveredError, split_of

    holdings = {address: Holding.from_info(info) for address, info in infos.items()}
    try:
        for layer in layers:
            split_of(layer, holdings)
    except UncoveredError as uncovered:
        return str(uncovered)
    return ""
