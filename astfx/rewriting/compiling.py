"""Compiles one function's tree so that its code can stand in for the live function's."""

from __future__ import annotations
import __future__

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import TypeVar, cast

from astfx.rewriting.scopes import parameters

Constant = TypeVar("Constant")

_OUTER, _INNER = "<astfx>", "<function>"  # no identifier can clash with these
_INHERITED_FLAGS = __future__.annotations.compiler_flag


def strip_header(function: ast.FunctionDef | ast.Lambda) -> None:
    """Drop what was evaluated when the function was defined. The live function already holds the results."""
    function.args.defaults = []
    function.args.kw_defaults = [None] * len(function.args.kwonlyargs)
    for parameter in parameters(function):
        parameter.annotation = None
    if isinstance(function, ast.FunctionDef):
        function.name, function.returns = _INNER, None
        function.type_params = []  # type: ignore[attr-defined]
        # A code object starts at its first decorator.
        function.decorator_list = [ast.copy_location(ast.Constant(None), node) for node in function.decorator_list[:1]]


def compile_like(
    live: CodeType,
    qualname: str,
    function: ast.FunctionDef | ast.Lambda,
    class_name: str | None,
    extra_cells: tuple[str, ...] = (),
    imported: Iterable[str] = (),
) -> CodeType:
    """Compile `function` with the free variables, file and names of `live`. Nothing is executed."""
    module = ast.parse("def outer():\n class Class: pass" + "".join(f"\nimport {name}" for name in imported))
    outer = cast(ast.FunctionDef, module.body[0])
    holder = cast(ast.ClassDef, outer.body[0])
    outer.name = _OUTER
    cells = [name for name in (*live.co_freevars, *extra_cells) if name != "__class__"]
    outer.args.args = [ast.copy_location(ast.arg(name), outer) for name in cells]
    statement = function if isinstance(function, ast.FunctionDef) else ast.copy_location(ast.Expr(function), function)
    path = [_OUTER, "<locals>", getattr(function, "name", "<lambda>")]
    if class_name is None and "__class__" not in live.co_freevars:
        outer.body = [statement]
    else:
        # Mangling ignores leading underscores. With these, the class does not hide a global of its own name.
        holder.name = "_" * 16 + (class_name or "")
        holder.body = [statement]
        path.insert(2, holder.name)
    code = compile(module, live.co_filename, "exec", flags=live.co_flags & _INHERITED_FLAGS, dont_inherit=True)
    for _ in path[1:]:
        code = next(nested_codes(code))
    code = _requalified(code, ".".join(path), qualname)
    return code.replace(co_name=live.co_name, co_flags=code.co_flags | live.co_flags & inspect.CO_ITERABLE_COROUTINE)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def all_codes(code: CodeType) -> Iterator[CodeType]:
    """`code` and all that is nested in it, at any depth."""
    yield code
    for nested in nested_codes(code):
        yield from all_codes(nested)


def _requalified(value: Constant, compiled: str, real: str) -> Constant:
    """Give nested functions and classes the qualified names that they have in the user's module."""
    if isinstance(value, str) and value.startswith(compiled):
        return cast(Constant, real + value[len(compiled) :])
    if not isinstance(value, CodeType):
        return value
    code = value.replace(co_consts=tuple(_requalified(item, compiled, real) for item in value.co_consts))
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=_requalified(code.co_qualname, compiled, real))
    return cast(Constant, code)
