"""Prints the statements, with comments on where they come from and on the shapes of their values."""

from __future__ import annotations

import ast
import copy
import os
from collections.abc import Iterator, Sequence

from torch import fx

from astfx.analysis.shape_text import shape_text
from astfx.ir.codegen import parameter_name
from astfx.ir.guards import is_guard
from astfx.ir.nodes import last_frame, module_calls
from astfx.lowering.readable.draft import Draft
from astfx.lowering.readable.syntax import assigned_name
from astfx.lowering.readable.wrapping import INDENT, wrapped


class Layout:
    """It has to be made while the variables still have the draft's names, which tell their nodes."""

    def __init__(self, draft: Draft, shapes: bool, source_lines: bool) -> None:
        self._draft, self._with_shapes, self._with_lines = draft, shapes, source_lines
        self._module = self._line = ""  # as the latest comments have them
        self._nodes: dict[ast.expr, fx.Node] = {
            target: variable.node
            for target in ast.walk(draft.tree)
            if isinstance(target, ast.Name) and (variable := draft.variables.get(target.id)) and variable.node
        }

    def text(self, function: ast.FunctionDef, preamble: Sequence[str]) -> str:
        lines = wrapped(_header(function), "")
        if self._with_shapes:
            known = [(parameter_name(node), shape_text(node)) for node in self._draft.placeholders]
            lines += [INDENT + _comment(f"{name}: {shape}") for name, shape in known if shape]
        lines += [INDENT + line for line in preamble]
        return "\n".join([*lines, *self._block(function.body, INDENT)]) + "\n"

    def _block(self, block: list[ast.stmt], indent: str) -> Iterator[str]:
        for position, statement in enumerate(block):
            yield from self._comments(self._draft.origin(statement), indent, is_first=not position)
            yield from self._statement(statement, indent)
        if not block:
            yield f"{indent}pass"

    def _statement(self, statement: ast.stmt, indent: str) -> Iterator[str]:
        if not hasattr(statement, "body"):
            yield from self._with_shape(wrapped(_simple(statement), indent), statement)
            return
        yield from wrapped(_header(statement), indent)
        yield from self._block(statement.body, indent + INDENT)
        while isinstance(statement, ast.If) and statement.orelse:
            if len(statement.orelse) > 1 or not isinstance(statement.orelse[0], ast.If):
                yield f"{indent}else:"
                yield from self._block(statement.orelse, indent + INDENT)
                return
            statement = statement.orelse[0]
            yield from wrapped(f"el{_header(statement)}", indent)
            yield from self._block(statement.body, indent + INDENT)
        for handler in statement.handlers if isinstance(statement, ast.Try) else ():
            yield indent + _header(handler)
            yield from self._block(handler.body, indent + INDENT)

    def _comments(self, node: fx.Node | None, indent: str, is_first: bool) -> Iterator[str]:
        """A heading where another of the model's modules takes over, and the model's line where that changes."""
        if node is None or is_guard(node) or not (node.meta.get("stack_trace") or node.op == "output"):
            return  # it belongs where it stands
        scopes = module_calls(node)
        module = f"{scopes[-1].path}: {scopes[-1].class_name}" if scopes else ""
        if module != self._module:
            self._module = module
            yield from [] if is_first else [""]
            yield from [indent + _comment(module)] if module else []
        if self._with_lines and (frame := last_frame(node)):
            line = f"{os.path.basename(frame['file'])}:{frame['line']}: {frame['text'].strip()}"
            if line != self._line:
                self._line = line
                yield indent + _comment(line)

    def _with_shape(self, lines: list[str], statement: ast.stmt) -> list[str]:
        match statement:
            case _ if not self._with_shapes:
                return lines
            case ast.Assign([ast.Tuple(targets)]) | ast.Assign(targets):
                nodes = [self._nodes.get(target) for target in targets]
            case ast.AugAssign():
                nodes = [self._draft.origin(statement)]
            case ast.Return() if statement is self._draft.tree.body[-1]:
                nodes = [self._draft.module.graph.output_node()]
            case _:
                return lines
        shapes = [shape_text(node) if node else "" for node in nodes]
        if not any(shapes) or shapes == [assigned_name(statement)]:  # as in `batch = x.size(0)`
            return lines
        are_alike = len(shapes) > 1 and len(set(shapes)) == 1
        comment = _comment(f"each {shapes[0]}" if are_alike else ", ".join(shape or "_" for shape in shapes))
        return [*lines[:-1], f"{lines[-1]}  {comment}"]


def _header(statement: ast.stmt | ast.ExceptHandler) -> str:
    """The first line of a statement that has blocks."""
    bare = copy.copy(statement)
    vars(bare).update(body=[ast.Pass()], orelse=[], handlers=[])
    if isinstance(bare, ast.FunctionDef):
        bare.args = _with_spaced_defaults(copy.deepcopy(bare.args))
    return ast.unparse(bare).strip().partition("\n")[0]


def _with_spaced_defaults(parameters: ast.arguments) -> ast.arguments:
    """`ast.unparse` writes `n: int=3`."""

    def spaced(parameter: ast.arg, default: ast.expr) -> ast.expr:
        if parameter.annotation is None:
            return default
        parameter.annotation = ast.Name(f"{ast.unparse(parameter.annotation)} ")
        return ast.Name(f" {ast.unparse(default)}")

    optional = parameters.args[len(parameters.args) - len(parameters.defaults) :]
    parameters.defaults = list(map(spaced, optional, parameters.defaults))
    by_keyword = zip(parameters.kwonlyargs, parameters.kw_defaults)
    parameters.kw_defaults = [default and spaced(parameter, default) for parameter, default in by_keyword]
    return parameters


def _simple(statement: ast.stmt) -> str:
    """`ast.unparse` puts a tuple in parentheses here, and which ones it does depends on the version of Python."""
    match statement:
        case ast.Assign([target], value):
            return f"{_bare(target)} = {_bare(value) if isinstance(target, ast.Tuple) else ast.unparse(value)}"
        case ast.Return(ast.expr() as value):
            return f"return {_bare(value)}"
    return ast.unparse(statement)


def _bare(value: ast.expr) -> str:
    is_several = isinstance(value, ast.Tuple) and len(value.elts) > 1
    return ast.unparse(value)[1:-1] if is_several else ast.unparse(value)


def _comment(text: str) -> str:
    """A line break in a file's or a module's name must not end the comment."""
    return "# " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
