"""Private parts of nn.Module: its tables of children, tensors and hooks."""

from __future__ import annotations

import copy
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_source

M = TypeVar("M", bound=nn.Module)

BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that nn.Module itself gives to every module."""

TABLES = PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
LIST_LENGTH = "_size"  # of a ParameterList
HOOK_TABLES = tuple(name for name in BOOKKEEPING if "hook" in name and isinstance(vars(nn.Module())[name], dict))
CALL_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
APPLY, LOAD_OWN_STATE = "_apply", "_load_from_state_dict"
LOADING_METHODS = ("load_state_dict", LOAD_OWN_STATE, "set_extra_state")
_STATE_DICT_METHODS = (*LOADING_METHODS, "state_dict", "_save_to_state_dict", "get_extra_state")
_STATE_DICT_NAMES, _state_dict_methods = frozenset(_STATE_DICT_METHODS), operator.attrgetter(*_STATE_DICT_METHODS)
_STATE_DICT_HOOK_TABLES = tuple(name for name in HOOK_TABLES if "state_dict" in name)
SCRIPT_CLASSES = (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule, torch.jit.TracedModule)
CALL_IMPLEMENTATIONS = (nn.Module._wrapped_call_impl, nn.Module._call_impl)


class Hook(NamedTuple):
    function: Callable[..., Any]
    with_kwargs: bool
    always_call: bool = False


def _table(module: nn.Module, name: str) -> dict[str, Any]:
    try:
        return vars(module)[name]
    except KeyError:  # a module from `torch.jit.trace` leaves its tables to another one
        return getattr(module, name)


def children(module: nn.Module) -> dict[str, Any]:
    return _table(module, CHILDREN)


def parameters(module: nn.Module) -> dict[str, Any]:
    return _table(module, PARAMETERS)


def buffers(module: nn.Module) -> dict[str, Any]:
    return _table(module, BUFFERS)


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def table_holding(module: nn.Module, name: str) -> dict[str, Any]:
    """The dict in which the module keeps this attribute; its `__dict__` for one that it does not have."""
    own = vars(module)
    if name not in own:
        for table in TABLES:
            if name in own.get(table, ()):
                return own[table]
    return own


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module_source._global_forward_pre_hooks
        or module_source._global_forward_hooks
    )


def has_global_hooks() -> bool:
    """Whether a hook of any kind is registered for all modules."""
    return bool(
        module_source._global_forward_pre_hooks
        or module_source._global_forward_hooks
        or module_source._global_backward_pre_hooks
        or module_source._global_backward_hooks
    )


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def count_call_hooks(module: nn.Module) -> int:
    return sum(len(vars(module)[name]) for name in CALL_HOOK_TABLES)


def pre_hooks(module: nn.Module) -> list[Hook]:
    keyed = module._forward_pre_hooks_with_kwargs
    return [Hook(hook, key in keyed) for key, hook in module._forward_pre_hooks.items()]


def post_hooks(module: nn.Module) -> list[Hook]:
    keyed, always = module._forward_hooks_with_kwargs, module._forward_hooks_always_called
    return [Hook(hook, key in keyed, key in always) for key, hook in module._forward_hooks.items()]


def shallow_copy(module: M) -> M:
    """A module of the same class with tables of its own, which hold the same tensors, children and hooks."""
    twin = object.__new__(type(module))
    own = vars(twin)
    own.update(vars(module))
    for name in BOOKKEEPING:
        if isinstance(own.get(name), (dict, set)):
            own[name] = own[name].copy()
    return twin


def forward_hooks_by_id(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return {**module._forward_pre_hooks, **module._forward_hooks}


def keep_forward_hooks(module: nn.Module, keep: Callable[[Callable[..., Any]], bool]) -> None:
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        vars(module)[table] = OrderedDict((key, hook) for key, hook in vars(module)[table].items() if keep(hook))


def own_methods(module: nn.Module, names: Iterable[str]) -> list[str]:
    """Those of these methods of nn.Module that the module's class, or the module itself, has replaced."""
    cls, own = type(module), vars(module)
    if isinstance(module, torch.jit.ScriptModule):  # it replaces them only to refuse them
        return []
    return [name for name in names if name in own or getattr(cls, name) is not getattr(nn.Module, name)]


