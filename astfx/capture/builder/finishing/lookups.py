"""Which variables and attributes a function uses only to look items up.

A trace sees each `table[key]`, `table.get(key)` and `key in table`, but not everything else that may happen to a table
once the model holds it, such as being put in a tuple that goes to code in C. So the source has to show that there is
nothing else. In this function `vocabulary` and `local` pass, and `sizes` does not:

    def forward(self, x, word):
        local = self.vocabulary
        return x * local[word] * self.sizes[0] / len(self.sizes)
"""

from __future__ import annotations

import ast
import types
from collections.abc import Iterable

from astfx.rewriting import NotRewritable
from astfx.rewriting.compiling import all_codes
from astfx.rewriting.source import find_definition

_REFLECTION = frozenset({"locals", "globals", "vars", "eval", "exec", "f_locals", "f_globals"})


class Lookups:
    """Answers for the functions that a trace has entered. Where their source leaves any doubt, the answer is no."""

    def __init__(self, functions: Iterable[types.FunctionType]) -> None:
        self._functions = list({id(each.__code__): each for each in functions}.values())
        self._uses: dict[int, dict[str, list[ast.AST]]] = {}

    def in_function(self, function: types.FunctionType, name: str) -> bool:
        """Whether the function only looks items up in this variable. An attribute's name starts with a dot."""
        if id(function.__code__) not in self._uses:
            self._uses[id(function.__code__)] = _consumers(function)
        uses = self._uses[id(function.__code__)]
        return name in uses and all(
            isinstance(each, _Lookup) or (isinstance(each, ast.Name) and _are_lookups(uses.get(each.id, ())))
            for each in uses[name]
        )

    def on_line(self, file: str, line: int, attribute: str) -> bool:
        """The same for an attribute, and the functions that this line belongs to."""
        around = [each for each in self._functions if each.__code__.co_filename == file and _has_line(each, line)]
        return bool(around) and all(self.in_function(each, f".{attribute}") for each in around)


class _Lookup(ast.AST):
    """Stands for a use that only looks an item up."""


def _are_lookups(uses: Iterable[ast.AST]) -> bool:
    return all(isinstance(each, _Lookup) for each in uses)


def _has_line(function: types.FunctionType, line: int) -> bool:
    return any(line == each for code in all_codes(function.__code__) for _, _, each in code.co_lines())


def _consumers(function: types.FunctionType) -> dict[str, list[ast.AST]]:
    """For each name, what takes its value at each read: a lookup, a local variable, or any other node."""
    try:
        tree = find_definition(function.__code__, function.__qualname__, function.__globals__).function
    except NotRewritable:
        return {}
    nodes = list(ast.walk(tree))
    # With any of these, a value can leave by a way that does not spell its name.
    if any(isinstance(each, (ast.ClassDef, ast.Global, ast.Nonlocal, ast.MatchClass)) for each in nodes) or any(
        _REFLECTION.intersection(code.co_names) for code in all_codes(function.__code__)
    ):
        return {}
    called = {each.func for each in nodes if isinstance(each, ast.Call)}
    uses: dict[str, list[ast.AST]] = {}
    for parent in nodes:
        for node in ast.iter_child_nodes(parent):
            is_read = isinstance(parent, ast.AugAssign) or isinstance(getattr(node, "ctx", None), ast.Load)
            if is_read and isinstance(node, (ast.Name, ast.Attribute)):
                name = node.id if isinstance(node, ast.Name) else f".{node.attr}"
                uses.setdefault(name, []).append(_consumer(node, parent, parent in called))
    return uses


def _consumer(node: ast.AST, parent: ast.AST, is_called: bool) -> ast.AST:
    match parent:
        case ast.Subscript(value=table, ctx=ast.Load()) if table is node:
            return _Lookup()
        case ast.Attribute(attr="get") if is_called:
            return _Lookup()
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[table]) if table is node:
            return _Lookup()
        case ast.Assign(targets=[ast.Name() as variable]):
            return variable
    return parent
