"""The modules that stand in for a model's MoE blocks, and which block gets which."""

from typing import Any

from torch import Tensor, nn

from moed.torch._served import ServedLayer


class Remote(nn.Module):
    def __init__(self, layer: ServedLayer, replaced: Any) -> None:
        super().__init__()
        self.layer = layer

    def extra_repr(self) -> str:
        return f"layer={self.layer.index}"


class RemoteExperts(Remote):
    """The routed experts alone. The block around them keeps its router and all else."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tensors = {"x": hidden_states, "ids": top_k_index, "weights": top_k_weights}
        answer: Tensor = self.layer(tensors, routed_only=True)["x"]
        return answer


class RemoteBlock(Remote):
    """A whole block that returns its tokens in the shape that they came in."""

    def forward(self, hidden_states: Tensor) -> Any:
        x = hidden_states.flatten(0, -2)
        return self.layer({"x": x})["x"].view(hidden_states.shape)


class RemoteDeepseekV4Block(RemoteBlock):
    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None) -> Any:
        """Only a hash layer reads `input_ids`, and such a layer gets RemoteExperts instead."""
        return super().forward(hidden_states)


class RemoteGptOssBlock(RemoteBlock):
    def forward(self, hidden_states: Tensor) -> Any:
        answer = self.layer({"x": hidden_states.flatten(0, -2)}, want=("x", "weights"))
        return answer["x"].view(hidden_states.shape), answer["weights"].to(hidden_states.dtype)


class RemoteLlama4Block(RemoteBlock):
    """Returns flat tokens and the router's logits, which only a local router can give."""

    def __init__(self, layer: ServedLayer, replaced: Any) -> None:
        super().__init__(layer, replaced)
        self.router = replaced.router

    def forward(self, hidden_states: Tensor) -> Any:
        x = hidden_states.flatten(0, -2)
        return self.layer({"x": x})["x"], self.router(x)[1]


# The blocks of transformers that compute just what Forward does. Granite's shared MLP lies outside
# its block, and so stays in the model.
_CLASSES: dict[type[RemoteBlock], str] = {
    RemoteBlock: """AfmoeSparseMoeBlock AriaTextMoELayer AXK2MoE BailingHybridMoE BeamMoE
        Cohere2MoeSparseMoeBlock DbrxFFN DeepseekOcr2TextMoe DeepseekV2Moe DeepseekV32MoE
        DeepseekV3MoE Dots1MoE Dots3NoteTextMoE Ernie4_5_MoeSparseMoeBlock ExaoneMoeSparseMoEBlock
        FlexOlmoSparseMoeBlock FlintSparseMoeBlock Glm4MoeLiteMoE Glm4MoeMoE Glm4vMoeTextMoE
        Glm5NextTextMoE GlmMoeDsaMoE GraniteMoeHybridMoE GraniteMoeMoE GraniteMoeSharedMoE
        GraniteMoeSWAMoE HunYuanMoEV1Moe HYV3MoE HYV4MoE HYV4VLMoE JambaSparseMoeBlock KimiLinearMoE
        LagunaSparseMoeBlock LaraMiniSparseMoeBlock Lfm2MoeSparseMoeBlock LongcatFlashMoE
        MellumSparseMoeBlock MiMoV2FlashMoE MiniCPM5MoeMoE MiniMaxM2SparseMoeBlock
        MiniMaxM3VLSparseMoeBlock MiniMaxSparseMoeBlock Mistral4MoE MistralLarge4TextMoE
        MixtralSparseMoeBlock NemotronHMoE OlmoeSparseMoeBlock PhimoeSparseMoeBlock
        Qwen2MoeSparseMoeBlock Qwen3_5MoeSparseMoeBlock Qwen3MoeSparseMoeBlock
        Qwen3NextSparseMoeBlock Qwen3OmniMoeThinkerTextSparseMoeBlock Qwen3VLMoeTextSparseMoeBlock
        Qwen4ExpTextSparseMoeBlock Qwen4MoeTextSparseMoeBlock SolarOpenMoE Step3p7SparseMoeBlock
        UnlimitedOcrTextMoe""",
    RemoteDeepseekV4Block: "DeepseekV4SparseMoeBlock",
    RemoteGptOssBlock: "GptOssMLP",
    RemoteLlama4Block: "Llama4TextMoe",
}
WHOLE_BLOCKS = {name: kind for kind, names in _CLASSES.items() for name in names.split()}


def replace_blocks(model: Any, layers: dict[int, ServedLayer], keep_routers: bool) -> list[str]:
    """Gives the paths of the modules that were replaced."""
    modules = ((path, each) for path, each in model.named_modules() if "vision" not in path)
    blocks = [(path, each) for path, each in modules if "experts" in each._modules]
    indices = [_layer_index(path) for path, _ in blocks]
    if sorted(indices) != sorted(layers):
        raise ValueError(
            f"checkpoint: {type(model).__name__} has experts in the layers {indices}, but the "
            f"servers run {sorted(layers)}, so load_remote cannot load it"
        )
    paths = []
    for (path, block), index in zip(blocks, indices, strict=True):
        layer, kind = layers[index], WHOLE_BLOCKS.get(type(block).__name__)
        if kind is not None and not (layer.needs_choices or keep_routers):
            model.set_submodule(path, kind(layer, block))
            paths.append(path)
        elif _takes_choices(block.experts):
            block.experts = RemoteExperts(layer, block.experts)
            paths.append(f"{path}.experts")
        else:
            raise ValueError(
                f"checkpoint: load_remote cannot stand in for the {type(block).__name__} of "
                f"{type(model).__name__}" + " and keep its router" * (kind is not None)
            )
    return paths


def _layer_index(path: str) -> int:
    return next((int(part) for part in reversed(path.split(".")) if part.isdigit()), -1)


def _takes_choices(experts: nn.Module) -> bool:
    """Whether it follows transformers' experts interface, whose decorator sets `has_gate`."""
    return hasattr(experts, "has_gate") and not getattr(experts, "has_post_expert_norm", False)
