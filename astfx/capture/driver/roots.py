"""The module from which a graph names the layers of a root that is no module itself.

    class Pipeline:
        def __init__(self, unet, scheduler):
            self.unet, self.scheduler = unet, scheduler

        def __call__(self, noise, steps): ...

The graph of such an object, or of one of its methods, has `unet` as a child, and so has its weights in `state_dict`.
The object's other attributes are treated like those of any object that a model refers to.
"""

from __future__ import annotations

import functools
import types

from torch import nn

from astfx import structures
from astfx.ir.graph import GraphModule
from astfx.torch_private import modules

OF_GRAPH_MODULE = ("graph", "code", "meta", "recompile")
"""The names that a GraphModule has besides those of every module."""


def owner_of(root: object) -> object:
    """The object that a method is bound to, also under a partial, and otherwise the root itself."""
    while isinstance(root, functools.partial):
        root = root.func
    return root.__self__ if isinstance(root, types.MethodType) else root


def holder_of(root: object) -> nn.Module:
    """A new module whose children are the modules that the root's owner has as attributes. A function has none."""
    holder, owner = nn.Module(), owner_of(root)
    for name, value in structures.attributes(owner).items() if structures.is_record(owner) else ():
        is_free = name not in (*OF_GRAPH_MODULE, *vars(holder)) and not hasattr(GraphModule, name) and "." not in name
        if issubclass(type(value), nn.Module) and is_free:
            modules.children(holder)[name] = value
    if children := modules.children(holder).values():
        holder.training = any(child.training for child in children)
    return holder
