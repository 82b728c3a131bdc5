"""Moves each value that is used once, and has no name in the model, into the expression that uses it.

No operation changes its place. A statement moves only into the very next one, and only to a position before which that
one evaluates nothing but variables, constants and names such as `self.linear` or `torch.cat`. So after `a = f(x)` and
`b = g(x)`, both move into `a + b`, but only `b` moves into `b + a`, since `g` would otherwise run before `f`.
"""

from __future__ import annotations

import ast
import enum
import itertools
import types
from collections import Counter
from collections.abc import Iterator

from astfx.ir.nodes import PARAMETER
from astfx.lowering.readable.draft import Draft
from astfx.lowering.readable.syntax import all_blocks, assigned_name, assignment, names_in, pairs_of

_LONGEST = 200  # of a statement that takes in a further value
_SHORT = 32  # a value such as `x.shape[0]` is not worth a line, however long its user is
_LITERALS = (ast.Constant, ast.Tuple, ast.List, ast.Dict)


def inline_temporaries(function: ast.FunctionDef, draft: Draft) -> None:
    reads, stores = Counter(names_in(function)), Counter(names_in(function, context=ast.Store))
    temporaries = {name for name, each in draft.variables.items() if not each.is_models}
    temporaries = {name for name in temporaries if reads[name] == stores[name] == 1}
    for block in all_blocks(function):
        done: list[tuple[ast.stmt, int]] = []  # each with its length
        for statement in block:
            length = len(draft.lines[statement.lineno - 2].strip())
            first_values = []  # of a loop's variables. Copying them does nothing that its bound could notice.
            while isinstance(statement, ast.For) and done and _is_plain_copy(done[-1][0]):
                first_values.append(done.pop())
            while done and (name := assigned_name(done[-1][0])) in temporaries:
                previous, added = done[-1][0], done[-1][1] - 2 * len(name) - len(" = ")
                if (added > _SHORT and length + added > _LONGEST) or not _move(previous, statement, draft):
                    break
                length += added
                done.pop()
            done += [*reversed(first_values), (statement, length)]
        block[:] = [each for statement, _ in done for each in _augmented(statement, draft)]


def _move(previous: ast.stmt, statement: ast.stmt, draft: Draft) -> bool:
    """Put the value of `previous` in place of its variable, if that keeps the order of evaluation."""
    ((variable, value),) = pairs_of(previous)
    node = draft.variables[variable.id].node
    if node is None or isinstance(value, _LITERALS) or draft.is_augmented(previous) or _only_copies(statement):
        return False
    if draft.origin(previous) is not node:  # it copies a region's result
        return False
    for step in _steps(statement, draft):
        if isinstance(step, ast.Name) and step.id == variable.id:
            _Replacing(step, value).generic_visit(statement)
            return True
        if step is _Step.OPERATION or (step is _Step.PATH and draft.may_rebind(node)):
            break
        # The lookup of a method fails if the receiver is of another type. It comes first in the model too, unless the
        # value was computed earlier and handed to a function.
        if step is _Step.LOOKUP and (PARAMETER in node.meta or draft.effects.of(node)):
            break
    return False


def _is_plain_copy(statement: ast.stmt) -> bool:
    return assigned_name(statement) is not None and isinstance(pairs_of(statement)[0][1], (ast.Name, ast.Constant))


def _only_copies(statement: ast.stmt) -> bool:
    """A region's results are copied at its end. `variables` does away with such copies, and keeps better names."""
    pairs = pairs_of(statement)
    return len(pairs) > 1 or any(isinstance(value, ast.Name) for _, value in pairs)


class _Step(enum.Enum):
    PATH = "the read of a layer or weight, such as `self.layers[0].norm`"
    LOOKUP = "in `x.view(n)`, finding the method, which happens before `n` is evaluated"
    OPERATION = "anything that may raise or have an effect"


def _steps(tree: ast.AST, draft: Draft) -> Iterator[ast.Name | _Step]:
    """What surely happens when `tree` runs, in order: reads of variables, and other steps."""

    def each(*parts: ast.AST | None) -> Iterator[ast.Name | _Step]:
        return (step for part in parts if part is not None for step in _steps(part, draft))

    match tree:
        case ast.Name(ctx=ast.Load()):
            yield tree
        case ast.Name() | ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            pass
        case ast.Attribute() if _is_global(tree, draft):
            pass
        case ast.Attribute() | ast.Subscript() | ast.Call(ast.Name()) if ast.unparse(tree) in draft.paths:
            yield _Step.PATH
        case ast.Call(ast.Attribute(receiver) as method, args, keywords) if not (
            _is_global(method, draft) or ast.unparse(method) in draft.paths
        ):
            yield from (*each(receiver), _Step.LOOKUP, *each(*args, *keywords), _Step.OPERATION)
        case ast.Assign(targets, value):
            yield from each(value, *targets)
        case ast.Dict(keys, values):
            yield from each(*itertools.chain.from_iterable(zip(keys, values)))
        case ast.If(first) | ast.IfExp(first) | ast.For(iter=first) | ast.With([ast.withitem(first)]):
            yield from (*each(first), _Step.OPERATION)
        case ast.While() | ast.Try() | ast.FunctionDef():
            yield _Step.OPERATION
        case _:
            yield from each(*(part for part in ast.iter_child_nodes(tree) if isinstance(part, (ast.expr, ast.keyword))))
            if not isinstance(tree, (ast.Tuple, ast.List, ast.Slice, ast.keyword)):
                yield _Step.OPERATION


def _is_global(tree: ast.expr, draft: Draft) -> bool:
    """Whether this is something in an imported module, such as `torch.float32`."""
    while isinstance(tree, ast.Attribute):
        tree = tree.value
    return isinstance(tree, ast.Name) and isinstance(draft.globals.get(tree.id), types.ModuleType)


class _Replacing(ast.NodeTransformer):
    def __init__(self, variable: ast.Name, value: ast.expr) -> None:
        self._variable, self._value = variable, value

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.stmt):  # the variable is in the header, so the blocks need no search
            return node
        return self._value if node is self._variable else self.generic_visit(node)


def _augmented(statement: ast.stmt, draft: Draft) -> list[ast.stmt]:
    """The draft's `c = a + b` for an in-place operator becomes `c = a` and `c += b`."""
    match statement:
        case ast.Assign([ast.Name(name) as target], ast.BinOp(left, op, right)) if draft.is_augmented(statement):
            update = ast.copy_location(ast.AugAssign(ast.Name(name, ast.Store()), op, right), statement)
            return [assignment([(target, left)], statement), update]
    return [statement]
