"""Stage 1 as `astfx rewrite` stores it: on the user's own text, with enough spelled out to trace without stage 2."""

from __future__ import annotations

import ast
import io
import re
import textwrap
import tokenize
from collections import Counter
from collections.abc import Sequence

import libcst as cst
from libcst.helpers import get_full_name_for_node

from astfx.rewriting.errors import NotRewritable
from astfx.rewriting.expressions import COMPARISONS, ExpressionLowering
from astfx.rewriting.names import Reserved
from astfx.rewriting.scopes import scopes_within
from astfx.rewriting.selection import is_spelled_callee
from astfx.rewriting.statements import FunctionLowering
from astfx.rewriting.templates import Templates

# An `if` takes up the indentation of a method, which cannot be removed without changing multi-line strings.
_HOLDER = "if 1:\n"
_PAGE_BREAK = re.compile(r"^[ \t\f]*\f")  # Python counts indentation from the last form feed on
_VARIABLES_WIDTH = 60  # a longer list of a frame's variables gets lines of its own


class _SpelledOut(ExpressionLowering):
    """Also routes through the runtime what a Proxy cannot intercept."""

    def variables(self, names: Sequence[str]) -> cst.BaseExpression:
        listed = ", ".join(names)
        if len(listed) <= _VARIABLES_WIDTH:
            return super().variables(names)
        rows = textwrap.wrap(listed + ",", _VARIABLES_WIDTH + 20, break_long_words=False)
        return cst.parse_expression("(\n" + "".join(f"    {row}\n" for row in rows) + ")")

    def comparison(self, node: cst.Comparison) -> cst.BaseExpression:
        link = node.comparisons[0]
        if len(node.comparisons) > 1 or not isinstance(link.operator, (cst.Is, cst.IsNot, cst.In, cst.NotIn)):
            return super().comparison(node)
        name = self.string(COMPARISONS[type(link.operator)])
        return self.runtime_call("binary", [name, self.value(node.left), self.value(link.comparator)], node)

    def unary(self, node: cst.UnaryOperation) -> cst.BaseExpression:
        if not isinstance(node.operator, cst.Not):
            return super().unary(node)
        return self.runtime_call("unary", [self.string("not_"), self.test(node.expression)], node)

    def call(self, node: cst.Call) -> cst.BaseExpression:
        function = node.func
        owner = function.value if isinstance(function, cst.Attribute) else function
        if isinstance(owner, cst.Name) and is_spelled_callee(get_full_name_for_node(function) or ""):
            return node.with_changes(func=self.runtime_call("callee", [function]))
        return super().call(node)


def stored_form(text: str, function: ast.FunctionDef, runtime: str) -> str:
    """The replacement for `text`: the lines of `function` from its `def` on, each ending in a line feed."""
    page_break = "\f" if _PAGE_BREAK.match(text) else ""
    text = _without_page_breaks(text, function, function.lineno)
    lines = text.split("\n")
    indent = _indentation(lines[0])
    holder = _HOLDER if indent else ""
    scopes = scopes_within(function)
    module = _parse(holder + text)
    node = cst.ensure_type((_held(module) if indent else module.body)[0], cst.FunctionDef)

    code = Templates(Reserved.avoiding(text)._replace(runtime=runtime))
    lowered = FunctionLowering(node, code, iter(scopes), _SpelledOut).lowered()
    lowered = lowered.with_changes(decorators=[cst.Decorator(code.expression("_fx.traceable"))])
    step = _indentation(lines[function.body[0].lineno - function.lineno]).removeprefix(indent)
    printer = cst.Module([], default_indent=step or ("\t" if "\t" in indent else "    "))
    printed = cst.If(cst.Integer("1"), cst.IndentedBlock([lowered], indent=indent)) if indent else lowered
    result = printer.code_for_node(printed)
    compile(result, "<rewritten>", "exec", dont_inherit=True)

    # A comment can sit where the lowered form has no place for it, as between `if` and its test in a comprehension.
    displaced = _comments(holder + text) - _comments(result) if text.count("#") != result.count("#") else Counter()
    comments = "".join(f"{indent}{comment}\n" for comment in displaced.elements())
    return page_break + comments + result.removeprefix(holder)


def unindented(text: str) -> str:
    """A definition moved to column 0. Unlike `textwrap.dedent`, this leaves strings as they are."""
    text = _PAGE_BREAK.sub("", text)
    if not _indentation(text):
        return text
    module = _parse(_without_page_breaks(_HOLDER + text, ast.parse(_HOLDER + text), first_line=1))
    return module.with_changes(body=_held(module)).code


def _held(module: cst.Module) -> Sequence[cst.BaseStatement]:
    return cst.ensure_type(cst.ensure_type(module.body[0], cst.If).body, cst.IndentedBlock).body


def _without_page_breaks(text: str, tree: ast.AST, first_line: int) -> str:
    """Drops each form feed that stands before a line's indentation, since libcst would count it as a part of that."""
    if "\f" not in text:
        return text
    literals = (node for node in ast.walk(tree) if isinstance(node, (ast.Constant, ast.JoinedStr)))
    in_strings = {line + 1 for node in literals for line in range(node.lineno, node.end_lineno or 0)}
    lines = enumerate(text.split("\n"), first_line)
    return "\n".join(line if number in in_strings else _PAGE_BREAK.sub("", line) for number, line in lines)


def _parse(text: str) -> cst.Module:
    try:
        return cst.parse_module(text)
    except cst.ParserSyntaxError as error:
        raise NotRewritable(f"libcst cannot parse it: {error.message}") from None


def _indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _comments(text: str) -> Counter[str]:
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return Counter(token.string for token in tokens if token.type == tokenize.COMMENT)
