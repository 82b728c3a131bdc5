"""Decides whether source text is what a live code object was compiled from, by compiling it and comparing."""

from __future__ import annotations

import ast
import dis
import inspect
from collections.abc import Iterator
from types import CodeType

from astfx.rewriting.compiling import all_codes

# How `module.function()` compiles depends on whether the file imports `module`, which one function does not show.
_IGNORED = frozenset({"PUSH_NULL", "NOP", "EXTENDED_ARG"})
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR"}
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NAMING = frozenset(dis.hasname + dis.haslocal + dis.hasfree)
_KIND_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


def same_code(live: CodeType, compiled: CodeType, function: ast.AST) -> bool:
    """Whether `compiled`, made from `function`, does what `live` does."""
    if _signature(live) != _signature(compiled):
        return False
    if any("@pytest_ar" in code.co_names for code in all_codes(live)):
        return _same_but_for_asserts(live, compiled, function)
    return _verbatim(live) == _verbatim(compiled) or _fingerprint(live) == _fingerprint(compiled)


def _verbatim(code: CodeType) -> tuple[object, ...]:
    """Stricter than `_fingerprint`, and much cheaper, as it decodes no instructions."""
    constants = [_verbatim(value) if isinstance(value, CodeType) else _constant(value) for value in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_cellvars
    return _signature(code), code.co_code, names, constants, getattr(code, "co_exceptiontable", None)


def _signature(code: CodeType) -> tuple[object, ...]:
    count = code.co_argcount + code.co_kwonlyargcount
    kind = code.co_flags & _KIND_FLAGS
    return code.co_argcount, code.co_posonlyargcount, code.co_varnames[:count], code.co_freevars, kind


def _fingerprint(code: CodeType) -> tuple[object, ...]:
    kept: list[dis.Instruction] = []
    index_at: dict[int, int] = {}
    for instruction in dis.get_instructions(code):
        index_at[instruction.offset] = len(kept)
        if instruction.opname not in _IGNORED:
            kept.append(instruction)
    steps = [
        (
            _SYNONYMS.get(step.opname, step.opname),
            index_at[step.argval] if step.opcode in _JUMPS else _operand(code, step),
        )
        for step in kept
    ]
    # From Python 3.11 on, the extent of a `try` or `with` body is in a table and not in the instructions.
    handlers = [
        [index_at.get(offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in getattr(dis.Bytecode(code), "exception_entries", ())
    ]
    return _signature(code), steps, handlers


def _operand(code: CodeType, step: dis.Instruction) -> object:
    if step.opcode in dis.hasconst and step.arg is not None:
        return _constant(code.co_consts[step.arg])
    return step.argval if step.opcode in _NAMING else step.arg


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return _fingerprint(value)
    if isinstance(value, (tuple, frozenset)):
        return type(value)(map(_constant, value))
    if isinstance(value, str):
        return value.rpartition("<locals>.")[2]  # Python 3.10 does not record the qualified name to compile under
    return type(value), repr(value) if isinstance(value, (float, complex)) else value  # 0.0 == -0.0, and 1 == True


def _same_but_for_asserts(live: CodeType, compiled: CodeType, function: ast.AST) -> bool:
    """The weaker check for code whose `assert` statements pytest has rewritten.

    Other lines must use the same names, constants and operators in the same order. The names and the compared
    constants of an `assert` must occur on its lines.
    """
    expected, found = _mentions_by_line(compiled), _mentions_by_line(live)
    for statement in ast.walk(function):
        if isinstance(statement, ast.Assert):
            lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
            present = {mention for line in lines for mention in found.pop(line, ())}
            needed = {mention for line in lines for mention in expected.pop(line, ()) if mention[0] == "name"}
            needed.update(("constant", _constant(value)) for value in _compared_constants(statement))
            if present and not needed <= present:
                return False
    return expected == found


def _compared_constants(statement: ast.Assert) -> Iterator[object]:
    operands = [statement.test.left, *statement.test.comparators] if isinstance(statement.test, ast.Compare) else []
    return (node.value for node in operands if isinstance(node, ast.Constant) and node.value is not None)


def _mentions_by_line(outermost: CodeType) -> dict[int, list[tuple[str, object]]]:
    lines: dict[int, dict[tuple[str, object], None]] = {}
    for code in all_codes(outermost):
        line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        for step in dis.get_instructions(code):
            line = line_at.get(step.offset)
            for mention in _mentions(code, step) if line else ():
                lines.setdefault(line or 0, {})[mention] = None
    return {line: list(mentions) for line, mentions in lines.items()}


def _mentions(code: CodeType, step: dis.Instruction) -> list[tuple[str, object]]:
    if step.opcode in _NAMING:
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        return [("name", name) for name in names if not name.startswith("@")]
    if step.opcode in dis.hasconst and step.arg is not None:
        value = code.co_consts[step.arg]
        return [] if value is None or isinstance(value, CodeType) else [("constant", _constant(value))]
    if step.opname.startswith(("BINARY_", "INPLACE_", "UNARY_", "COMPARE_", "IS_", "CONTAINS_")):
        return [(step.opname, step.arg)]
    return []
