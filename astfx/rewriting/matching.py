"""A `case` pattern as an ordinary boolean expression, so that `match` needs nothing of a tracer beyond `if`."""

from __future__ import annotations

import libcst as cst

_PRINTER = cst.Module([])


def case_test(case: cst.MatchCase, subject: str, runtime: str) -> cst.BaseExpression:
    """The test under which `case` is chosen. It assigns the pattern's names with `:=`."""
    test = cst.parse_expression(f"({_Translation(runtime).whole(case.pattern, subject)})")
    test = test.with_changes(lpar=test.lpar[1:], rpar=test.rpar[:-1])
    if case.guard is None:
        return test
    guard = case.guard
    if not guard.lpar:
        guard = guard.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return cst.BooleanOperation(test, cst.And(), guard)


class _Translation:
    """Collects the tests and assignments of one pattern, as source text. `subject` is always an expression's text."""

    def __init__(self, runtime: str) -> None:
        self._runtime = runtime
        self._tests: list[str] = []
        self._captures: list[str] = []

    def whole(self, pattern: cst.CSTNode, subject: str) -> str:
        self._add(pattern, subject)
        if self._captures:  # last, so that a pattern which fails binds nothing
            self._tests.append(f"{self._runtime}.captured({', '.join(self._captures)})")
        return " and ".join(self._tests) or "True"

    def _add(self, pattern: cst.CSTNode, subject: str) -> None:
        if isinstance(pattern, cst.MatchValue):
            self._tests.append(f"{subject} == {_text(pattern.value)}")
        elif isinstance(pattern, cst.MatchSingleton):
            self._tests.append(f"{subject} is {pattern.value.value}")
        elif isinstance(pattern, cst.MatchAs):
            if pattern.pattern is not None:
                self._add(pattern.pattern, subject)
            self._capture(pattern.name, subject)
        elif isinstance(pattern, cst.MatchOr):
            choices = [_Translation(self._runtime).whole(choice.pattern, subject) for choice in pattern.patterns]
            self._tests.append(f"({' or '.join(choices)})")
        elif isinstance(pattern, cst.MatchMapping):
            self._add_mapping(pattern, subject)
        elif isinstance(pattern, cst.MatchClass):
            self._add_class(pattern, subject)
        else:
            assert isinstance(pattern, (cst.MatchList, cst.MatchTuple))
            self._add_sequence(pattern, subject)

    def _add_sequence(self, pattern: cst.MatchList | cst.MatchTuple, subject: str) -> None:
        items = pattern.patterns
        starred = any(isinstance(item, cst.MatchStar) for item in items)
        self._tests.append(self._helper("is_sequence", subject, len(items) - starred, starred))
        after_star = False
        for index, item in enumerate(items):
            if isinstance(item, cst.MatchStar):
                after_star = True
                self._capture(item.name, self._helper("middle_items", subject, index, len(items) - index - 1))
            elif after_star:
                self._add(item.value, self._helper("item_from_end", subject, len(items) - index))
            else:
                self._add(item.value, f"{subject}[{index}]")

    def _add_mapping(self, pattern: cst.MatchMapping, subject: str) -> None:
        keys = _tuple([_text(element.key) for element in pattern.elements])
        self._tests.append(self._helper("has_keys", subject, keys))
        for element in pattern.elements:
            self._add(element.pattern, f"{subject}[{_text(element.key)}]")
        self._capture(pattern.rest, self._helper("other_items", subject, keys))

    def _add_class(self, pattern: cst.MatchClass, subject: str) -> None:
        cls = _text(pattern.cls)
        named = _tuple([f'"{keyword.key.value}"' for keyword in pattern.kwds])
        self._tests.append(self._helper("is_instance", subject, cls, len(pattern.patterns), named))
        for index, item in enumerate(pattern.patterns):
            self._add(item.value, self._helper("positional", subject, cls, index))
        for keyword in pattern.kwds:
            self._add(keyword.pattern, f"{subject}.{keyword.key.value}")

    def _capture(self, name: cst.Name | None, value: str) -> None:
        if name is not None and name.value != "_":
            self._captures.append(f"{name.value} := {value}")

    def _helper(self, name: str, *arguments: object) -> str:
        # Through `callee`, since a tracer has to enter the helper.
        return f"{self._runtime}.callee({self._runtime}.{name})({', '.join(map(str, arguments))})"


def _text(node: cst.CSTNode) -> str:
    return _PRINTER.code_for_node(node)


def _tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
