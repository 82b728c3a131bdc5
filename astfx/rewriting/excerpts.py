"""The source text of a live function, class or module, in a form that is a module of its own."""

from __future__ import annotations

import ast
import inspect
import io
import linecache
from types import FunctionType, ModuleType

from astfx.rewriting.errors import NotRewritable
from astfx.rewriting.source import find_definition


def unwrapped(definition: object) -> object:
    """What a method or a decorated function was made from."""
    definition = getattr(definition, "__func__", definition)
    return inspect.unwrap(definition) if callable(definition) and not isinstance(definition, type) else definition


def excerpt(definition: object) -> str:
    """The definition's text, moved to column 0. Raises NotRewritable if there is none to rewrite."""
    if isinstance(definition, ModuleType):
        return _inspected(definition)
    if isinstance(definition, FunctionType):
        text = _function_text(definition)
    elif isinstance(definition, type):
        text = _class_text(definition)
    else:
        raise TypeError(f"expected source text, a function, a class or a module, not {type(definition).__name__}")
    if not text[0].isspace():
        return text
    from astfx.rewriting.spelling import unindented  # imports libcst

    return unindented(text)


def _function_text(function: FunctionType) -> str:
    code = function.__code__
    if code.co_name == "<lambda>":
        raise NotRewritable("a lambda cannot carry the decorator that rewritten source needs; write it with `def`")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise NotRewritable("it is an async function")
    text = find_definition(code, function.__qualname__, function.__globals__).text
    return "".join(inspect.getblock(io.StringIO(text).readlines()))


def _class_text(cls: type) -> str:
    """Goes by the methods' code, since `inspect` cannot find a class that was defined in a notebook."""
    for member in vars(cls).values():
        method = unwrapped(member) if isinstance(member, (FunctionType, staticmethod, classmethod)) else None
        if not isinstance(method, FunctionType):
            continue
        code = method.__code__
        lines = linecache.getlines(code.co_filename, method.__globals__)
        try:
            tree = ast.parse("".join(lines))
        except SyntaxError:
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
                if node.lineno < code.co_firstlineno <= (node.end_lineno or 0):
                    first = (node.decorator_list[0] if node.decorator_list else node).lineno
                    return "".join(lines[first - 1 : node.end_lineno])
    return _inspected(cls)


def _inspected(definition: type | ModuleType) -> str:
    try:
        return inspect.getsource(definition)
    except (OSError, TypeError, SyntaxError):
        raise NotRewritable(f"the source of {definition!r} is not available", no_source=True) from None
