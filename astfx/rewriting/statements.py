"""Stage 1 for statements: branches, loops and exits become calls on the function's frame.

Bodies stay inline, in the function's own frame. docs/rewriting.md shows each form.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import libcst as cst

from astfx.rewriting.errors import NotRewritable
from astfx.rewriting.expressions import ExpressionLowering
from astfx.rewriting.matching import case_test
from astfx.rewriting.nesting import MAX_DEPTH, TRY_DEPTH, Heights, arms_of, is_docstring, statements_of
from astfx.rewriting.scopes import Scope
from astfx.rewriting.templates import Templates

_EXITS: dict[type, str] = {cst.Return: "return", cst.Break: "break", cst.Continue: "continue"}
_NO_EXITS: frozenset[str] = frozenset()


class Lowered(NamedTuple):
    statements: list[cst.BaseStatement]
    exits: frozenset[str] = _NO_EXITS  # the kinds of exit that may be pending afterwards


class FunctionLowering:
    """Lowers one `def`. `scopes` yields its scope, and then those of the functions nested in it, in source order.

    Throughout, `depth` is the number of blocks that CPython has open around the code being generated.
    """

    def __init__(
        self,
        function: cst.FunctionDef,
        code: Templates,
        scopes: Iterator[Scope],
        expression_lowering: type[ExpressionLowering] = ExpressionLowering,
    ) -> None:
        self._function = function
        self._code = code
        self._scopes = scopes
        self._scope = next(scopes)
        self._expressions = expression_lowering(code, function.params)
        self._heights = Heights()
        self._matches = 0

    def lowered(self) -> cst.FunctionDef:
        body = statements_of(self._function.body)
        top = 0
        while top < len(body) and _stays_on_top(body[top], top):
            top += 1
        if self._scope.needs_frame:
            variables = self._expressions.variables(self._scope.variables)
            inside = self._sequence(body[top:], depth=1).statements
            rest = [
                self._code.block("with _fx.Frame(lambda: VARIABLES) as _f", inside, VARIABLES=variables),
                self._code.line("return _f.result()"),
            ]
        else:
            rest = [self._plain(statement) for statement in body[top:]]
        # An annotation makes a name local without giving it a value.
        locals_ = [name for name in self._expressions.rebound if name not in self._scope.declared]
        annotations = [self._code.line("NAME: object", NAME=cst.Name(name)) for name in locals_]
        return self._function.with_changes(body=_refilled(self._function.body, [*body[:top], *annotations, *rest]))

    def _plain(self, statement: cst.BaseStatement) -> cst.BaseStatement:
        """Lower a statement that has no control flow of its own."""
        if isinstance(statement, cst.SimpleStatementLine):
            return self._expressions.lower(statement)
        if not isinstance(statement, cst.FunctionDef) or statement.asynchronous:
            return statement
        nested = FunctionLowering(statement, self._code, self._scopes, type(self._expressions)).lowered()
        return nested.with_changes(
            decorators=[self._expressions.lower(decorator) for decorator in statement.decorators],
            params=self._expressions.lower(statement.params),
        )

    def _statement(self, statement: cst.BaseStatement, depth: int) -> Lowered:
        form = _FORMS.get(type(statement))
        if form is None:
            return Lowered([self._plain(statement)])
        lowered = form(self, statement, depth)
        lowered.statements[0] = lowered.statements[0].with_changes(leading_lines=_leading_lines(statement))
        return lowered

    def _sequence(self, statements: Sequence[cst.BaseStatement], depth: int) -> Lowered:
        pieces: list[list[cst.BaseStatement]] = [[]]
        exits = _NO_EXITS
        for statement in statements:
            lowered = self._statement(statement, depth)
            pieces[-1] += lowered.statements
            exits |= lowered.exits
            if lowered.exits:
                pieces.append([])
        return Lowered(self._guarded(pieces), exits)

    def _guarded(self, pieces: list[list[cst.BaseStatement]]) -> list[cst.BaseStatement]:
        """Put each piece but the first under a guard. The guards stand in a row, so that they add no depth."""
        statements = list(pieces[0])
        for first, *others in filter(None, pieces[1:]):
            guard = self._code.block("if _f.live()", [first.with_changes(leading_lines=()), *others])
            statements.append(guard.with_changes(leading_lines=_leading_lines(first)))
        return statements

    def _suite(self, suite: cst.BaseSuite, depth: int) -> tuple[cst.IndentedBlock, frozenset[str]]:
        statements, exits = self._sequence(statements_of(suite), depth)
        return _refilled(suite, statements), exits

    def _arm(self, suite: cst.BaseSuite, depth: int) -> tuple[cst.IndentedBlock, frozenset[str]]:
        """A body under `with _f`, where a tracer can catch what it raises.

        A body that is too tall for one more block gets a `with _f` around each run of statements that is not.
        """
        runs: list[tuple[bool, list[cst.BaseStatement]]] = []
        for statement in statements_of(suite):
            fits = depth + 1 + self._heights.of(statement) <= MAX_DEPTH
            if fits and runs and runs[-1][0]:
                runs[-1][1].append(statement)
            else:
                runs.append((fits, [statement]))
        pieces, exits = [], _NO_EXITS
        for fits, run in runs:
            lowered = self._sequence(run, depth + fits)
            pieces.append([self._code.block("with _f", lowered.statements)] if fits else lowered.statements)
            exits |= lowered.exits
        return _refilled(suite, self._guarded(pieces)), exits

    def _line(self, line: cst.SimpleStatementLine, depth: int) -> Lowered:
        last = line.body[-1]  # `statements_of` ends a line at an exit
        kind = _EXITS.get(type(last))
        if kind is None:
            return Lowered([self._expressions.lower(line)])
        if isinstance(last, cst.Return):
            value = cst.Name("None") if last.value is None else self._expressions.value(last.value)
            call = self._code.expression("_f.return_(VALUE)", VALUE=value)
        else:
            call = self._code.expression(f"_f.{kind}_()")
        body = [*map(self._expressions.lower, line.body[:-1]), cst.Expr(call)]
        return Lowered([line.with_changes(body=body)], frozenset({kind}))

    def _if(self, node: cst.If, depth: int) -> Lowered:
        statements: list[cst.BaseStatement] = []
        exits = _NO_EXITS
        for arm in arms_of(node):
            test = arm.test if isinstance(arm, cst.If) else None
            suite = arm.body
            if test is None:
                header, holes = "if _f.else_()", {}
            elif arm is node:
                header, holes = "if _f.if_(TEST)", {"TEST": self._expressions.test(test)}
            elif self._expressions.can_defer(test):
                header, holes = "if _f.elif_(TEST)", {"TEST": self._expressions.thunk(test, as_test=True)}
            else:  # the test has to run in this frame, so the rest of the chain becomes a branch of its own
                header, holes = "if _f.else_()", {}
                suite = cst.IndentedBlock([cst.If(test, arm.body, cst.ensure_type(arm, cst.If).orelse)])
            body, arm_exits = self._arm(suite, depth)
            statements.append(self._code.block(header, body, **holes).with_changes(leading_lines=arm.leading_lines))
            exits |= arm_exits
            if not holes:
                break
        return Lowered([*statements, self._code.line("_f.end_if()")], exits)

    def _match(self, node: cst.Match, depth: int) -> Lowered:
        # Each `match` has a variable of its own: a tracer comes back to the later cases after it has run an arm.
        self._matches += 1
        names = self._code.names
        subject = names.subject + (str(self._matches) if self._matches > 1 else "")
        branch: cst.If | cst.Else | None = None
        for case in reversed(node.cases):
            test = case_test(case, subject, names.runtime)
            if branch is None and len(node.cases) > 1 and isinstance(test, cst.Name):  # `case _`
                branch = cst.Else(case.body, leading_lines=case.leading_lines)
            else:
                branch = cst.If(test, case.body, branch, leading_lines=case.leading_lines)
        value = self._expressions.value(node.subject)
        assignment = self._code.line("NAME = VALUE", NAME=cst.Name(subject), VALUE=value)
        statements, exits = self._if(cst.ensure_type(branch, cst.If), depth)
        return Lowered([assignment.with_changes(trailing_whitespace=node.whitespace_after_colon), *statements], exits)

    def _loop(self, node: cst.For | cst.While, depth: int) -> Lowered:
        option = ", orelse=True" if node.orelse else ""
        if isinstance(node, cst.For):
            header = f"for TARGET in _f.for_(ITERABLE{option})"
            holes = {"TARGET": self._expressions.lower(node.target), "ITERABLE": self._expressions.value(node.iter)}
        elif self._expressions.can_defer(node.test):
            header = f"for _round in _f.while_(TEST{option})"
            holes = {"TEST": self._expressions.thunk(node.test, as_test=True)}
        else:
            return self._loop(self._with_test_inside(node), depth)
        body, exits = self._arm(node.body, depth + 1)
        statements = [self._code.block(header, body, **holes)]
        exits -= {"break", "continue"}
        if node.orelse:
            body, else_exits = self._arm(node.orelse.body, depth)
            clause = self._code.block("if _f.exhausted()", body)
            statements.append(clause.with_changes(leading_lines=node.orelse.leading_lines))
            exits |= else_exits
        return Lowered([*statements, self._code.line("_f.end_loop()")], exits)

    def _with_test_inside(self, node: cst.While) -> cst.While:
        if node.orelse:
            raise NotRewritable("a `while` loop with an `else` clause has `yield`, `locals()` or `eval()` in its test")
        leave = cst.Else(cst.IndentedBlock([self._code.line("break")]))
        return cst.ensure_type(self._code.block("while True", [cst.If(node.test, node.body, leave)]), cst.While)

    def _with(self, node: cst.With, depth: int) -> Lowered:
        items = []
        for item in node.items:
            manager = self._code.expression("_f.with_(MANAGER)", MANAGER=self._expressions.value(item.item))
            target = item.asname and cst.AsName(self._expressions.lower(item.asname.name))
            items.append(item.with_changes(item=manager, asname=target))
        body, exits = self._suite(node.body, depth + len(items))
        spaced = cst.SimpleWhitespace(" ")
        return Lowered([node.with_changes(items=items, body=body, whitespace_after_with=spaced)], exits)

    def _try(self, node: cst.Try, depth: int) -> Lowered:
        depth += TRY_DEPTH
        suite = node.body
        if node.handlers and node.finalbody:
            suite = cst.IndentedBlock([node.with_changes(finalbody=None, leading_lines=())])
        body, exits = self._suite(suite, depth)
        body = body.with_changes(body=[self._code.block("with _f.protected()", body.body)])
        if node.finalbody:
            final, final_exits = self._suite(node.finalbody.body, depth)
            final = final.with_changes(body=[self._code.block("with _f.cleanup()", final.body)])
            statement = cst.Try(body, finalbody=node.finalbody.with_changes(body=final))
            exits |= final_exits
        else:
            handlers, orelse = [], node.orelse
            for handler in node.handlers:
                lowered, handler_exits = self._handler(handler, depth)
                handlers.append(lowered)
                exits |= handler_exits
            if orelse:
                clause, else_exits = self._suite(orelse.body, depth)
                clause = clause.with_changes(body=[self._code.block("if _f.live()", clause.body)])
                orelse = orelse.with_changes(body=clause)
                exits |= else_exits
            statement = cst.Try(body, handlers, orelse)
        catcher = self._code.block("with _f", [statement])
        return Lowered([self._code.block("for _round in _f.try_()", [catcher])], exits)

    def _handler(self, handler: cst.ExceptHandler, depth: int) -> tuple[cst.ExceptHandler, frozenset[str]]:
        kinds = cst.Name("BaseException") if handler.type is None else self._expressions.value(handler.type)
        if handler.name is None:
            start = self._code.line("_f.caught()")
        else:
            start = self._code.line("NAME = _f.caught(NAME)", NAME=handler.name.name)
        body, exits = self._suite(handler.body, depth)
        return handler.with_changes(
            type=self._code.expression("_f.catches(KINDS)", KINDS=kinds),
            body=body.with_changes(body=[start, *body.body]),
            whitespace_after_except=cst.SimpleWhitespace(" "),
        ), exits


_FORMS: dict[type, Callable[..., Lowered]] = {
    cst.SimpleStatementLine: FunctionLowering._line,
    cst.If: FunctionLowering._if,
    cst.Match: FunctionLowering._match,
    cst.For: FunctionLowering._loop,
    cst.While: FunctionLowering._loop,
    cst.With: FunctionLowering._with,
    cst.Try: FunctionLowering._try,
}


def _leading_lines(statement: cst.BaseStatement) -> Sequence[cst.EmptyLine]:
    return cast(cst.SimpleStatementLine | cst.BaseCompoundStatement, statement).leading_lines


def _stays_on_top(statement: cst.CSTNode, index: int) -> bool:
    """Whether `statement` is the docstring, or only declares names global or nonlocal."""
    if not isinstance(statement, cst.SimpleStatementLine):
        return False
    if index == 0 and is_docstring(statement.body[0]):
        return True
    return all(isinstance(part, (cst.Global, cst.Nonlocal)) for part in statement.body)


def _refilled(suite: cst.BaseSuite, statements: Sequence[cst.BaseStatement]) -> cst.IndentedBlock:
    """A block of `statements` that keeps the comments at the start and end of `suite`."""
    if isinstance(suite, cst.IndentedBlock):
        return suite.with_changes(body=statements)
    return cst.IndentedBlock(statements)
