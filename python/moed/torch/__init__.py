"""moed for PyTorch models: remote experts, transformers, permutation, expert parallelism.

Importing it defines torch.ops.moed and registers `experts_implementation="moed"`.
"""

from moed._operators import calls as _calls  # noqa: F401
from moed._ops import route
from moed.torch._expert_parallel import RankDispatch, combine_from_ranks, dispatch_to_ranks
from moed.torch._patching import patch_model
from moed.torch._patching import register_experts as _register_experts
from moed.torch._permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from moed.torch._remote import load_remote

_register_experts()

__all__ = [
    "RankDispatch",
    "combine_from_ranks",
    "dispatch_to_ranks",
    "load_remote",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "patch_model",
    "route",
]
