"""Generated code is written as Python text with UPPERCASE holes, which is parsed once and then filled in."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias, cast

import libcst as cst

from astfx.rewriting.names import Reserved

# The way from a template's root to its holes: a hole's name, or a plan for each field or index that leads to one.
_Plan: TypeAlias = "str | dict[str | int, _Plan]"


class Templates:
    """Builds nodes from templates, which spell the reserved names by their defaults."""

    def __init__(self, names: Reserved) -> None:
        self.names = names
        self._renamed = {default: name for default, name in zip(Reserved(), names) if default != name}

    def expression(self, template: str, **holes: cst.BaseExpression) -> cst.BaseExpression:
        return cast(cst.BaseExpression, _fill(*_parsed(self._spelled(template), is_statement=False), holes))

    def line(self, template: str, **holes: cst.BaseExpression) -> cst.BaseStatement:
        return cast(cst.BaseStatement, _fill(*_parsed(self._spelled(template), is_statement=True), holes))

    def block(
        self, header: str, body: cst.BaseSuite | Sequence[cst.BaseStatement], **holes: cst.BaseExpression
    ) -> cst.BaseStatement:
        """The compound statement `header: body`."""
        suite = body if isinstance(body, cst.BaseSuite) else cst.IndentedBlock(body)
        return self.line(f"{header}: pass", **holes).with_changes(body=suite)

    def _spelled(self, template: str) -> str:
        if not self._renamed:
            return template
        return re.sub(r"\b_\w+", lambda word: self._renamed.get(word[0], word[0]), template)


def operand(node: cst.BaseExpression) -> cst.BaseExpression:
    """`node` in a form that can be one argument of a call, or the body of a lambda."""
    if isinstance(node, (cst.Tuple, cst.Yield, cst.GeneratorExp)) and not node.lpar:
        return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return node


@functools.lru_cache(maxsize=512)
def _parsed(template: str, is_statement: bool) -> tuple[cst.CSTNode, _Plan]:
    node = cst.parse_statement(template) if is_statement else cst.parse_expression(template)
    return node, _plan(node)


def _plan(node: object) -> _Plan:
    if isinstance(node, cst.Name):
        return node.value if node.value.isupper() else {}
    children: Iterable[tuple[str | int, object]]
    if isinstance(node, cst.CSTNode):
        children = ((field.name, getattr(node, field.name)) for field in dataclasses.fields(node))
    elif isinstance(node, (list, tuple)):
        children = enumerate(node)
    else:
        return {}
    return {key: plan for key, child in children if (plan := _plan(child))}


def _fill(node: object, plan: _Plan, holes: dict[str, cst.BaseExpression]) -> object:
    if isinstance(plan, str):
        return holes[plan]
    if isinstance(node, cst.CSTNode):
        fields = cast(dict[str, _Plan], plan)
        return node.with_changes(**{name: _fill(getattr(node, name), inner, holes) for name, inner in fields.items()})
    children = enumerate(cast(Sequence[object], node))
    return [_fill(child, plan[index], holes) if index in plan else child for index, child in children]
