"""Finds the tree that a live function was compiled from."""

from __future__ import annotations

import ast
import copy
import functools
import io
import linecache
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from astfx.rewriting.compiling import all_codes, compile_like, strip_header
from astfx.rewriting.errors import NotRewritable
from astfx.rewriting.files import decode
from astfx.rewriting.fingerprint import same_code
from astfx.rewriting.names import is_private

_Function: TypeAlias = ast.FunctionDef | ast.Lambda
_Found: TypeAlias = tuple[_Function, str | None]  # with the name of its innermost enclosing class


class Definition(NamedTuple):
    function: ast.FunctionDef | ast.Lambda  # the caller's own copy, without decorators, defaults and annotations
    class_name: str | None  # the innermost enclosing class, if it matters for private names
    text: str


def find_definition(code: CodeType, qualname: str, namespace: dict[str, Any]) -> Definition:
    """The definition of `code`, checked against it, so that an edited file never yields the wrong function."""
    has_text = False
    for lines in _versions(code.co_filename, namespace):
        has_text = True
        for definition in _candidates(code, lines):
            strip_header(definition.function)
            try:
                compiled = compile_like(code, qualname, definition.function, definition.class_name)
            except SyntaxError:
                continue
            if same_code(code, compiled, definition.function):
                return definition
            # A call with many arguments compiles quite differently if its receiver is a name that the file imports.
            imported = _imported_names(_parse("".join(lines)))
            compiled = compile_like(code, qualname, definition.function, definition.class_name, imported=imported)
            if same_code(code, compiled, definition.function):
                return definition
    # Code from `exec` shares a name such as "<string>" with whatever else has left text under it.
    if not has_text or code.co_filename == "<string>":
        raise NotRewritable(f"its source is not available ({code.co_filename})", no_source=True)
    raise NotRewritable(
        f"{code.co_filename}:{code.co_firstlineno} does not match the code that is running; "
        "the file may have been edited since it was imported"
    )


def _imported_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.alias) and child.name != "*":
            yield child.asname or child.name.partition(".")[0]
        elif not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.expr)):
            yield from _imported_names(child)


def lines_of(code: CodeType, namespace: dict[str, Any]) -> list[str]:
    """The lines that `code` points at, unchecked. Empty if there is no source."""
    return next(_versions(code.co_filename, namespace), [])[code.co_firstlineno - 1 : _last_line(code)]


def _versions(filename: str, namespace: dict[str, Any]) -> Iterator[list[str]]:
    """The file's lines as `linecache` remembers them, which covers notebooks, and then as they are now."""
    if filename.startswith("<frozen "):
        filename = namespace.get("__file__") or filename
    try:
        remembered = linecache.getlines(filename, namespace)
    except (SyntaxError, ValueError):  # zipimport assumes UTF-8
        remembered = []
    if remembered:
        yield remembered
    try:
        loader = namespace.get("__loader__")
        if loader is not None and hasattr(loader, "get_data"):
            data = loader.get_data(filename)
        else:
            with open(filename, "rb") as file:
                data = file.read()
        current = io.StringIO(decode(data)[0], newline=None).readlines()
    except (OSError, SyntaxError, ValueError):
        return
    if current and current != remembered:
        yield current


def _candidates(code: CodeType, lines: list[str]) -> Iterator[Definition]:
    if code.co_name != "<lambda>":
        yield from _cut_out(code, lines)
    for function, class_name in _by_position(code, _functions_by_line("".join(lines)).get(code.co_firstlineno, [])):
        text = "".join(lines[code.co_firstlineno - 1 : function.end_lineno])
        yield Definition(_copied(function), class_name, text)


def _cut_out(code: CodeType, lines: list[str]) -> Iterator[Definition]:
    """Guess the function's extent from its indentation, which saves parsing the whole file."""
    start, end = code.co_firstlineno - 1, _last_line(code)
    if end > len(lines):
        return
    indent = _indentation(lines[start])
    while end < len(lines) and (_indentation(lines[end]) > indent or lines[end].lstrip()[:1] in ("", "#", ")")):
        end += 1
    text = "".join(lines[start:end])
    if any(map(is_private, re.findall(r"\b__\w+", text))):  # only the whole file tells which class mangles them
        return
    # An `if` absorbs the indentation. Removing it would move columns and change multi-line strings.
    module = _parse("\n" * (start - 1) + "if 1:\n" + text if indent else "\n" * start + text)
    first = module.body[0] if module.body else None
    statements = first.body if indent and isinstance(first, ast.If) else module.body
    if statements and isinstance(statements[0], ast.FunctionDef):
        yield Definition(statements[0], None, text)


def _by_position(code: CodeType, found: list[_Found]) -> list[_Found]:
    """Of several lambdas on a line, put first the innermost one that spans all of `code`'s instructions."""
    if len(found) < 2 or not hasattr(code, "co_positions"):
        return found
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]

    def rank(entry: _Found) -> tuple[bool, int]:
        node = entry[0]
        inside = all((node.lineno, node.col_offset) <= at < (node.end_lineno, node.end_col_offset) for at in starts)
        return not inside, -node.col_offset

    return sorted(found, key=rank)


@functools.lru_cache(maxsize=8)
def _functions_by_line(source: str) -> dict[int, list[_Found]]:
    """Each function of a file, with its innermost enclosing class, under the first line of its code."""
    found: dict[int, list[_Found]] = {}
    pending: list[tuple[ast.AST, str | None]] = [(_parse(source), None)]
    while pending:
        node, class_name = pending.pop()
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            first = next(iter(getattr(node, "decorator_list", ())), node)
            found.setdefault(first.lineno, []).append((node, class_name))
        for child in ast.iter_child_nodes(node):
            if isinstance(node, ast.ClassDef) and isinstance(child, ast.stmt):  # not its bases or decorators
                pending.append((child, node.name))
            else:
                pending.append((child, class_name))
    return found


def _copied(tree: _Function) -> _Function:
    """A deep copy. `copy.deepcopy` is slower, and overflows the stack on a long `elif` chain."""
    root = copy.copy(tree)
    pending: list[ast.AST] = [root]

    def shallow(value: object) -> object:
        if isinstance(value, ast.AST) and value._fields:
            value = copy.copy(value)
            pending.append(value)
        return value

    while pending:
        node = pending.pop()
        for name, value in ast.iter_fields(node):
            setattr(node, name, [shallow(item) for item in value] if isinstance(value, list) else shallow(value))
    return root


def _parse(source: str) -> ast.Module:
    """The tree of `source`, or an empty module if it is not valid Python."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _last_line(code: CodeType) -> int:
    return max(code.co_firstlineno, *(line or 0 for inner in all_codes(code) for _, _, line in inner.co_lines()))


def _indentation(line: str) -> int:
    """Python counts it from the last form feed on."""
    return len(line[: len(line) - len(line.lstrip(" \t\f"))].rpartition("\f")[2])
