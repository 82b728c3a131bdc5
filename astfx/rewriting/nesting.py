"""The shape of a function's blocks, and how many of CPython's twenty nested blocks their lowered forms take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import libcst as cst

_Clause: TypeAlias = (
    cst.If | cst.Else | cst.MatchCase | cst.For | cst.While | cst.With | cst.Try | cst.ExceptHandler | cst.Finally
)

MAX_DEPTH = 19  # newer versions of Python spend the twentieth around the body of a generator
TRY_DEPTH = 4  # `for`, `with`, and two more around the body, a handler or a `finally` body alike


class Heights:
    """The number of nested blocks in a statement's lowered form, if every arm gets its `with _f`."""

    def __init__(self) -> None:
        self._known: dict[cst.CSTNode, int] = {}

    def of(self, statement: cst.CSTNode) -> int:
        if statement not in self._known:
            self._known[statement] = max(
                (
                    blocks + self.of(inner)
                    for blocks, clause in _clauses(statement)
                    if clause is not None
                    for inner in clause.body.body
                ),
                default=0,
            )
        return self._known[statement]


def _clauses(statement: cst.CSTNode) -> list[tuple[int, _Clause | None]]:
    """Each clause that has a body, with the number of blocks that lowering opens around that body."""
    if isinstance(statement, cst.If):
        return [(1, arm) for arm in arms_of(statement)]
    if isinstance(statement, cst.Match):
        return [(1, case) for case in statement.cases]
    if isinstance(statement, (cst.For, cst.While)):
        return [(2, statement), (1, statement.orelse)]
    if isinstance(statement, cst.With):
        return [(len(statement.items), statement)]
    if isinstance(statement, cst.Try):
        blocks = TRY_DEPTH * (2 if statement.handlers and statement.finalbody else 1)
        inner = (statement, *statement.handlers, statement.orelse)
        return [(TRY_DEPTH, statement.finalbody), *((blocks, clause) for clause in inner)]
    return []


def arms_of(branch: cst.If) -> Iterator[cst.If | cst.Else]:
    arm: cst.If | cst.Else | None = branch
    while arm is not None:
        yield arm
        arm = arm.orelse if isinstance(arm, cst.If) else None


def statements_of(suite: cst.BaseSuite) -> list[cst.BaseStatement]:
    """The statements of a block or a one-line body, with each line cut after an exit or a docstring."""
    if isinstance(suite, cst.SimpleStatementSuite):
        return _cut(cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace))
    return [piece for statement in cst.ensure_type(suite, cst.IndentedBlock).body for piece in _cut(statement)]


def _cut(line: cst.BaseStatement) -> list[cst.BaseStatement]:
    if isinstance(line, cst.SimpleStatementLine):
        for index, part in enumerate(line.body[:-1]):
            if isinstance(part, (cst.Return, cst.Break, cst.Continue)) or is_docstring(part):
                start = [*line.body[:index], part.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)]
                rest = line.with_changes(body=line.body[index + 1 :], leading_lines=())
                return [cst.SimpleStatementLine(start, line.leading_lines), *_cut(rest)]
    return [line]


def is_docstring(part: cst.BaseSmallStatement) -> bool:
    if not isinstance(part, cst.Expr) or not isinstance(part.value, (cst.SimpleString, cst.ConcatenatedString)):
        return False
    return part.value.evaluated_value is not None  # None for a concatenation with an f-string
