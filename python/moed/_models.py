"""From a Hugging Face config to the options of a model's MoE layers. See docs/routers.md."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from moed import _native
from moed._options import Layout, Router


class _Config(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class ModelOptions:
    """What a config says about a model's MoE layers."""

    model_type: str  # the type whose rules were followed
    router: Router
    layout: Layout
    weigh_input: bool  # for `permute` and `dispatch`
    inputs: tuple[str, ...]  # the inputs of `route` that the checkpoint holds, such as "bias"


def load_model_config(
    config: str | os.PathLike[str] | Mapping[str, Any] | _Config, layer: int | None = None
) -> ModelOptions:
    """Reads a config.json, a checkpoint's folder, a parsed config or a transformers config.

    `layer` is needed only where the layers differ. An unknown model is a ValueError.
    """
    if isinstance(config, str | os.PathLike):
        fields = _native.load_model_config(os.fsencode(config), layer)
    elif isinstance(config, Mapping) or hasattr(config, "to_dict"):
        settings = dict(config) if isinstance(config, Mapping) else config.to_dict()
        text = json.dumps(settings, default=str)
        fields = _native.parse_model_config(text, layer)
    else:
        raise TypeError(f"config: is a {type(config).__name__}; expected a path or a config")
    model_type, router, num_experts, weigh_input, inputs = fields
    return ModelOptions(
        model_type=model_type,
        router=Router(**router, needs=tuple(inputs)),
        layout=Layout(num_experts),
        weigh_input=weigh_input,
        inputs=tuple(inputs),
    )
