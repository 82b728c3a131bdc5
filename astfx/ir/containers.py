"""What stands for one of the model's blocks in a graph's module tree.

The block's `forward` is part of the graph, so its container only holds its children and tensors, and never runs. Saved
graphs name these classes.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from astfx.errors import TraceWarning
from astfx.ir import tree
from astfx.ir.portable import if_loadable
from astfx.torch_private import modules
from astfx.value import Value

_ORIGINAL = "_astfx_original"
OWN_BLOCKS = "_astfx_own_blocks"
"""On a graph: the traced blocks that it holds as themselves and not as containers, each with its number of hooks."""


class _Original:
    """The block's class. A saved graph has to load without it, and then has its name."""

    def __init__(self, cls: type | str) -> None:
        self.cls = cls

    def __deepcopy__(self, memo: dict[int, Any]) -> _Original:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        name = self.cls if isinstance(self.cls, str) else f"{self.cls.__module__}.{self.cls.__name__}"
        return _Original, (if_loadable(self.cls, name),)


def _warn_of_hook(subject: str, block: nn.Module) -> None:
    """It warns and does not raise, since many tools put a hook on every module and need only those on layers."""
    cls = original_class(block)
    warnings.warn(
        f"{subject} will never run: the {getattr(cls, '__name__', cls)} that it is put on was traced into the graph, "
        "and only its layers are called. Register it on the model before tracing, or keep the block as one call with "
        "leaf_modules",
        TraceWarning,
        stacklevel=3,
    )


def _warning(register: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: nn.Module, *args: Value, **kwargs: Value) -> Value:
        _warn_of_hook("this hook", self)
        return register(self, *args, **kwargs)

    return method


def call_watching_hooks(graph: nn.Module, /, *args: Value, **kwargs: Value) -> Value:
    """`__call__` of a graph that has `OWN_BLOCKS`, whose new hooks can only be found by looking for them."""
    for path, count in vars(graph).get(OWN_BLOCKS, {}).items():
        if isinstance(block := tree.fetch(graph, path), nn.Module) and modules.count_call_hooks(block) > count:
            _warn_of_hook(f"in the graph, the new hook on {path!r}", block)
    return nn.Module.__call__(graph, *args, **kwargs)


class Container(nn.Module):
    register_forward_hook = _warning(nn.Module.register_forward_hook)
    register_forward_pre_hook = _warning(nn.Module.register_forward_pre_hook)
    register_backward_hook = _warning(nn.Module.register_backward_hook)
    register_full_backward_hook = _warning(nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _warning(nn.Module.register_full_backward_pre_hook)


class ContainerList(Container, nn.ModuleList):
    """For a ModuleList or a Sequential."""

    def __getitem__(self, index: Any) -> Any:
        """The children of a Sequential may have any names. Numbered ones keep their numbers if a pass deletes some."""
        table = modules.children(self)
        if isinstance(index, int) and index >= 0 and all(map(str.isdecimal, table)):
            if str(index) not in table:
                raise IndexError(f"the graph has no module with the index {index}")
            return table[str(index)]
        found = list(table.values())[index]
        return nn.ModuleList(found) if isinstance(index, slice) else found


class ContainerDict(Container, nn.ModuleDict):
    """For a ModuleDict."""


_PLAIN: dict[type, Any] = {Container: nn.Module, ContainerList: nn.ModuleList, ContainerDict: nn.ModuleDict}


def container_for(block: nn.Module) -> Container:
    """An empty container that is indexed as the block is."""
    container: Container
    if isinstance(block, (nn.ModuleList, nn.Sequential)):
        container = ContainerList()
    else:
        container = ContainerDict() if isinstance(block, nn.ModuleDict) else Container()
    vars(container)[_ORIGINAL] = vars(block).get(_ORIGINAL) or _Original(type(block))
    return container


def turn_into(plain: nn.Module, like: Container) -> None:
    """Make a bare `nn.Module` a container for the same block, with the children that it has."""
    plain.__class__, vars(plain)[_ORIGINAL] = type(like), vars(like)[_ORIGINAL]


def original_class(module: nn.Module) -> type | str:
    """The class that this module of a graph has in the model, or its name if a saved graph was loaded without it."""
    original = vars(module).get(_ORIGINAL)
    return type(module) if original is None else original.cls


def make_plain(parent: nn.Module, made: dict[nn.Module, nn.Module]) -> None:
    """Give `parent` modules of torch's own classes in place of containers, so that it can be loaded without astfx."""
    table = modules.children(parent)
    for name, child in table.items():
        if isinstance(child, Container):
            if child not in made:
                twin = made[child] = modules.shallow_copy(child)
                twin.__class__ = _PLAIN[type(child)]
                vars(twin).pop(_ORIGINAL, None)
                make_plain(twin, made)
            table[name] = made[child]
