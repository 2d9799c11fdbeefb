"""For every model type, the blocks from load_remote answer as those of transformers do."""

from functools import partial

import pytest
import torch
import transformers
from layer_cases import relative_error
from safetensors.torch import load_file
from test_checkpoints import BUILT_AS, REFUSED, SETTINGS
from tiny_models import HIDDEN, moe_blocks, save, tiny_model

import moed.torch
from moed.torch._remote_blocks import WHOLE_BLOCKS, Remote
from moed.vllm._layers import expert_tensors

pytest_plugins = ["client_fixtures"]

TYPES = sorted(set(moed.known_model_types()) - set(REFUSED) - set(BUILT_AS))
# They have a second stack of MoE layers, numbered like the one that is served.
WITH_TWO_STACKS = {"diffusion_gemma", "qwen3_omni_moe"}


@pytest.fixture(autouse=True)
def leave_missing_tensors_alone(monkeypatch):
    """The tiny checkpoints lack their large tensors, which would take gigabytes to make up."""
    steps = "_move_missing_keys_from_meta_to_device", "_initialize_missing_keys", "set_use_kernels"
    for step in steps:
        monkeypatch.setattr(transformers.PreTrainedModel, step, lambda *_: None)


def answers_of(block, x):
    if "Gemma" in type(block).__name__:  # a whole layer, since Gemma has no block
        _, weights, ids = block.router(x[0])
        return [block.experts(x[0], ids, weights)]
    token_ids = [torch.arange(x.shape[1])[None]] if hasattr(block, "is_hash") else []
    answers = block(x, *token_ids)
    return answers if isinstance(answers, tuple) else [answers]


@torch.no_grad()
def assert_same_blocks(ours, plain, whole):
    paths = {module: path for path, module in plain.named_modules()}
    x = torch.randn(1, 9, HIDDEN)
    for block in moe_blocks(plain).values():
        remote = ours.get_submodule(paths[block])
        known = type(block).__name__ in WHOLE_BLOCKS and not getattr(block, "is_hash", False)
        assert isinstance(remote if whole and known else remote.experts, Remote)
        for got, want in zip(answers_of(remote, x), answers_of(block, x), strict=True):
            assert relative_error(got, want) < 1e-4


def assert_vllm_leaves_out_just_the_experts(ours, plain, folder):
    left_out = expert_tensors(each.layer for each in ours.modules() if isinstance(each, Remote))
    tensors = load_file(folder / "model.safetensors")
    got = sum(each.numel() for name, each in tensors.items() if left_out.fullmatch(name))
    experts = [block.experts for block in moe_blocks(plain).values()]
    assert got == sum(tensor.numel() for each in experts for tensor in each.parameters())


@pytest.mark.parametrize("model_type", TYPES)
def test_with_remote_and_local_routers(model_type, serve_model, tmp_path):
    plain = tiny_model(model_type, **SETTINGS.get(model_type, {}))
    save(plain, tmp_path)
    load = partial(moed.torch.load_remote, tmp_path, serve_model(tmp_path).unix)
    if model_type in WITH_TWO_STACKS:
        with pytest.raises(ValueError, match=f"{type(plain).__name__} has experts in the layers"):
            load()
        return
    ours, loading = load(output_loading_info=True)
    assert not loading["unexpected_keys"]
    assert_same_blocks(ours, plain, whole=True)
    assert_vllm_leaves_out_just_the_experts(ours, plain, tmp_path)

    config = plain.config.from_pretrained(tmp_path)
    config.get_text_config().output_router_logits = True
    if all(hasattr(block.experts, "has_gate") for block in moe_blocks(plain).values()):
        assert_same_blocks(load(config=config), plain, whole=False)
    else:
        with pytest.raises(ValueError, match="and keep its router"):
            load(config=config)
