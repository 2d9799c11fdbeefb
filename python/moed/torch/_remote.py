"""Loads a transformers model whose experts are on moed servers."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from moed.torch._openmp import let_threads_sleep
from moed.torch._remote_blocks import Remote, RemoteBlock, replace_blocks
from moed.torch._served import (
    LOCAL_SETTING,
    ServedLayer,
    find_folder,
    infos_once_loaded,
    served_layers,
    shares_cpus_with_a_server,
)

if TYPE_CHECKING:
    from moed.client import Client

_HUB_ARGUMENTS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
# These would load other weights than the servers', or spread the experts over ranks.
_REFUSED_ARGUMENTS = ("variant", "gguf_file", "distributed_config", "tp_plan", "tp_size")


def load_remote(
    checkpoint: str | os.PathLike[str],
    servers: "str | Sequence[str] | Client",
    **from_pretrained_arguments: Any,
) -> Any:
    """A transformers model for inference, whose MoE blocks call `moed --model` servers.

    `checkpoint` is a folder or a hub name. The servers must hold that same checkpoint, and every
    expert among them. The experts' weights are neither loaded nor allocated here.
    """
    from moed.client import Client  # not on import, so that the local ops do not load gRPC

    arguments = from_pretrained_arguments
    for name in _REFUSED_ARGUMENTS:
        if arguments.get(name) is not None:
            raise ValueError(f"{name}: cannot go with experts that are on servers")
    client = servers if isinstance(servers, Client) else Client(servers)
    hub = {name: arguments.pop(name) for name in _HUB_ARGUMENTS if name in arguments}
    folder = find_folder(checkpoint, arguments.pop("subfolder", None) or "", **hub)
    layers = served_layers(client, folder, client.get_infos())

    settings = json.loads((folder / "config.json").read_bytes())
    if (settings.get("quantization_config") or {}).get("quant_method") == "mxfp4":
        import transformers

        # Only experts are stored in MXFP4, so this leaves nothing to dequantize, and spares the
        # packages that transformers would ask for.
        arguments.setdefault("quantization_config", transformers.Mxfp4Config(dequantize=True))
    model_class = _without_experts(_model_class(settings), folder, layers)
    loaded = model_class.from_pretrained(folder, **arguments)
    model = loaded[0] if arguments.get("output_loading_info") else loaded
    # A call that needs a gradient is refused, and this lets a plain call work outside `no_grad`.
    model.requires_grad_(False)
    if shares_cpus_with_a_server(infos_once_loaded(client, layers)):
        let_threads_sleep(model)
    return loaded


def _model_class(settings: dict[str, Any]) -> Any:
    import transformers

    for name in settings.get("architectures") or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    model_type = settings.get("model_type")
    if model_type in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[model_type]
        if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    raise ValueError(f"checkpoint: transformers has no class of its own for {model_type}")


def _without_experts(base: Any, folder: Path, layers: dict[int, ServedLayer]) -> Any:
    """A subclass that drops its experts as it is built.

    from_pretrained builds on the meta device, and then reads only the tensors that have a place.
    """

    def build(self: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        _refuse_changes(base.config_class.from_pretrained(folder).to_dict(), config.to_dict())
        base.__init__(self, config, *arguments, **keywords)
        keep_routers = getattr(config.get_text_config(), "output_router_logits", False)
        paths = replace_blocks(self, layers, keep_routers)
        tails = (path.removeprefix(f"{self.base_model_prefix}.") for path in paths)
        self._keys_to_ignore_on_load_unexpected |= {rf"(^|\.){re.escape(t)}\." for t in tails}
        if any(isinstance(module, RemoteBlock) for module in self.modules()):
            self.base_model.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)

    def set_submodule(self: Any, target: str, module: nn.Module, strict: bool = False) -> None:
        # A quantizer puts its own experts in place of any module named `experts`.
        is_remote = isinstance(dict(self.named_modules()).get(target), Remote)
        if not (is_remote and any(tensor.is_meta for tensor in module.parameters())):
            base.set_submodule(self, target, module, strict)

    def save_pretrained(self: Any, *arguments: Any, **keywords: Any) -> None:
        raise ValueError("this model's experts are on servers, so a saved copy would lack them")

    members = {
        "__init__": build,
        "set_submodule": set_submodule,
        "save_pretrained": save_pretrained,
        "_can_compile_fullgraph": False,
        # transformers finds a class's conversions and abilities by its name and module.
        "__module__": base.__module__,
    }
    return type(base.__name__, (base,), members)


def _refuse_changes(saved: dict[str, Any], given: dict[str, Any]) -> None:
    for name in sorted(saved.keys() | given.keys(), key=str):
        before, after = saved.get(name), given.get(name)
        if LOCAL_SETTING.fullmatch(str(name)) or repr(before) == repr(after):
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            _refuse_changes(before, after)
        else:
            raise ValueError(
                f"{name}: is {after!r}, but the servers follow the checkpoint's {before!r}"
            )


def _refuse_router_logits(model: Any, arguments: object, keywords: dict[str, Any]) -> None:
    if keywords.get("output_router_logits") or getattr(model.config, "output_router_logits", False):
        raise ValueError(
            "output_router_logits: the routers run on the servers; give load_remote "
            "output_router_logits=True to keep them here"
        )
