"""How a graph names the model's root module, which `get_attr` cannot."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from astfx.ir.portable import if_loadable
from astfx.torch_private import graphs
from astfx.value import Value

ROOT_ATTRIBUTE = "_astfx_root"

CONSTANT_NAMES = "constant_names"
"""The key in `meta` for what the model calls the objects that the graph holds under names such as `_constant_list0`."""


class Root:
    """Stands under `ROOT_ATTRIBUTE` and leads to the module that owns the root's state.

    It is no module, so it adds nothing to `state_dict`, and graphs made from a graph share it.
    """

    view: nn.Module | None = None  # kept, since the model's code may use the model as a key

    def __init__(self, module: nn.Module, model_class: type[nn.Module] | None = None) -> None:
        self.module = module
        self.model_class = model_class

    def __deepcopy__(self, memo: dict[int, Any]) -> Root:
        twin = memo[id(self)] = Root(self.module, self.model_class)
        twin.module = copy.deepcopy(self.module, memo)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Most graphs run without the model's class, so they have to load without it."""
        return {"module": self.module, "model_class": if_loadable(self.model_class)}


class RootState(nn.Module):
    """Shows the root's tensors in another module tree, so that `to()`, `train()` and `state_dict` reach them there."""

    def __init__(self, root: Root) -> None:
        super().__init__()
        vars(self)[ROOT_ATTRIBUTE] = root
        self.training = root.module.training
        graphs.share_tensor_tables(root.module, self)

    def train(self, mode: bool = True) -> RootState:
        vars(self)[ROOT_ATTRIBUTE].module.training = mode
        return super().train(mode)


class RootHook:
    """A state dict hook of the model's root, as the graph holds it. Where it got the model, it gets `root_model`.

    `bound` counts the leading arguments that were bound to the model, such as `self`. Saved graphs name this class.
    """

    def __init__(self, root: Root, function: Callable[..., Value], bound: int) -> None:
        self.root, self.function, self.bound = root, function, bound

    def __call__(self, *args: Value) -> Value:
        model = root_model(self.root)
        return self.function(*[model] * self.bound, *[model if each is self.root.module else each for each in args])


def root_module(root: Root) -> nn.Module:
    """The owner of the root's attributes, for reading and writing them."""
    return root.module


def root_model(root: Root) -> nn.Module:
    """The same state as an instance of the model's own class, for an opaque call of one of its methods."""
    if root.model_class is None or isinstance(root.module, root.model_class):
        return root.module
    if root.view is None or vars(root.view) is not vars(root.module):
        view = object.__new__(root.model_class)
        object.__setattr__(view, "__dict__", vars(root.module))
        root.view = view
    return root.view
