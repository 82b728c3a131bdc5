"""What operator schemas and Python signatures say about a call's arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from astfx.torch_private import operators
from astfx.torch_private.operators import Overload


@functools.cache
def tensor_overloads(name: str) -> list[Overload]:
    """The overloads of a tensor operation, without `list.sort`, which TorchScript registers under aten as well."""
    return [
        overload for overload in operators.aten_overloads(name) if name != "sort" or operators.schema(overload).returns
    ]


def takes_tensor_first(overload: Overload) -> bool:
    arguments = operators.schema(overload).arguments
    return bool(arguments) and operators.type_text(arguments[0].type) in ("Tensor", "Tensor[]", "Tensor?", "Tensor?[]")


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


class SchemaFacts(NamedTuple):
    """What holds for some overload of an operator, since a node does not say which one it calls."""

    spellings: list[dict[str, Any]]  # for each overload, its parameters and their defaults
    written: frozenset[str]  # the names of the parameters that are changed in place
    random: bool
    void: bool  # it neither returns nor writes anything, so it is called for some other effect


@functools.cache
def facts_of(overloads: tuple[Overload, ...]) -> SchemaFacts:
    schemas = [operators.schema(overload) for overload in overloads]
    plain = [schema for schema in schemas if not any(each.is_out for each in schema.arguments)] or schemas
    written = {each.name for schema in schemas for each in schema.arguments if each.is_write}
    return SchemaFacts(
        [{each.name: each.default_value for each in schema.arguments} for schema in plain],
        frozenset(written),
        any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads),
        bool(schemas) and not any(schema.returns or schema.is_mutable for schema in schemas),
    )


@functools.cache
def parameters_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The named parameters with their defaults, or with None. Empty for a function without a signature."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: None if each.default is each.empty else each.default for each in named}


def bind(node: fx.Node, parameters: dict[str, Any]) -> dict[str, Any]:
    """The value of each parameter in this call."""
    return {**parameters, **dict(zip(parameters, node.args)), **node.kwargs}