def customises_state_dict(module: nn.Module) -> bool:
    """Whether saving or loading runs code that a plain nn.Module lacks.

    torch's own layers do not count for their loaders, which only accept the keys of older versions.
    """
    if any(map(vars(module).get, _STATE_DICT_HOOK_TABLES)):
        return True
    if _state_dict_methods(type(module)) == _state_dict_methods(nn.Module) and _STATE_DICT_NAMES.isdisjoint(
        vars(module)
    ):
        return False  # each module of a model is asked, and nearly all end here
    own = (getattr(module, name) for name in own_methods(module, _STATE_DICT_METHODS))
    return not all(str(getattr(method, "__module__", "")).startswith("torch.nn.modules.") for method in own)


def loading_hooks(module: nn.Module) -> list[tuple[Callable[..., Any], bool]]:
    """The hooks that `load_state_dict` runs, each with whether it gets the module."""
    before = [_unwrapped(hook) for hook in module._load_state_dict_pre_hooks.values()]
    return [*before, *((hook, True) for hook in module._load_state_dict_post_hooks.values())]


def _unwrapped(hook: Callable[..., Any]) -> tuple[Callable[..., Any], bool]:
    return (hook.hook, hook.with_module) if isinstance(hook, module_source._WrappedHook) else (hook, False)


def copy_state_dict_hooks(
    source: nn.Module, destination: nn.Module, convert: Callable[[Callable[..., Any], bool], Callable[..., Any]]
) -> None:
    """`convert` gets each hook, and whether torch had bound its first argument to `source`."""
    for table in _STATE_DICT_HOOK_TABLES:
        vars(destination)[table].update({key: convert(*_unwrapped(hook)) for key, hook in vars(source)[table].items()})


def with_tensors(module: M, convert: Callable[[Tensor], Tensor]) -> M:
    """A copy of the module tree in which every tensor went through `convert`, except in TorchScript modules."""
    if isinstance(module, torch.jit.ScriptModule):  # its tables are in C++, where only a deep copy gets its own
        with torch.no_grad():
            return copy.deepcopy(module)
    twin = shallow_copy(module)
    for table in (parameters(twin), buffers(twin), vars(twin)):
        table.update({name: convert(value) for name, value in table.items() if isinstance(value, Tensor)})
    if isinstance(twin, nn.RNNBase):
        twin._flat_weights = [getattr(twin, name, None) for name in twin._flat_weights_names]
        twin._flat_weight_refs = [None] * len(twin._flat_weights)
    table = children(twin)
    table.update({name: with_tensors(child, convert) for name, child in table.items() if child is not None})
    return twin


def without_caches(module: nn.Module) -> dict[str, Any]:
    """A module's `__dict__`, less the weak references to its weights that an RNN makes anew for each copy."""
    return {name: value for name, value in vars(module).items() if name != "_flat_weight_refs"}


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` has made this copy of a module, which it does anew for each call."""
    return "_is_replica" in vars(module)


def module_called_in(frame: FrameType) -> nn.Module | None:
    """If this frame is the part of `nn.Module.__call__` that calls `forward`: the module."""
    is_call = frame.f_globals is vars(module_source) and frame.f_code.co_name in (
        "_call_impl",
        "inner",
        "_slow_forward",
    )
    return frame.f_locals["self"] if is_call else None


def is_masked_attention(frame: FrameType) -> bool:
    """Whether this frame is the `forward` of one of torch's attention or transformer layers, and has got a mask."""
    homes = (nn.MultiheadAttention.__module__, nn.TransformerEncoder.__module__)
    if frame.f_globals.get("__name__") not in homes:
        return False
    names = ("attn_mask", "key_padding_mask", "src_mask", "src_key_padding_mask")
    return any(frame.f_locals.get(name) is not None for name in names)


def is_script_attribute(module: nn.Module, name: str) -> bool:
    """Whether a TorchScript module keeps a value under this name, as opposed to a child or a method."""
    return name not in children(module) and module._c.hasattr(name)  # type: ignore[operator, union-attr]


def owns_script_method(module: nn.Module, method: torch.ScriptMethod) -> bool:
    """A TorchScript object has many wrappers in Python, which all hash by its address."""
    return isinstance(module, torch.jit.ScriptModule) and hash(module._c) == hash(method.owner)


def without_compilation(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    return children(module)["_orig_mod"] if type(module).__name__ == "OptimizedModule" else module
