"""The settings that the plug-in changes, refuses and reads."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from moed._native import __version__
from moed.torch._served import LOCAL_SETTING

if TYPE_CHECKING:
    from moed.client import Client

LOAD_FORMAT = "moed"


def adapt(config: Any, no_graphs: object) -> None:
    """Takes a VllmConfig whose defaults are not yet filled in, and CUDAGraphMode.NONE."""
    if config.model_config is None or config.model_config.runner_type == "draft":
        return
    for flag, reason in _conflicts(config, no_graphs):
        raise ValueError(f"{flag}: cannot go with MOED_SERVERS, since {reason}")
    config.load_config.load_format = LOAD_FORMAT
    config.compilation_config.cudagraph_mode = no_graphs
    # This is part of the key of vLLM's compile cache, which must not give us a graph that was
    # traced through local experts.
    config.additional_config = {**config.additional_config, "moed": __version__}


def _conflicts(config: Any, no_graphs: object) -> Iterator[tuple[str, str]]:
    model, parallel = config.model_config, config.parallel_config
    if config.compilation_config.cudagraph_mode not in (None, no_graphs):
        yield "cudagraph_mode", "a CUDA graph cannot hold a call to a server"
    if config.load_config.load_format not in ("auto", "hf", "safetensors", LOAD_FORMAT):
        yield "--load-format", "only plain safetensors can be compared with the servers' weights"
    if config.lora_config is not None:
        yield "--enable-lora", "the servers' experts would lack the adapters"
    if config.weight_transfer_config is not None:
        yield "--weight-transfer-config", "the servers' experts would keep their old weights"
    if parallel.enable_expert_parallel or parallel.enable_eplb:
        yield "--enable-expert-parallel", "no rank holds experts; split them with moed's --shard"
    if parallel.data_parallel_size > 1:
        yield (
            "--data-parallel-size",
            "its ranks exchange all their tokens in each MoE layer; start several vLLM servers "
            "with the same MOED_SERVERS",
        )
    if parallel.prefill_context_parallel_size > 1:
        yield "--prefill-context-parallel-size", "its ranks exchange all their tokens in each layer"
    follows = "the servers follow the checkpoint's own config"
    if model.hf_config_path not in (None, model.model):
        yield "--hf-config-path", follows
    if callable(model.hf_overrides):
        yield "--hf-overrides", follows
    else:
        for name in _settings_for_servers(model.hf_overrides):
            yield f"--hf-overrides with {name}", follows


def _settings_for_servers(overrides: Mapping[str, Any]) -> Iterator[str]:
    for name, value in overrides.items():
        if name in ("text_config", "llm_config") and isinstance(value, Mapping):
            yield from _settings_for_servers(value)
        elif not LOCAL_SETTING.fullmatch(name):
            yield name


def client_from_environment() -> "Client":
    from moed.client import Client

    try:
        options = json.loads(os.environ.get("MOED_CLIENT_OPTIONS", "").strip() or "{}")
        # A failed call ends vLLM's engine, so by default a call outlasts a server's restart.
        return Client(os.environ["MOED_SERVERS"], **{"wait_for_server": True, **options})
    except (json.JSONDecodeError, TypeError) as error:
        raise ValueError(
            f"MOED_CLIENT_OPTIONS: expected a JSON object of moed.Client's arguments: {error}"
        ) from None
