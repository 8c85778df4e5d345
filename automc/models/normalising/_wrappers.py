"""Takes away what wraps a model, a module or a weight. Each function changes the model in place."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from automc.models._adapter import is_library_instance

# Each wrapper's module and class, and the attribute that holds what it wraps.
_COMPILED = ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod")
_PARALLEL = (("torch.nn", "DataParallel", "module"), ("torch.nn.parallel", "DistributedDataParallel", "module"))
_WRAPPERS = (
    _COMPILED,
    *_PARALLEL,
    ("torch.optim.swa_utils", "AveragedModel", "module"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any `torch.compile`, `DataParallel` and `DistributedDataParallel`. It changes nothing."""
    return _inside(model, (_COMPILED, *_PARALLEL))


def _inside(module: nn.Module, wrappers: tuple[tuple[str, str, str], ...] = _WRAPPERS) -> nn.Module:
    for library, name, attribute in wrappers:
        if is_library_instance(module, library, name):
            return _inside(module.get_submodule(attribute), wrappers)
    return module


def copy_of(model: nn.Module) -> nn.Module:
    """`deepcopy`, even of a model whose attributes hold computed tensors, as `weight_norm`'s do."""
    held = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    return deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf})


def replace_modules(model: nn.Module, replacement: Callable[[nn.Module], nn.Module]) -> None:
    """Replaces each submodule by what the function gives for it, under all of its names."""
    replaced: dict[nn.Module, nn.Module] = {}

    def visit(parent: nn.Module) -> None:
        for name, child in list(parent._modules.items()):
            if child is not None and child not in replaced:
                replaced[child] = replacement(child)
                visit(replaced[child])
            if child is not None and replaced[child] is not child:
                setattr(parent, name, replaced[child])

    visit(model)


def has_wrappers(model: nn.Module) -> bool:
    return any(_inside(module) is not module or _compiled_attributes(module) for module in model.modules())


def remove_wrappers(model: nn.Module) -> nn.Module:
    model = _inside(model)
    replace_modules(model, _inside)
    for module in model.modules():
        for name in _compiled_attributes(module):
            compiled = vars(module).pop(name)
            if name != "_compiled_call_impl":
                vars(module)[name] = compiled._torchdynamo_orig_callable
    return model


def _compiled_attributes(module: nn.Module) -> list[str]:
    """What `module.compile()` and `module.forward = torch.compile(module.forward)` leave."""
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    return [name for name, value in functions.items() if hasattr(value, "_torchdynamo_orig_callable")]


def has_peft_adapters(model: Any) -> bool:
    """Learnt prompts are no change to a weight, and cannot be merged."""
    return is_library_instance(model, "peft", "PeftModel") and not model.active_peft_config.is_prompt_learning


def merge_peft_adapters(model: Any) -> nn.Module:
    return model.merge_and_unload() if has_peft_adapters(model) else model


def has_parametrizations(model: nn.Module) -> bool:
    return any(parametrize.is_parametrized(module) or _weight_hooks(module) for module in model.modules())


@torch.no_grad()
def fold_parametrizations(model: nn.Module) -> nn.Module:
    """Each weight that a parametrization or a hook computes becomes a parameter with its present value."""
    for module in list(model.modules()):
        hooks, parametrized = _weight_hooks(module), parametrize.is_parametrized(module)
        if parametrized:
            _fold_parametrized(module)
        for hook in hooks:
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
            elif isinstance(hook, WeightNorm):
                nn.utils.remove_weight_norm(module, hook.name)
            else:
                nn.utils.remove_spectral_norm(module, hook.name)
        if hooks or parametrized:
            # torch leaves the hooks that look for the original tensors in a state dict.
            module._load_state_dict_pre_hooks.clear()
    return model


def _weight_hooks(module: nn.Module) -> list[Any]:
    kinds = WeightNorm | SpectralNorm | prune.BasePruningMethod
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, kinds)]


def _fold_parametrized(module: Any) -> None:
    # torch's remove_parametrizations edits the module's class, which a copy shares with the user's own model.
    values = {name: getattr(module, name).detach().contiguous() for name in module.parametrizations}
    buffers = {name for name, each in module.parametrizations.items() if not list(each.parameters(recurse=False))}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        if name in buffers:
            module.register_buffer(name, value)
        else:
            setattr(module, name, nn.Parameter(value))
