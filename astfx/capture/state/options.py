"""The options of a trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from astfx.value import Value

MAX_NODES = 200_000
_CHOICES = {
    "control_flow": ("keep", "specialize"),
    "training": ("guard", "both"),
    "library_path": ("traceable", "eager"),
}


@dataclass(frozen=True, eq=False)
class Options:
    """The keyword arguments of `astfx.symbolic_trace`, which documents them."""

    example_args: Sequence[Value] | None = None
    example_kwargs: Mapping[str, Value] | None = None
    control_flow: str = "keep"
    training: str = "guard"
    strict: bool = False
    leaf_modules: Sequence[type[nn.Module] | nn.Module | str] = ()
    leaf_functions: Sequence[Callable[..., Any]] = ()
    max_nodes: int = MAX_NODES
    library_path: str = "traceable"
    dynamic_shapes: Any = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {getattr(self, name)!r}")
        if self.example_args is not None and type(self.example_args) not in (tuple, list):
            kind = type(self.example_args).__name__
            raise TypeError(f"example_args must be a tuple of arguments, not a {kind}; for one argument write (x,)")
        if self.example_kwargs is not None and not isinstance(self.example_kwargs, Mapping):
            raise TypeError(f"example_kwargs must be a dict, not a {type(self.example_kwargs).__name__}")
        if self.dynamic_shapes is not None and not self.has_example:
            raise ValueError("dynamic_shapes describes the sizes of an example; give example_args or example_kwargs")
        if type(self.max_nodes) is not int or self.max_nodes < 1:
            raise ValueError(f"max_nodes must be a positive integer, not {self.max_nodes!r}")
        self._freeze("leaf_modules", _names_modules, "module classes, modules or qualified names")
        self._freeze("leaf_functions", callable, "functions")

    def _freeze(self, name: str, is_valid: Callable[[object], bool], wanted: str) -> None:
        given = getattr(self, name)
        if not isinstance(given, (tuple, list, set, frozenset)) or not all(map(is_valid, given)):
            raise TypeError(f"{name} must be a tuple of {wanted}, not {given!r}")
        object.__setattr__(self, name, tuple(given))

    @property
    def has_example(self) -> bool:
        return self.example_args is not None or self.example_kwargs is not None


def _names_modules(item: object) -> bool:
    return isinstance(item, (str, nn.Module)) or (isinstance(item, type) and issubclass(item, nn.Module))
