"""Rewrites of control flow and copies into what a person would write."""

from __future__ import annotations

import ast
import copy
from collections import Counter

from astfx.lowering.readable.draft import Draft
from astfx.lowering.readable.syntax import all_blocks, assigned_name, assignment, names_in, pairs_of


def return_from_arms(block: list[ast.stmt], draft: Draft) -> None:
    """A branch whose only result is returned at once returns from its arms, as a model with an early `return` does."""
    match block:
        case [*_, ast.If() as branch, ast.Return(ast.Name(name))] if name in draft.variables:
            arms = _arms(branch)
            if not draft.variables[name].is_models and all(arm and assigned_name(arm[-1]) == name for arm in arms):
                block.pop()
                for arm in arms:
                    arm[-1] = ast.copy_location(ast.Return(pairs_of(arm[-1])[0][1]), arm[-1])
                    return_from_arms(arm, draft)


def _arms(branch: ast.If) -> list[list[ast.stmt]]:
    arms = [branch.body]
    while len(branch.orelse) == 1 and isinstance(branch.orelse[0], ast.If):
        branch = branch.orelse[0]
        arms.append(branch.body)
    return [*arms, branch.orelse]


def only_reads(function: ast.FunctionDef) -> set[ast.AST]:
    """Each read of a variable that is read nowhere else. This must be asked before variables come to share names."""
    counts = Counter(names_in(function))
    return {node for node in ast.walk(function) if isinstance(node, ast.Name) and counts[node.id] == 1}


def tidy(function: ast.FunctionDef, read_once: set[ast.AST]) -> None:
    """For after the variables have their names, which turns many copies into `x = x`."""
    for block in all_blocks(function):
        done: list[ast.stmt] = []
        for statement in block:
            if isinstance(statement, ast.If):
                done += _branch(statement)
            elif isinstance(statement, ast.While):
                _test_in_header(statement, done)
                done.append(statement)
            elif isinstance(statement, ast.For):
                _without_flag(statement, read_once)
                done.append(statement)
            elif pairs_of(statement):
                done += _one_by_one(statement)
            elif not isinstance(statement, ast.Pass):
                done.append(statement)
            if isinstance(statement, ast.Raise):
                break
        block[:] = done


def _one_by_one(statement: ast.stmt) -> list[ast.stmt]:
    """`a, b = x, y` as one statement for each, unless an assignment would change a later value, as in a swap."""
    pairs = [pair for pair in pairs_of(statement) if not (isinstance(pair[1], ast.Name) and pair[1].id == pair[0].id)]
    assigned: set[str] = set()
    for target, value in pairs:
        if assigned.intersection(names_in(value)):
            return [assignment(pairs, statement)]
        assigned.add(target.id)
    return [assignment([pair], statement) for pair in pairs]


def _branch(branch: ast.If) -> list[ast.stmt]:
    if branch.orelse and not branch.body:
        branch.test = _negated(branch.test)
        branch.body, branch.orelse = branch.orelse, []
    if branch.body and isinstance(branch.body[-1], (ast.Return, ast.Raise, ast.Break)):
        rest, branch.orelse = branch.orelse, []
        return [branch, *rest]
    return [branch]


def _test_in_header(loop: ast.While, before: list[ast.stmt]) -> None:
    """The graph computes a loop's test before the loop and again at the end of its body. Often once will do.

    again = x.max() > 1
    y = x                        y = x
    while again:          ->     while y.max() > 1:
        y = y / 2                    y = y / 2
        again = y.max() > 1
    """
    again = loop.test.id if isinstance(loop.test, ast.Name) else None
    if not loop.body or assigned_name(loop.body[-1]) != again or again in names_in(loop.body[-1]):
        return
    ((_, test),) = pairs_of(loop.body[-1])
    at_first = test
    for position in reversed(range(len(before))):
        if (name := assigned_name(before[position])) is None:
            return
        ((_, value),) = pairs_of(before[position])
        if name == again:
            break
        if not isinstance(value, (ast.Name, ast.Constant)) or again in names_in(value):
            return
        at_first = _Substitution(name, value).visit(copy.deepcopy(at_first))
    else:
        return
    if ast.dump(value) == ast.dump(at_first):
        loop.test = test
        del before[position], loop.body[-1]
    elif isinstance(value, ast.Constant) and value.value is True:
        loop.test, loop.body[-1:] = value, _break_unless(test, loop.body[-1])
        del before[position]


def _break_unless(test: ast.expr, like: ast.stmt) -> list[ast.stmt]:
    leaving: list[ast.stmt] = [ast.copy_location(ast.Break(), like)]
    if isinstance(test, ast.Constant):
        return [] if test.value else leaving
    return [ast.copy_location(ast.If(_negated(test), leaving, []), like)]


def _break_in_arms(body: list[ast.stmt], flag: str) -> bool:
    """Where each arm of the body's last branch ends by setting the flag, it can leave the loop itself."""
    if not body or not isinstance(body[-1], ast.If):
        return False
    arms = _arms(body[-1])
    if not all(arm and assigned_name(arm[-1]) == flag and flag not in names_in(arm[-1]) for arm in arms):
        return False
    for arm in arms:
        arm[-1:] = _break_unless(pairs_of(arm[-1])[0][1], arm[-1])
    body[-1:] = _branch(body[-1])
    return True


def _without_flag(loop: ast.For, flags: set[ast.AST]) -> None:
    match loop.body:
        case [*rest, ast.If(ast.UnaryOp(ast.Not(), ast.Name(name) as flag), [ast.Break()], [])] if flag in flags:
            if _break_in_arms(rest, name):
                loop.body[:] = rest


def _negated(test: ast.expr) -> ast.expr:
    is_negation = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
    return test.operand if isinstance(test, ast.UnaryOp) and is_negation else ast.UnaryOp(ast.Not(), test)


class _Substitution(ast.NodeTransformer):
    def __init__(self, name: str, value: ast.expr) -> None:
        self._name, self._value = name, value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._value if node.id == self._name else node
