"""What a file's text alone says about its global names and the attributes of its classes."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias, TypeGuard

from astfx.rewriting.scopes import name_bound_by, parameters

# The full dotted path of an import, a definition, an assigned expression, or None for anything else.
Meaning: TypeAlias = str | ast.FunctionDef | ast.ClassDef | ast.expr | None

_REGISTERING = frozenset({"register_buffer", "register_parameter", "register_module", "add_module"})
_LOOKUP_METHODS = frozenset({"__getattr__", "__getattribute__", "__setattr__"})


class Assignment(NamedTuple):
    """One of the things that an attribute may be."""

    value: ast.FunctionDef | ast.expr | None  # None if the text does not tell
    variables: frozenset[str] = frozenset()  # those of the method that assigns it, which hide global names


class Definitions:
    def __init__(self, module: ast.Module) -> None:
        self._module = module
        self._attributes: dict[ast.ClassDef, dict[str, list[Assignment]]] = {}
        self._families: dict[ast.ClassDef, list[ast.ClassDef]] = {}
        self._globals: dict[str, Meaning] = {}
        for name, meaning in _bindings(module):
            self._globals[name] = meaning if self._globals.get(name, meaning) == meaning else None

    def meaning(self, node: ast.expr, variables: frozenset[str] = frozenset()) -> Meaning:
        """What a name or a dotted name stands for. After `import torch as th`, `th.randn` is "torch.randn"."""
        if isinstance(node, ast.Attribute):
            owner = self.meaning(node.value, variables)
            return f"{owner}.{node.attr}" if isinstance(owner, str) else None
        if not isinstance(node, ast.Name) or node.id in variables or node.id in self._rebound:
            return None
        return self._globals.get(node.id)

    def defines(self, name: str) -> bool:
        return name in self._globals

    def assignments(self, cls: ast.ClassDef, name: str) -> list[Assignment]:
        """All that `self.name` may be in a method of `cls`. It is empty if the file does not tell."""
        tables = [self._own_attributes(relative) for relative in self.family(cls)]
        if name in self._rebound_attributes or any(table.keys() & {"*", *_LOOKUP_METHODS} for table in tables):
            return []
        return [assignment for table in tables for assignment in table.get(name, ())]

    def family(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The file's classes that an instance of `cls` may belong to: its subclasses, and the bases of them all."""
        if cls not in self._families:
            heirs = [other for other, line in self._lineages.items() if cls in line]
            self._families[cls] = list(dict.fromkeys(each for heir in heirs for each in self._lineages[heir]))
        return self._families[cls]

    def outside_bases(self, cls: ast.ClassDef) -> list[Meaning]:
        """The bases of the family that are not classes of this file."""
        meanings = (self.meaning(base) for relative in self.family(cls) for base in relative.bases)
        return [meaning for meaning in meanings if not isinstance(meaning, ast.ClassDef)]

    @functools.cached_property
    def has_hooks(self) -> bool:
        """Whether the file registers a hook on anything."""
        names = (node.attr for node in self._nodes if isinstance(node, ast.Attribute))
        return any(name.startswith("register_") and name.endswith("hook") for name in names)

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        kinds = (ast.Attribute, ast.Global, ast.ClassDef)
        return [node for node in ast.walk(self._module) if isinstance(node, kinds)]

    @functools.cached_property
    def _rebound(self) -> set[str]:
        return {name for node in self._nodes if isinstance(node, ast.Global) for name in node.names}

    @functools.cached_property
    def _rebound_attributes(self) -> set[str]:
        """The attributes that are assigned from outside their object, as in `self.block.act = noisy`."""
        return {node.attr for node in self._nodes if _is_stored(node) and not _is_self(node.value)}

    @functools.cached_property
    def _lineages(self) -> dict[ast.ClassDef, list[ast.ClassDef]]:
        return {node: self._lineage(node) for node in self._nodes if isinstance(node, ast.ClassDef)}

    def _lineage(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        found = [cls]
        for each in found:
            bases = map(self.meaning, each.bases)
            found += [base for base in bases if isinstance(base, ast.ClassDef) and base not in found]
        return found

    def _own_attributes(self, cls: ast.ClassDef) -> dict[str, list[Assignment]]:
        """The key "*" stands for an attribute whose name is computed."""
        if cls not in self._attributes:
            table = self._attributes[cls] = defaultdict(list)
            for name, meaning in _bindings(cls):
                table[name].append(Assignment(meaning if isinstance(meaning, (ast.FunctionDef, ast.expr)) else None))
                if isinstance(meaning, ast.FunctionDef):
                    variables = variables_of(meaning)
                    for attribute, value in _stores_on_self(meaning):
                        table[attribute].append(Assignment(value, variables))
        return self._attributes[cls]


def variables_of(function: ast.FunctionDef) -> frozenset[str]:
    """Every name that the function binds, or that a scope inside it does."""
    bound = (name_bound_by(node) for statement in function.body for node in ast.walk(statement))
    return frozenset([*(parameter.arg for parameter in parameters(function)), *filter(None, bound)])


def _bindings(scope: ast.Module | ast.ClassDef) -> Iterator[tuple[str, Meaning]]:
    """Each name that the body of a module or a class binds, under any condition."""
    pending: list[ast.AST] = list(scope.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{'.' * node.level}{node.module or ''}.{alias.name}"
        elif isinstance(node, ast.AnnAssign) and node.value is None:
            continue
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(target := _sole_target(node), ast.Name):
            yield target.id, node.value
        elif name := name_bound_by(node):
            yield name, node if isinstance(node, (ast.FunctionDef, ast.ClassDef)) else None
        else:
            pending += ast.iter_child_nodes(node)


def _stores_on_self(method: ast.FunctionDef) -> Iterator[tuple[str, ast.expr | None]]:
    values: dict[ast.AST | None, ast.expr | None] = {}
    for node in ast.walk(method):  # a statement comes before its target
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            values[_sole_target(node)] = node.value
        elif _is_stored(node) and _is_self(node.value):
            yield node.attr, values.get(node)
        elif isinstance(node, ast.Call):
            if isinstance(node.func, ast.Attribute) and node.func.attr in _REGISTERING:
                given = node.args
            elif isinstance(node.func, ast.Name) and node.func.id == "setattr":
                given = node.args[1:]
            else:
                continue
            name = given[0].value if given and isinstance(given[0], ast.Constant) else "*"
            # A buffer is a tensor however it was made. The call stands for it, so that its reader can tell.
            is_buffer = isinstance(node.func, ast.Attribute) and node.func.attr == "register_buffer"
            yield str(name), node if is_buffer else next(iter(given[1:]), None)


def _sole_target(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.AnnAssign):
        return node.target
    return node.targets[0] if isinstance(node, ast.Assign) and len(node.targets) == 1 else None


def _is_stored(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)


def _is_self(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"
