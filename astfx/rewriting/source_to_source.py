"""Rewrites a file's text. Each function is replaced on its own, so everything around it stays byte for byte."""

from __future__ import annotations

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Callable, Sequence
from itertools import takewhile
from types import FunctionType, ModuleType
from typing import NamedTuple

from astfx.quiet import warnings_ignored
from astfx.rewriting.errors import BrokenRewrite, NotRewritable
from astfx.rewriting.excerpts import excerpt, unwrapped
from astfx.rewriting.names import Reserved
from astfx.rewriting.selection import select

_IMPORT = "from astfx.runtime import v1 as {}"
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # `str.splitlines` would also split at a form feed
_PINNED_COMMENT = re.compile(r"#!|\s*#.*coding[:=]")  # these only work on the first lines


class Skipped(NamedTuple):
    """A function that needs rewriting, and was left as it is."""

    line: int
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} is left as it is: {self.reason}"


class Rewrite(NamedTuple):
    text: str
    skipped: list[Skipped]
    matched: set[str]  # the patterns that named a function


def rewrite(source_or_function: str | Callable[..., object] | ModuleType, *, only: str | Sequence[str] = ()) -> str:
    """Python source that computes what the given source does, and that stock `torch.fx.symbolic_trace` can trace.

    Args:
        source_or_function: the text of a module, or a function, method, class or module whose source is available.
        only: names or shell patterns of the functions and classes to rewrite, such as `"Block.forward"`. By default
            every function that needs it is rewritten, except those that only build or describe a model.

    Raises:
        SyntaxError: the text is not valid Python.
        ValueError: a pattern in `only` names nothing.
        NotRewritable: the object has no source, or a function's file has changed since it was imported.
        RuntimeError: the result does not compile, which is a bug in astfx.
    """
    patterns = [only] if isinstance(only, str) else list(only)
    source = source_or_function
    if not isinstance(source, str):
        definition = unwrapped(source)
        source = excerpt(definition)
        if isinstance(definition, FunctionType) and not patterns:
            patterns = ["*"]
    result = rewrite_text(source, patterns)
    if unmatched := [pattern for pattern in patterns if pattern not in result.matched]:
        raise ValueError(f"no function or class is named {unmatched[0]!r}")
    for skipped in result.skipped:
        warnings.warn(f"line {skipped.line}: {skipped}", stacklevel=2)
    return result.text


def rewrite_text(source: str, patterns: Sequence[str] = ()) -> Rewrite:
    """Rewrite a module's text. Raises SyntaxError if it is not valid Python, and BrokenRewrite for such a result."""
    body = source.removeprefix("\ufeff")
    lines = _LINE.findall(body)
    module = _parse(_with_line_feeds(lines))
    imported = _runtime_import(module)
    runtime = (imported and imported.asname) or Reserved.avoiding(body).runtime
    functions, matched = select(module, patterns)
    skipped = []
    # From the bottom up, so that the line numbers still to be used stay right.
    for name, function, mode_decorator in reversed(functions):
        try:
            _replace(lines, function, runtime)
            if mode_decorator is not None:
                _mark_above(lines, mode_decorator, runtime)
        except NotRewritable as error:
            skipped.append(Skipped(function.lineno, name, str(error)))
    if len(skipped) < len(functions):
        if imported is None or imported.lineno > functions[0].node.lineno:
            _add_import(lines, module, _IMPORT.format(runtime))
        _check_compiles("".join(lines))
    return Rewrite(source[: len(source) - len(body)] + "".join(lines), skipped[::-1], matched)


def _parse(text: str) -> ast.Module:
    if "\0" in text:  # Python's own error for this has no line
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SyntaxError("source code cannot contain null bytes", (None, line, None, None))
    try:
        # The parser alone accepts a `break` outside a loop, which rewriting would turn into valid code.
        compile(text, "<source>", "exec", dont_inherit=True)
        return ast.parse(text)
    except (RecursionError, MemoryError):
        raise SyntaxError("too deeply nested for Python's parser") from None


def _replace(lines: list[str], function: ast.FunctionDef, runtime: str) -> None:
    from astfx.rewriting.spelling import stored_form  # imports libcst

    span = slice(function.lineno - 1, function.end_lineno)
    try:
        text = stored_form(_with_line_feeds(lines[span]), function, runtime)
    except SyntaxError as error:
        raise NotRewritable(f"its rewritten form does not compile: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise NotRewritable("it is nested too deeply to rewrite") from None
    newline = _ending(lines[span.start]) or _ending(lines[0]) or "\n"
    lines[span] = _LINE.findall(text.removesuffix("\n").replace("\n", newline) + _ending(lines[span.stop - 1]))


def _mark_above(lines: list[str], decorator: ast.expr, runtime: str) -> None:
    """A second `traceable` starts the trace before a decorator such as `torch.no_grad()` runs, so that it is seen."""
    index = decorator.lineno - 1
    while not lines[index].lstrip().startswith("@"):  # its expression may start on a later line
        index -= 1
    lines.insert(index, f"{lines[index].partition('@')[0]}@{runtime}.traceable{_ending(lines[index])}")


def _runtime_import(module: ast.Module) -> ast.alias | None:
    for statement in module.body:
        if isinstance(statement, ast.ImportFrom) and statement.module == "astfx.runtime":
            for alias in statement.names:
                if alias.name == "v1" and (alias.asname or "").startswith("_fx"):
                    return alias
    return None


def _add_import(lines: list[str], module: ast.Module, statement: str) -> None:
    """Put the import after the docstring and the opening imports, or else above the first statement.

    Only the tokens tell where a logical line starts and ends. A node's position does not, because a form feed before
    it counts as a column, and a semicolon or a backslash may continue its line.
    """
    newline = _ending(lines[0])
    tokens = tokenize.generate_tokens(io.StringIO(_with_line_feeds(lines)).readline)
    opening = module.body[: ast.get_docstring(module) is not None]
    opening += takewhile(lambda node: isinstance(node, (ast.Import, ast.ImportFrom)), module.body[len(opening) :])
    if opening:
        ends = (token.start[0] for token in tokens if token.type == tokenize.NEWLINE)
        lines.insert(next(end for end in ends if end >= opening[-1].lineno), statement + newline)
        return
    index = next(token.start[0] for token in tokens if token.type not in (tokenize.COMMENT, tokenize.NL)) - 1
    while index and lines[index - 1].startswith("#") and not _PINNED_COMMENT.match(lines[index - 1]):
        index -= 1  # a comment stays with the statement below it
    lines.insert(index, statement + newline * 3)


def _check_compiles(text: str) -> None:
    try:
        with warnings_ignored():  # the user has had the compiler's remarks on the original
            compile(text, "<rewritten>", "exec", dont_inherit=True)
    except SyntaxError as error:
        raise BrokenRewrite(
            f"the rewritten source does not compile (its line {error.lineno}: {error.msg}). "
            "This is a bug in astfx; please report it. Your source is unchanged."
        ) from error


def _with_line_feeds(lines: list[str]) -> str:
    return "".join(line.rstrip("\r\n") + "\n" for line in lines)


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]
