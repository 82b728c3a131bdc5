"""Makes a failing program smaller: deletes statements, unwraps blocks, and replaces expressions by their parts."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tests.programs import harness

_Edit = tuple[Any, str, Any]  # a node, one of its fields, and a smaller value for that field


def shrink_failure(source: str, seed: int, outcome: harness.Outcome) -> str:
    """A smaller program with the same verdict in the same mode, which raises no new kind of error by itself."""
    errors = harness.eager_errors(source, seed)

    def still_fails(candidate: str) -> bool:
        try:
            if not harness.eager_errors(candidate, seed) <= errors:
                return False
        except (NameError, AttributeError, TypeError):  # something that the import or `build()` needs is gone
            return False
        (found,) = harness.check(candidate, seed, [outcome.mode])
        return found.verdict == outcome.verdict and _kind(found) == _kind(outcome)

    return shrink(source, still_fails)


def _kind(outcome: harness.Outcome) -> str:
    """Keeps shrinking from sliding from one fault to another."""
    return re.sub(r"'[^']*'|\d+|^call .*, got ", "", outcome.detail)[:30] if outcome.trace else ""


def shrink(source: str, still_fails: Callable[[str], bool]) -> str:
    """The smallest program found for which `still_fails` holds."""
    tree, tried = ast.parse(source), set()
    for edits in (_statement_edits, _expression_edits, _statement_edits):
        position, progressed = 0, False
        while (candidates := list(edits(tree)))[position:] or progressed:
            if position >= len(candidates):
                position, progressed = 0, False
                continue
            node, field, smaller = candidates[position]
            original = getattr(node, field)
            setattr(node, field, smaller)
            text = ast.unparse(tree) + "\n"
            if text not in tried and _compiles(text) and still_fails(text):
                progressed = True
            else:
                setattr(node, field, original)
                position += 1
            tried.add(text)
    return ast.unparse(tree) + "\n"


def _compiles(text: str) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            compile(text, "<candidate>", "exec")
        except SyntaxError:
            return False
    return True


def _counts_turns(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Name) and part.id.startswith("turn") for part in ast.walk(node))


def _ends_a_loop(statement: ast.AST) -> bool:
    """Without these statements a `while` loop might never end."""
    if isinstance(statement, ast.If):
        return _counts_turns(statement.test)
    return isinstance(statement, ast.AugAssign) and _counts_turns(statement.target)


def _statement_edits(node: ast.AST) -> Iterator[_Edit]:
    """Last statements first, since they use what the earlier ones define."""
    for field in ("finalbody", "orelse", "handlers", "cases", "body"):
        block = getattr(node, field, None)
        for index in reversed(range(len(block) if isinstance(block, list) else 0)):
            statement, before, after = block[index], block[:index], block[index + 1 :]
            if isinstance(statement, ast.Pass) and len(block) == 1 and field == "body" or _ends_a_loop(statement):
                continue
            yield node, field, before + after or ([ast.Pass()] if field == "body" else [])
            if isinstance(statement, (ast.If, ast.For, ast.While, ast.With, ast.Try, ast.Match)):
                clauses = [statement, *getattr(statement, "cases", ()), *getattr(statement, "handlers", ())]
                for inner in (getattr(clause, name, []) for clause in clauses for name in ("body", "orelse")):
                    if kept := [each for each in inner if not _ends_a_loop(each)]:
                        yield node, field, before + kept + after
            yield from _statement_edits(statement)


def _parts(expression: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(expression):
        if isinstance(child, ast.expr) and not isinstance(child, (ast.Starred, ast.Slice, ast.FormattedValue)):
            yield child
            if isinstance(child, ast.Attribute):
                yield child.value


def _expression_edits(node: ast.AST) -> Iterator[_Edit]:
    if _ends_a_loop(node) or isinstance(node, (ast.JoinedStr, ast.arguments, ast.pattern)):
        return
    for field, value in ast.iter_fields(node):
        # What a loop iterates bounds it, and so does what a counter starts from.
        if field in ("iter", "bases", "decorator_list") or isinstance(node, ast.Assign) and _counts_turns(node):
            continue
        for index, child in enumerate(value if isinstance(value, list) else [value]):
            if not isinstance(child, ast.AST):
                continue
            if isinstance(child, ast.expr) and field not in ("func", "target", "targets") and not _counts_turns(child):
                for part in _parts(child):
                    yield node, field, [*value[:index], part, *value[index + 1 :]] if isinstance(value, list) else part
            if field == "elts" and isinstance(getattr(node, "ctx", None), ast.Load):
                yield node, field, value[:index] + value[index + 1 :]
            yield from _expression_edits(child)
