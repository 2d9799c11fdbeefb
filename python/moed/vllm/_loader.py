# mypy: disable-error-code="misc"
"""Builds and loads a vLLM model without its routed experts. Only this module imports vLLM.

vLLM keeps its routers, shared experts and scaling factors, and sends its own choices. The servers
only do what its fused MoE kernel would.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from moed.torch._openmp import let_threads_sleep
from moed.torch._served import (
    ServedLayer,
    find_folder,
    infos_once_loaded,
    served_layers,
    shares_cpus_with_a_server,
)
from moed.vllm._layers import check_all_replaced, expert_tensors, find_layer, run_share
from moed.vllm._settings import LOAD_FORMAT, adapt, client_from_environment

_LOGGER = init_logger("vllm.moed")


@functools.cache
def install() -> None:
    register_model_loader(LOAD_FORMAT)(RemoteExpertsLoader)
    # Only a platform's plug-in has a hook for the config. This step comes before its defaults.
    update = VllmConfig.try_verify_and_update_config

    def adapt_and_update(config: Any) -> None:
        adapt(config, CUDAGraphMode.NONE)
        update(config)

    VllmConfig.try_verify_and_update_config = adapt_and_update


# An operator, so that torch.compile calls it and does not look inside.
@torch.library.custom_op("moed_vllm::routed_experts", mutates_args=())
def _routed_experts(x: Tensor, ids: Tensor, weights: Tensor, layer_name: str) -> Tensor:
    experts = get_forward_context().no_compile_layers[layer_name].routed_experts
    config = experts.moe_config
    return run_share(experts.quant_method.served, x, ids, weights, config.tp_rank, config.tp_size)


@_routed_experts.register_fake
def _(x: Tensor, ids: Tensor, weights: Tensor, layer_name: str) -> Tensor:
    return x.new_empty(x.shape)


class RemoteMethod(FusedMoEMethodBase):
    """Takes the place of the method that would hold a layer's weights, in whatever format."""

    def __init__(self, moe_config: Any, served: ServedLayer) -> None:
        super().__init__(moe_config)
        self.served = served

    def create_weights(self, layer: nn.Module, **sizes: Any) -> None:
        """There are none."""

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        """vLLM has nothing to quantize."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        answer: Tensor = _routed_experts(x, topk_ids, topk_weights, layer.layer_name)
        return answer


class RemoteExpertsLoader(DefaultModelLoader):
    """A draft model, for speculative decoding, is loaded whole."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="hf"))
        self._layers: dict[int, ServedLayer] = {}

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        create = functools.partial(super().create_model, vllm_config, model_config, prefix)
        if model_config.runner_type == "draft":
            return create()
        self._name = model_config.model
        self._folder = find_folder(
            self._name, revision=model_config.revision, cache_dir=self.load_config.download_dir
        )
        client = client_from_environment()
        self._asker = client.with_options(wait_for_server=False)  # a replica may be down
        self._layers = served_layers(client, self._folder, self._asker.get_infos())

        replaced = []
        local_method = RoutedExperts._get_quant_method

        def method_for(experts: Any, *arguments: Any) -> Any:
            if (served := find_layer(experts, self._layers)) is None:
                return local_method(experts, *arguments)
            replaced.append(served.index)
            return RemoteMethod(experts.moe_config, served)

        # `register_oot` would replace the class by its name, and so miss gpt-oss's subclass.
        RoutedExperts._get_quant_method = method_for
        try:
            model = create()
        finally:
            RoutedExperts._get_quant_method = local_method
        stage = range(*model_config.get_layers_start_end_indices(vllm_config.parallel_config))
        check_all_replaced(model, replaced, [index for index in self._layers if index in stage])
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        if not self._layers:
            return
        _LOGGER.info("Waiting for the moed servers to load their weights")
        infos = infos_once_loaded(self._asker, self._layers)
        _LOGGER.info("The routed experts run on %s, so CUDA graphs are off", ", ".join(infos))
        if shares_cpus_with_a_server(infos):
            let_threads_sleep(model)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Tensor]]:
        if not self._layers or source.model_or_path != self._name:
            yield from super()._get_weights_iterator(source)
            return
        # The files are mapped, so a tensor that is left out here is never read.
        left_out = expert_tensors(self._layers.values())
        checked = dataclasses.replace(source, model_or_path=str(self._folder))
        for name, tensor in super()._get_weights_iterator(checked):
            if not left_out.fullmatch(name.removeprefix(source.prefix)):
                yield name, tensor
