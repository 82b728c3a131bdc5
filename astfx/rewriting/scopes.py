"""What stage 1 needs to know about a function's variables. Asking `ast` is far cheaper than libcst's metadata."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from typing import NamedTuple

from astfx.rewriting.errors import NotRewritable

CONTROL_STATEMENTS = (ast.If, ast.For, ast.While, ast.Try, ast.With, ast.Match, ast.Global, ast.Nonlocal)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Both stages leave these alone. The functions inside them are rewritten when they are called.
UNTOUCHED = (ast.ClassDef, ast.AsyncFunctionDef)
# Builtins that look at their caller's variables: the first three only when called without arguments.
VARIABLE_LISTERS = frozenset({"locals", "vars", "dir"})
EVALUATORS = frozenset({"eval", "exec"})

# Annotations are never rewritten. The other fields hold no code, and passing over them halves a walk.
_PASSED_OVER = frozenset({"annotation", "returns", "type_params", "ctx", "op", "ops", "attr", "arg", "type_comment"})
_FIELDS: dict[type, tuple[str, ...]] = {ast.Name: (), ast.Constant: ()}
if sys.version_info >= (3, 12):
    _FIELDS[ast.TypeAlias] = ("name",)


class Scope(NamedTuple):
    variables: tuple[str, ...]  # every name that the function binds or deletes, parameters included
    declared: frozenset[str]  # those among them that are global or nonlocal
    needs_frame: bool


def scope_of(function: ast.FunctionDef) -> Scope:
    """The function's own scope, without those nested in it. Raises NotRewritable for `except*`."""
    variables = [parameter.arg for parameter in parameters(function)]
    declared: set[str] = set()
    needs_frame = False
    for node in _own_nodes(function):
        if isinstance(node, ast.expr) and not isinstance(node, ast.Name):
            continue
        if type(node).__name__ == "TryStar":
            raise NotRewritable("`except*` is not supported")
        if name := name_bound_by(node):
            variables.append(name)
        elif isinstance(node, (*CONTROL_STATEMENTS, ast.NamedExpr)):
            needs_frame = True
            declared.update(getattr(node, "names", ()))  # of `global` or `nonlocal`
    return Scope(tuple(dict.fromkeys(variables)), frozenset(declared), needs_frame)


def scopes_within(function: ast.FunctionDef) -> list[Scope]:
    """The scopes of `function` and of the functions that are rewritten along with it, in source order."""
    scopes = [scope_of(function)]
    for node in _own_nodes(function):
        if isinstance(node, ast.FunctionDef):
            scopes += scopes_within(node)
    return scopes


def is_generator(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in _own_nodes(function))


def maybe_unbound(function: ast.FunctionDef | ast.Lambda) -> frozenset[str]:
    """The variables, of nested functions too, that are deleted somewhere or first assigned under a condition."""
    certain = {parameter.arg for parameter in parameters(function)}
    doubtful: set[str] = set()
    for statement in function.body if isinstance(function.body, list) else (function.body,):
        if isinstance(statement, ast.FunctionDef):
            doubtful |= maybe_unbound(statement)
            continue
        assigned = set()
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value is not None:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            assigned = {name_bound_by(node) for target in targets for node in ast.walk(target)}
        for node in ast.walk(statement):
            name = name_bound_by(node)
            unbinds = isinstance(node, ast.ExceptHandler) or isinstance(getattr(node, "ctx", None), ast.Del)
            if name and (unbinds or not (name in certain or name in assigned)):
                doubtful.add(name)
        certain |= {name for name in assigned if name}
    return frozenset(doubtful)


def parameters(function: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
    given = function.args
    return [arg for arg in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if arg]


def evaluated_fields(node: ast.AST) -> tuple[str, ...]:
    """The fields in which `node` may hold code to rewrite."""
    fields = _FIELDS.get(type(node))
    if fields is None:
        fields = _FIELDS[type(node)] = tuple(name for name in node._fields if name not in _PASSED_OVER)
    return fields


def is_control_expression(node: ast.AST) -> bool:
    """Whether the expression may skip or repeat one of its parts."""
    if isinstance(node, ast.Compare):
        return len(node.ops) > 1
    return isinstance(node, (ast.IfExp, ast.BoolOp, *COMPREHENSIONS))


def lists_variables(node: ast.AST) -> bool:
    """Whether this is `locals()`, `vars()` or `dir()`."""
    return isinstance(node, ast.Call) and not node.args and called_name(node) in VARIABLE_LISTERS


def called_name(node: ast.AST) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def _own_nodes(function: ast.FunctionDef) -> Iterator[ast.AST]:
    """The nodes that belong to the function's own scope, in source order. No recursion: `elif` chains are deep."""
    pending: list[ast.AST] = list(reversed(function.body))
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, (ast.FunctionDef, ast.Lambda, *UNTOUCHED)):
            foreign = "body"
        else:
            foreign = "target" if isinstance(node, ast.comprehension) else ""
        for name in reversed(evaluated_fields(node)):
            value = None if name == foreign else getattr(node, name)
            if isinstance(value, ast.AST):
                pending.append(value)
            elif isinstance(value, list):
                pending += [child for child in reversed(value) if isinstance(child, ast.AST)]


def name_bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.MatchMapping):
        return node.rest
    if isinstance(node, (ast.FunctionDef, *UNTOUCHED, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
        return node.name
    return None
