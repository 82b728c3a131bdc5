"""Stage 1 for expressions: an operand that may be skipped becomes a lambda, which the runtime calls or not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

import libcst as cst

from astfx.rewriting.scopes import EVALUATORS, VARIABLE_LISTERS
from astfx.rewriting.templates import Templates, operand

Node = TypeVar("Node", bound=cst.CSTNode)

COMPARISONS: dict[type, str] = {
    cst.LessThan: "lt",
    cst.LessThanEqual: "le",
    cst.Equal: "eq",
    cst.NotEqual: "ne",
    cst.GreaterThan: "gt",
    cst.GreaterThanEqual: "ge",
    cst.Is: "is_",
    cst.IsNot: "is_not",
    cst.In: "in",
    cst.NotIn: "not in",
}
_BOOLEANS: dict[type, str] = {cst.And: "and_", cst.Or: "or_"}
_TESTS: dict[type, str] = {cst.And: "all_of", cst.Or: "any_of"}  # the same, where only the truth matters
_KINDS: dict[type, str] = {cst.ListComp: "list", cst.SetComp: "set", cst.DictComp: "dict"}
_SPACE = cst.SimpleWhitespace(" ")


class ExpressionLowering(cst.CSTTransformer):
    """Lowers the expressions of one function.

    How a node is lowered depends on where it stands, so each construct visits its own children, top down.
    """

    def __init__(self, code: Templates, parameters: cst.Parameters) -> None:
        super().__init__()
        self.code = code
        self.rebound: dict[str, None] = {}  # names whose `:=` became a call, and so no longer makes them local
        self._instance = _first_parameter(parameters)
        self._deferred = False  # inside a generated lambda or generator
        self._in_lambda = False  # inside one of the user's lambdas
        self._quote = '"'
        self._parenthesize = False

    def lower(self, node: Node) -> Node:
        """The node with all expressions in it lowered."""
        try:
            return cast(Node, node.visit(self))
        except cst.CSTValidationError:
            # In `x in[...]` or `yield(a or b)`, only a bracket keeps the keyword apart from what follows.
            if self._parenthesize:
                raise
            with self._setting(_parenthesize=True):
                return cast(Node, node.visit(self))

    def value(self, node: cst.BaseExpression) -> cst.BaseExpression:
        """Lower an expression so that it can be an argument."""
        return operand(self.lower(node))

    def test(self, node: cst.BaseExpression) -> cst.BaseExpression:
        """Lower an expression of which only the truth matters."""
        if isinstance(node, cst.BooleanOperation):
            return self._boolean(node, as_test=True)
        return self.value(node)

    def thunk(self, node: cst.BaseExpression, as_test: bool = False) -> cst.BaseExpression:
        """`lambda: node`, lowered. Ask `can_defer` first."""
        with self._setting(_deferred=True):
            return self.code.expression("lambda: BODY", BODY=self.test(node) if as_test else self.value(node))

    def variables(self, names: Sequence[str]) -> cst.BaseExpression:
        """The tuple in which a frame's lambda names the function's variables."""
        return cst.Tuple([cst.Element(cst.Name(name)) for name in names])

    def can_defer(self, *nodes: cst.CSTNode) -> bool:
        """Whether `nodes` would mean the same inside a lambda."""
        search = _FrameBound(walrus_too=self._in_lambda)
        for node in nodes:
            node.visit(search)
        return not search.found

    def on_visit(self, node: cst.CSTNode) -> bool:
        return type(node) not in self._CONSTRUCTS

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> cst.CSTNodeT:
        construct = self._CONSTRUCTS.get(type(original_node))
        if construct is not None:
            return getattr(self, construct)(original_node)
        node: cst.CSTNode = updated_node
        return cast(cst.CSTNodeT, self.call(node) if type(node) is cst.Call else node)

    def on_visit_attribute(self, node: cst.CSTNode, attribute: str) -> None:
        """Do nothing: looking for per-attribute methods is a large share of a pass."""

    def on_leave_attribute(self, original_node: cst.CSTNode, attribute: str) -> None:
        """Do nothing, as above."""

    _CONSTRUCTS: dict[type, str] = {
        cst.IfExp: "_conditional",
        cst.BooleanOperation: "_boolean",
        cst.Comparison: "comparison",
        cst.UnaryOperation: "unary",
        cst.NamedExpr: "_walrus",
        cst.Lambda: "_lambda",
        cst.Assert: "_assert",
        cst.FormattedString: "_formatted",
        **dict.fromkeys((*_KINDS, cst.GeneratorExp), "_comprehension"),
        **dict.fromkeys((cst.Name, cst.Annotation, cst.TypeAlias, cst.SimpleWhitespace, cst.Comma), "_unchanged"),
    }

    def _unchanged(self, node: Node) -> Node:
        return node

    def _native(self, node: Node) -> Node:
        """Keep the construct itself, and lower only its children."""
        return cast(Node, node._visit_and_replace_children(self))

    def _conditional(self, node: cst.IfExp) -> cst.BaseExpression:
        if not self.can_defer(node.body, node.orelse):
            return self._native(node)
        arguments = [self.test(node.test), self.thunk(node.body), self.thunk(node.orelse)]
        gaps = [
            _gap(node.whitespace_before_if, node.whitespace_after_if),
            _gap(node.whitespace_before_else, node.whitespace_after_else),
        ]
        return self.runtime_call("if_else", arguments, node, gaps)

    def _boolean(self, node: cst.BooleanOperation, as_test: bool = False) -> cst.BaseExpression:
        kind = type(node.operator)
        first: cst.BaseExpression = node
        rest, gaps = [], []
        while isinstance(first, cst.BooleanOperation) and type(first.operator) is kind:
            rest.append(first.right)
            gaps.append(_gap(first.operator.whitespace_before, first.operator.whitespace_after))
            first = first.left
            if first.lpar:
                break
        if not self.can_defer(*rest):
            return self._native(node)
        name = (_TESTS if as_test else _BOOLEANS)[kind]
        arguments = [self.test(first) if as_test else self.value(first)]
        arguments += [self.thunk(later, as_test) for later in reversed(rest)]
        return self.runtime_call(name, arguments, node, gaps[::-1])

    def comparison(self, node: cst.Comparison) -> cst.BaseExpression:
        links = node.comparisons
        if len(links) == 1 or not self.can_defer(*links):
            return self._native(node)
        arguments = [self.value(node.left)]
        for link in links:
            arguments += [self.string(COMPARISONS[type(link.operator)]), self.thunk(link.comparator)]
        return self.runtime_call("chain", arguments, node)

    def unary(self, node: cst.UnaryOperation) -> cst.BaseExpression:
        if isinstance(node.operator, cst.Not) and isinstance(node.expression, cst.BooleanOperation):
            return node.with_changes(operator=cst.Not(), expression=self.test(node.expression))
        return self._native(node)

    def _walrus(self, node: cst.NamedExpr) -> cst.BaseExpression:
        if not self._deferred:
            return self._native(node)
        self.rebound[cst.ensure_type(node.target, cst.Name).value] = None
        variable = self.code.expression("lambda: NAME", NAME=node.target)
        return self.runtime_call("bind", [variable, self.value(node.value)], node)

    def _lambda(self, node: cst.Lambda) -> cst.BaseExpression:
        parameters = self.lower(node.params)
        with self._setting(_deferred=False, _in_lambda=True, _instance=_first_parameter(node.params)):
            return node.with_changes(params=parameters, body=self.lower(node.body))

    def _assert(self, node: cst.Assert) -> cst.Assert:
        if node.msg is not None and not self.can_defer(node.msg):
            return self._native(node)
        arguments = [self.test(node.test)] + ([self.thunk(node.msg)] if node.msg else [])
        return cst.Assert(self.runtime_call("holds", arguments), semicolon=node.semicolon)

    def _formatted(self, node: cst.FormattedString) -> cst.BaseExpression:
        if _prints_its_source(node):
            return node
        with self._setting(_quote="'" if node.end[0] == '"' else '"'):  # Python 3.11 cannot reuse the outer quote
            return self._native(node)

    def call(self, node: cst.Call) -> cst.BaseExpression:
        """Finish a call whose children are lowered."""
        if node.args or not isinstance(node.func, cst.Name):
            return node
        if node.func.value == "super" and self._deferred and self._instance is not None:
            return node.with_changes(args=[cst.Arg(cst.Name("__class__")), cst.Arg(self._instance)])
        if node.func.value in VARIABLE_LISTERS:
            names = self.code.names
            hidden = (names.runtime, names.frame, names.round, names.subject)
            return self.runtime_call("without", [node, *map(self.string, hidden)])
        return node

    def _comprehension(self, node: cst.ListComp | cst.SetComp | cst.DictComp | cst.GeneratorExp) -> cst.BaseExpression:
        is_dict = isinstance(node, cst.DictComp)
        clauses = node.for_in
        deferred = [node.key, node.value] if isinstance(node, cst.DictComp) else [node.elt]
        if not self.can_defer(*deferred, clauses.with_changes(iter=cst.Name("None"))):
            return self._native(node)
        outermost = self.value(clauses.iter)
        with self._setting(_deferred=True):
            lowered = [self.value(part) for part in deferred]
            element = self.code.expression("(KEY, VALUE)", KEY=lowered[0], VALUE=lowered[1]) if is_dict else lowered[0]
            clauses = self._clauses(clauses, outermost)
        if isinstance(node, cst.GeneratorExp):
            items = cst.GeneratorExp(element, clauses, lpar=(), rpar=())
            return self.runtime_call("generator", [items], node)
        left, right = (node.lbracket, node.rbracket) if isinstance(node, cst.ListComp) else (node.lbrace, node.rbrace)
        items = cst.GeneratorExp(
            element, clauses, [cst.LeftParen(left.whitespace_after)], [cst.RightParen(right.whitespace_before)]
        )
        return self.runtime_call("comprehension", [self.string(_KINDS[type(node)]), items], node)

    def _clauses(self, clause: cst.CompFor, iterable: cst.BaseExpression) -> cst.CompFor:
        inner = clause.inner_for_in
        following = inner and self._clauses(inner, self.value(inner.iter))
        for condition in reversed(clause.ifs):
            following = cst.CompFor(
                cst.Name(self.code.names.round),
                self.runtime_call("when", [self.test(condition.test)]),
                inner_for_in=following,
                whitespace_before=_gap(condition.whitespace_before),
            )
        return clause.with_changes(
            target=self.lower(clause.target),
            iter=self.runtime_call("over", [iterable]),
            ifs=(),
            inner_for_in=following,
            whitespace_before=_gap(clause.whitespace_before),
            whitespace_after_in=_gap(clause.whitespace_after_in),
        )

    def runtime_call(
        self,
        name: str,
        arguments: Sequence[cst.BaseExpression],
        replaced: cst.BaseExpression | None = None,
        gaps: Sequence[cst.BaseParenthesizableWhitespace] = (),
    ) -> cst.Call:
        """`_fx.name(*arguments)`, with `gaps` after its commas, laid out like the parentheses around `replaced`."""
        commas = [cst.Comma(whitespace_after=gap) for gap in gaps or [_SPACE] * (len(arguments) - 1)]
        opening: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace("")
        closing = opening
        if replaced is not None and replaced.lpar:
            opening, closing = replaced.lpar[0].whitespace_after, replaced.rpar[-1].whitespace_before
        args = [cst.Arg(argument, comma=comma) for argument, comma in zip(arguments, commas)]
        args.append(cst.Arg(arguments[-1], whitespace_after_arg=closing))
        call = cst.Call(self.code.expression(f"_fx.{name}"), args, whitespace_before_args=opening)
        return call.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]) if self._parenthesize else call

    def string(self, text: str) -> cst.SimpleString:
        return cst.SimpleString(self._quote + text + self._quote)

    @contextmanager
    def _setting(self, **attributes: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).update(before)


class _FrameBound(cst.CSTVisitor):
    """Looks for what only works in the frame where it was written.

    A `:=` counts inside a lambda of the user's, which has no statement with which to keep the name local.
    """

    def __init__(self, walrus_too: bool) -> None:
        super().__init__()
        self.found = False
        self._kinds = (cst.Yield, cst.Await, cst.Asynchronous) + ((cst.NamedExpr,) if walrus_too else ())

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, self._kinds):
            self.found = True
        elif isinstance(node, cst.Call) and isinstance(node.func, cst.Name):
            name = node.func.value
            self.found |= name in EVALUATORS or (name in VARIABLE_LISTERS and not node.args)
        elif isinstance(node, cst.FormattedString) and _prints_its_source(node):
            text = cst.Module([]).code_for_node(node)  # such a string is not lowered, so these would stay as written
            self.found |= ":=" in text or "super(" in text
        return not self.found

    def on_leave(self, original_node: cst.CSTNode) -> None:
        pass

    def on_visit_attribute(self, node: cst.CSTNode, attribute: str) -> None:
        pass

    def on_leave_attribute(self, original_node: cst.CSTNode, attribute: str) -> None:
        pass


def _prints_its_source(node: cst.FormattedString) -> bool:
    return any(isinstance(part, cst.FormattedStringExpression) and part.equal for part in node.parts)


def _first_parameter(parameters: cst.Parameters) -> cst.Name | None:
    return next((parameter.name for parameter in (*parameters.posonly_params, *parameters.params)), None)


def _gap(*candidates: cst.BaseParenthesizableWhitespace) -> cst.BaseParenthesizableWhitespace:
    """The line break, with its comments, that the user put beside an operator, or else one space."""
    return next((space for space in candidates if isinstance(space, cst.ParenthesizedWhitespace)), _SPACE)
