"""The names under which a graph finds the model's modules and tensors, and its own constants."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from astfx.torch_private import modules
from astfx.value import Value


class Place(NamedTuple):
    """Where the model keeps a tensor: it is `owner.name`, and `path` leads there from the root."""

    owner: nn.Module
    name: str
    path: str


def qualified(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Model:
    """An index of the module tree as an attempt found it. A module with several names goes by its first."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.paths: dict[int, str] = {}
        """Each module's qualified name, by its id. The root's is empty, so test the result of `get` against None."""
        self.modules: dict[str, nn.Module] = {}
        self._index(root, "")
        self.additions: dict[str, Value] = {}
        """What the graph needs on its root besides the model: constants and regions."""
        self.whole: dict[int, nn.Module] = {}
        """The modules that the graph calls or hands on, which must be there as themselves."""
        self.entered: dict[str, nn.Module] = {}
        """The modules whose `forward` is part of the graph, by name."""
        self.unhooked: dict[int, nn.Module] = {}
        """The leaves whose hooks are in the graph."""
        self._constant_names: dict[int, str] = {}
        self._counts: dict[str, int] = {}

    def _index(self, module: nn.Module, path: str) -> None:
        self.paths[id(module)], self.modules[path] = path, module
        for name, child in modules.children(module).items():
            if child is not None and id(child) not in self.paths:
                self._index(child, f"{path}.{name}" if path else name)

    @functools.cached_property
    def places(self) -> dict[int, Place]:
        """Where each tensor is, by id. A registered name wins over a plain attribute."""
        return {id(value): place for value, place in reversed(list(self._tensors()))}

    def path_of_alias(self, owner: object, name: str, value: object) -> str | None:
        """The path of a plain attribute that holds one of the model's buffers, and None for any other attribute.

        The graph has to read it under this name: `half()` replaces the buffer, and leaves the attribute as it is.
        """
        place = self.places.get(id(value)) if type(value) is Tensor and id(owner) in self.paths else None
        if place is None or place.name not in modules.buffers(place.owner) or "." in name:
            return None
        return qualified(self.paths[id(owner)], name)

    def places_of(self, tensor: Tensor) -> list[Place]:
        return [place for value, place in self._tensors() if value is tensor]

    def _tensors(self) -> Iterator[tuple[Tensor, Place]]:
        for table_of in (modules.parameters, modules.buffers, vars):
            for path, module in self.modules.items():
                for name, value in table_of(module).items():
                    if issubclass(type(value), Tensor) and "." not in name:
                        yield value, Place(module, name, qualified(path, name))

    def constant(self, value: Value) -> str:
        """The attribute of the graph's root that holds this object."""
        if id(value) not in self._constant_names:
            label = value.__name__ if issubclass(type(value), type) else type(value).__name__
            stem = (
                "_tensor_constant"
                if issubclass(type(value), Tensor)
                else "_constant_" + re.sub(r"\W", "_", label, flags=re.A)
            )
            name = self._constant_names[id(value)] = self.fresh_name(stem)
            self.additions[name] = value
        return self._constant_names[id(value)]

    def names_of_constants(self) -> dict[str, str]:
        """For each constant that is an attribute of one of the model's modules, its qualified name."""
        return {
            self._constant_names[id(value)]: qualified(path, name)
            for path, module in (self.modules.items() if self._constant_names else ())
            for name, value in vars(module).items()
            if id(value) in self._constant_names
        }

    def fresh_name(self, stem: str) -> str:
        """A numbered name that neither the root nor an earlier addition has."""
        while True:
            number = self._counts[stem] = self._counts.get(stem, -1) + 1
            name = f"{stem}{number}"
            if name not in modules.table_holding(self.root, name) and not hasattr(type(self.root), name):
                return name
