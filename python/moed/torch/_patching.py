"""Makes a transformers model use moed, and refuses a model on which that would have no effect."""

import functools
import inspect
import re
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from moed.torch._routers import FORWARDS, stand_in_for


def patch_model(model: nn.Module) -> list[str]:
    """Makes a transformers model use moed for its experts and its routers, in place.

    Returns the names of the routers that were swapped. A model of which moed can run neither is a
    ValueError, and is left as it was.
    """
    modules = dict(model.named_modules())
    # With MXFP4 experts, gpt-oss's block reads its router's weights and never calls the router.
    bypassed = any(type(module).__name__ == "Mxfp4GptOssExperts" for module in modules.values())
    routers = {name: each for name, each in modules.items() if _can_swap(each) and not bypassed}
    experts = _switchable_experts(model)
    if not routers and not experts:
        raise ValueError(
            f"model: {type(model).__name__} has no router or experts that moed can run"
        )
    if experts:
        _select_moed(model)
    for router in routers.values():
        _swap(router)
    return list(routers)


def register_experts() -> None:
    """Makes `experts_implementation="moed"` known to transformers, where that is installed."""
    try:
        from transformers import PreTrainedModel
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
        from transformers.quantizers import HfQuantizer
    except ImportError:
        return
    from moed.torch._experts import experts_forward

    ALL_EXPERTS_FUNCTIONS.register("moed", experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("moed", experts_forward)

    # transformers checks only that the name is registered, and has no hook for a check of ours.
    # These are the three steps that select an implementation or replace a model's experts.
    _follow(PreTrainedModel, "post_init", _check_config)
    _follow(PreTrainedModel, "set_experts_implementation", _apply_request)
    _follow(HfQuantizer, "preprocess_model", lambda _, model, *a, **k: _check_config(model))


def _follow(owner: Any, name: str, then: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        then(*arguments, **keywords)
        return result

    setattr(owner, name, followed)


def _check_config(model: Any) -> None:
    if model.config._experts_implementation == "moed":
        _refuse_unswitchable_experts(model)


def _apply_request(model: Any, experts_implementation: str | dict[str, str]) -> None:
    if experts_implementation == "moed":
        _refuse_unswitchable_experts(model)
        _set_on_experts(model)
    elif isinstance(experts_implementation, dict):
        keys = [key for key, name in experts_implementation.items() if name == "moed"]
        configs = {id(getattr(model.config, key, None) if key else model.config) for key in keys}
        for part in model.modules():
            if hasattr(part, "set_experts_implementation") and id(part.config) in configs:
                _refuse_unswitchable_experts(part)


def _refuse_unswitchable_experts(model: nn.Module) -> None:
    names = (type(module).__name__ for module in model.modules())
    found = next((name for name in names if re.search("(Experts|Mo[eE])$", name)), None)
    if found is not None and not _switchable_experts(model):
        raise ValueError(
            f'experts_implementation: is "moed", but the {found} of {type(model).__name__} always '
            "runs its own code; load_remote and load_layer do not depend on that"
        )


def _switchable_experts(model: nn.Module) -> list[Any]:
    """The modules that follow transformers' experts interface, whose decorator sets `has_gate`."""
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def _set_on_experts(model: nn.Module) -> None:
    """transformers itself passes over a model whose class is defined outside its own files."""
    for experts in _switchable_experts(model):
        experts.config._experts_implementation = "moed"


def _select_moed(module: Any) -> None:
    if not hasattr(module, "set_experts_implementation"):  # a wrapper, or a part of a model
        _set_on_experts(module)
        for child in module.children():
            _select_moed(child)
    elif _switchable_experts(module):
        module.set_experts_implementation("moed")


def _class_with_forward(module: nn.Module) -> Any:
    """FSDP and parametrizations give a module a subclass, which inherits its `forward`."""
    return next(each for each in type(module).__mro__ if "forward" in vars(each))


def _can_swap(module: Any) -> bool:
    """False if other code has wrapped `forward`, as expert parallelism does to renumber ids."""
    owner = _class_with_forward(module)
    if owner.__name__ not in FORWARDS or not owner.__module__.startswith("transformers."):
        return False
    function = getattr(getattr(module, "_old_forward", module.forward), "__func__", None)
    return function is not None and inspect.unwrap(function) is inspect.unwrap(owner.forward)


def _swap(router: Any) -> None:
    owner = _class_with_forward(router)
    _let_instances_use_moed(owner)
    router._uses_moed = True
    if hasattr(router, "_old_forward"):  # where accelerate keeps the method that it wraps
        router._old_forward = MethodType(owner.forward, router)
    else:
        vars(router).pop("forward", None)  # kernelize leaves the class's old method here


@functools.cache
def _let_instances_use_moed(router_class: Any) -> None:
    """Wraps the class's `forward`, and leaves it to each instance whether moed runs.

    A method set on an instance would stay bound to that instance in DataParallel's copies.
    """
    own, ours = router_class.forward, stand_in_for(router_class)

    @functools.wraps(own)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return (ours if self._uses_moed else own)(self, *arguments, **keywords)

    router_class._uses_moed = False
    router_class.forward = forward
