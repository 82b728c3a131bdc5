"""Finding and putting things in a module tree by dotted name, without changing modules that others share."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from astfx.torch_private import modules
from astfx.value import Value

MISSING: Any = object()


def fetch(owner: object, path: str) -> Value:
    """What a dotted name leads to, or MISSING."""
    for part in path.split(".") if path else ():
        owner = getattr(owner, part, MISSING)
        if owner is MISSING:
            break
    return owner


def put(owner: nn.Module, name: str, value: object, like: tuple[nn.Module, str] | None = None) -> None:
    """Set an attribute. A tensor becomes a buffer only if the attribute `like` is one."""
    modules.table_holding(owner, name).pop(name, None)
    if isinstance(value, nn.Module):
        modules.children(owner)[name] = value
    elif isinstance(value, nn.Parameter):
        modules.parameters(owner)[name] = value
    elif like is not None and like[1] in modules.buffers(like[0]) and (value is None or isinstance(value, Tensor)):
        modules.buffers(owner)[name] = value
        if like[1] in modules.unsaved_buffers(like[0]):
            modules.unsaved_buffers(owner).add(name)
    else:
        vars(owner)[name] = value


def parent_and_name(root: nn.Module, path: str) -> tuple[Value, str]:
    """What holds the last part of `path`, and that part."""
    *parents, name = path.split(".")
    for parent in parents:
        root = getattr(root, parent)
    return root, name


def prefixes(path: str) -> list[str]:
    """Each path that leads to `path`, and the path itself: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = path.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def copy_path(source: nn.Module, path: str, destination: nn.Module) -> None:
    """Make `path` lead to the same object in `destination`, through new plain modules where it has none."""
    *parents, name = path.split(".")
    for parent in parents:
        inner, twin = getattr(source, parent), getattr(destination, parent, None)
        if inner is twin:
            return
        if not isinstance(inner, nn.Module):
            put(destination, parent, inner, (source, parent))
            return
        if twin is None:
            twin = modules.children(destination)[parent] = nn.Module()
            twin.training = inner.training
        source, destination = inner, twin
    put(destination, name, getattr(source, name), (source, name))


def own_parent(root: nn.Module, path: str, own: set[nn.Module]) -> tuple[nn.Module, str]:
    """The module that holds `path` and the path's last part, so that an assignment there affects no other tree.

    `own` has the modules that belong to this tree alone. Any other on the way is replaced by a shallow copy,
    and the copy joins `own`.
    """
    *parents, name = path.split(".")
    for parent in parents:
        table = modules.children(root)
        if table.get(parent) is None:
            table[parent] = nn.Module().train(root.training)
        elif table[parent] not in own:
            table[parent] = modules.shallow_copy(table[parent])
        root = table[parent]
        own.add(root)
    return root, name


def own_containers(module: nn.Module) -> nn.Module:
    """The same tree of layers, in which every module that has children is a shallow copy."""
    if not modules.children(module):
        return module
    twin = modules.shallow_copy(module)
    modules.children(twin).update({name: own_containers(child) for name, child in module.named_children()})
    return twin


def free_name(owner: nn.Module, wish: str) -> str:
    """`wish`, numbered if the owner has such an attribute already."""
    name, number = wish, 0
    while hasattr(owner, name):
        number += 1
        name = f"{wish}_{number}"
    return name
