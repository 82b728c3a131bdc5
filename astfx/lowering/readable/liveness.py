"""Where each variable holds a value that is still needed. Two variables may share a name if these spans never meet."""

from __future__ import annotations

import ast
import bisect
from collections import defaultdict
from collections.abc import Iterable

from astfx.lowering.readable.syntax import blocks_of, names_in


class Spans:
    """Stretches of the text, which do not overlap. Both ends belong to a stretch."""

    def __init__(self) -> None:
        self.stretches: list[tuple[int, int]] = []

    def add(self, other: Spans) -> None:
        for stretch in other.stretches:
            bisect.insort(self.stretches, stretch)

    def meets(self, other: Spans) -> bool:
        few, many = sorted((self.stretches, other.stretches), key=len)
        for start, end in few:
            position = bisect.bisect(many, (end + 1,))
            if position and many[position - 1][1] >= start:
                return True
        return False


def spans_of(function: ast.FunctionDef) -> dict[str, Spans]:
    walk = _Walk()
    walk.function(function)
    return walk.spans


def _own_names(statement: ast.stmt) -> tuple[list[str], list[str]]:
    """What a statement reads and then assigns, leaving out the blocks inside it."""
    if isinstance(statement, ast.FunctionDef):
        return names_in(*statement.args.defaults), [statement.name]
    parts = [part for part in ast.iter_child_nodes(statement) if not isinstance(part, (ast.stmt, ast.ExceptHandler))]
    read, assigned = names_in(*parts), names_in(*parts, context=ast.Store)
    return read + assigned if isinstance(statement, ast.AugAssign) else read, assigned


def _read_first(block: list[ast.stmt]) -> tuple[set[str], set[str]]:
    """The variables that a block may read before it assigns them, and those that it assigns on every path."""
    needed: set[str] = set()
    known: set[str] = set()
    for statement in block:
        read, assigned = _own_names(statement)
        inner = [] if isinstance(statement, ast.FunctionDef) else [_read_first(each) for each in blocks_of(statement)]
        own = {*assigned, *(handler.name for handler in getattr(statement, "handlers", ()))}
        needed |= set(read).union(*(reads - own for reads, _ in inner)) - known
        if isinstance(statement, ast.With) or len(inner) == 2:  # the two are the arms of an `if`, or of a `try`
            known |= set.intersection(*(stores for _, stores in inner))
        elif not inner:
            known.update(assigned)
    return needed, known


class _Walk:
    """Goes through the text backwards. A read opens a stretch, and the assignment before it closes it."""

    def __init__(self) -> None:
        self.spans: dict[str, Spans] = defaultdict(Spans)
        self._position = 0
        self._open: dict[str, int] = {}  # the live variables, each with the end of its stretch

    def function(self, function: ast.FunctionDef) -> None:
        self._block(function.body)
        self._assign([each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)])
        self._switch(())

    def _read(self, names: Iterable[str]) -> None:
        self._position -= 1
        for name in names:
            self._open.setdefault(name, self._position)

    def _close(self, names: Iterable[str]) -> None:
        for name in names:
            bisect.insort(self.spans[name].stretches, (self._position, self._open.pop(name)))

    def _assign(self, names: list[str]) -> None:
        self._read(names)  # even a value that is never read takes the name for a moment
        self._close(set(names))

    def _switch(self, live: Iterable[str]) -> None:
        """Go on at a place where these are live, such as the end of another arm."""
        live = set(live)
        self._close(self._open.keys() - live)
        self._read(live)

    def _block(self, block: list[ast.stmt]) -> None:
        for statement in reversed(block):
            read, assigned = _own_names(statement)
            if blocks_of(statement):
                self._inside(statement, read, assigned)
            else:
                self._assign(assigned)
            self._read(read)

    def _inside(self, statement: ast.stmt, read: list[str], assigned: list[str]) -> None:
        after = set(self._open)
        match statement:
            case ast.If(_, then, orelse):
                self._block(orelse)
                other = set(self._open)
                self._switch(after)
                self._block(then)
                self._read(other)
            case ast.While(body=body) | ast.For(body=body):
                again = after | (_read_first(body)[0] - set(assigned))
                self._read(again | set(read if isinstance(statement, ast.While) else ()))
                self._block(body)
                self._assign(assigned)
                self._read(again)
            case ast.Try(body, [handler]):
                error = [handler.name] if handler.name else []
                self._read(error)  # Python deletes it at the end of the handler
                self._block(handler.body)
                self._assign(error)
                self._read(after)
                self._block(body)
            case ast.FunctionDef():
                self._switch(())  # all that it needs comes through its parameters
                self.function(statement)
                self._switch(after)
                self._assign(assigned)
            case ast.With(body=body):
                self._block(body)
