"""Runs stage 1 on an `ast` function by showing libcst only its control flow.

Everything else is masked: `y = f(a if c else b) + 1` is shown as `_masked1[_masked2 if _masked3 else _masked4,]`. The
original nodes are put back afterwards, so they keep their exact positions, libcst's cost follows the amount of control
flow alone, and syntax that is newer than libcst does no harm.
"""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

from astfx.rewriting.names import Reserved
from astfx.rewriting.scopes import (
    CONTROL_STATEMENTS,
    EVALUATORS,
    UNTOUCHED,
    Scope,
    called_name,
    evaluated_fields,
    is_control_expression,
    lists_variables,
    scope_of,
)

Node = TypeVar("Node", bound=ast.AST)

_SHOWN_STATEMENTS = (*CONTROL_STATEMENTS, ast.FunctionDef, ast.Return, ast.Break, ast.Continue, ast.Assert)
_FRAME_BOUND = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


def lower_control_flow(function: ast.FunctionDef | ast.Lambda, names: Reserved) -> None:
    """Apply stage 1 to `function`, in place."""
    masking = _Masking(names)
    wrapper = function if isinstance(function, ast.FunctionDef) else _function([ast.Expr(function)], function)
    skeleton = masking.function(wrapper)
    if masking.has_control_flow:
        lowered = _lower(ast.unparse(skeleton), names, masking.scopes)
        _Unmasking(masking.masks).visit(ast.parse(lowered).body[0], function)


def _lower(skeleton: str, names: Reserved, scopes: list[Scope]) -> str:
    # Imported here because libcst takes longer to import than most models take to trace.
    import libcst as cst

    from astfx.rewriting.statements import FunctionLowering
    from astfx.rewriting.templates import Templates

    module = cst.parse_module(skeleton + "\n")
    function = cst.ensure_type(module.body[0], cst.FunctionDef)
    return module.code_for_node(FunctionLowering(function, Templates(names), iter(scopes)).lowered())


class _Mask(NamedTuple):
    original: ast.AST | list[ast.stmt]  # a node, or a run of statements
    setters: list[Callable[[ast.expr], None]]  # each puts one lowered construct back where it was found


class _Masking:
    """Builds the skeleton, leaving the original tree as it is."""

    def __init__(self, names: Reserved) -> None:
        self.masks: dict[str, _Mask] = {}
        self.scopes: list[Scope] = []
        self.has_control_flow = False
        self._prefix = names.mask

    def function(self, node: ast.FunctionDef) -> ast.FunctionDef:
        """The mask for the decorators and defaults becomes the skeleton's one decorator."""
        scope = scope_of(node)
        self.scopes.append(scope)
        self.has_control_flow |= scope.needs_frame
        header = self._mask(node)
        skeleton = _function(self._block(node.body[_has_docstring(node) :]) or [ast.Pass()], node)
        skeleton.args = _first_parameter(node)
        skeleton.decorator_list = [header]
        return skeleton

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        skeleton: list[ast.stmt] = []
        run: list[ast.stmt] = []
        for statement in statements:
            if not isinstance(statement, _SHOWN_STATEMENTS):
                run.append(statement)
                continue
            if isinstance(statement, (ast.Break, ast.Continue)):  # these have no operand to carry their position
                run.append(ast.copy_location(ast.Pass(), statement))
            if run:
                skeleton.append(ast.Expr(self._mask(run)))
                run = []
            skeleton.append(self._statement(statement))
        return [*skeleton, ast.Expr(self._mask(run))] if run else skeleton

    def _statement(self, node: ast.stmt) -> ast.stmt:
        if isinstance(node, ast.FunctionDef):
            return self.function(node)
        if isinstance(node, ast.If):
            return self._branch(node)
        if isinstance(node, ast.Return) and node.value is None:
            return ast.Return(self._mask(ast.copy_location(ast.Constant(None), node)))
        self.has_control_flow |= isinstance(node, ast.Assert)
        return self._shown(node)

    def _branch(self, node: ast.If) -> ast.If:
        """Follows the `elif` chain in a loop, since it may be hundreds of arms deep."""
        first = last = ast.If(self._expression(node.test), self._block(node.body), [])
        while len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If):
            node = node.orelse[0]
            arm = ast.If(self._expression(node.test), self._block(node.body), [])
            last.orelse, last = [arm], arm
        last.orelse = self._block(node.orelse)
        return first

    def _shown(self, node: Node) -> Node:
        """A copy of `node` with its children masked."""
        skeleton = copy.copy(node)
        for name, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                setattr(skeleton, name, self._block(value))
            elif isinstance(value, list):
                setattr(skeleton, name, [self._child(item) for item in value])
            else:
                setattr(skeleton, name, self._child(value))
        return skeleton

    def _child(self, value: object) -> object:
        if isinstance(value, ast.expr):
            return self._expression(value)
        if isinstance(value, (ast.comprehension, ast.withitem, ast.ExceptHandler, ast.match_case)):
            return self._shown(value)
        return value

    def _expression(self, node: ast.expr) -> ast.expr:
        if not _is_shown(node) or isinstance(node, ast.Lambda):
            return self._mask(node)
        self.has_control_flow |= is_control_expression(node) or lists_variables(node)
        if isinstance(node, ast.NamedExpr):
            return ast.NamedExpr(node.target, self._expression(node.value))
        if isinstance(node, ast.Call):
            return ast.Call(node.func, [self._expression(argument) for argument in node.args], node.keywords)
        return self._shown(node)

    def _mask(self, original: ast.AST | list[ast.stmt]) -> ast.expr:
        """A name for `original`, subscripted with the constructs inside it. Unlike a call, that can be a target."""
        name = f"{self._prefix}{len(self.masks)}"
        mask = self.masks[name] = _Mask(original, [])
        constructs: list[ast.expr] = []
        pending: list[ast.AST] = list(original) if isinstance(original, list) else [original]
        while pending:
            node = pending.pop()
            if isinstance(node, UNTOUCHED):
                continue
            for field in evaluated_fields(node):
                if field == "body" and isinstance(node, (ast.FunctionDef, ast.Lambda)):
                    continue
                value = getattr(node, field)
                for index, child in enumerate(value) if isinstance(value, list) else [(None, value)]:
                    if isinstance(child, ast.expr) and _is_shown(child):
                        constructs.append(self._expression(child))
                        mask.setters.append(functools.partial(_replace, node, field, index))
                    elif isinstance(child, ast.AST):
                        pending.append(child)
        if isinstance(original, ast.Lambda):
            constructs.append(ast.Lambda(_first_parameter(original), self._expression(original.body)))
            mask.setters.append(lambda lowered: setattr(original, "body", cast(ast.Lambda, lowered).body))
        return ast.Subscript(ast.Name(name), ast.Tuple(constructs)) if constructs else ast.Name(name)


class _Unmasking:
    """Puts the original nodes back, and gives each generated node the position of the first original inside it."""

    def __init__(self, masks: dict[str, _Mask]) -> None:
        self._masks = masks

    def visit(self, node: ast.AST, nearby: ast.AST) -> ast.AST | list[ast.stmt]:
        """`node` unmasked, or a list of statements. It is placed at `nearby` if it holds nothing of the user's."""
        if isinstance(node, ast.FunctionDef):
            function = cast(ast.FunctionDef, self.visit(node.decorator_list[0], nearby))
            function.body[_has_docstring(function) :] = self._each(node.body, function)
            return function
        mask = self._mask_for(node)
        if mask is not None:
            nearby = _position(mask)
            reference = node.value if isinstance(node, ast.Expr) else node
            constructs = cast(ast.Tuple, reference.slice).elts if isinstance(reference, ast.Subscript) else []
            for setter, construct in zip(mask.setters, constructs):
                setter(cast(ast.expr, self.visit(construct, nearby)))
            return mask.original
        nearby = self._first_original(node) or nearby
        # The annotation that keeps a name local is generated too, and needs a position.
        for name in node._fields if isinstance(node, ast.AnnAssign) else evaluated_fields(node):
            value = getattr(node, name)
            if isinstance(value, ast.AST):
                setattr(node, name, self.visit(value, nearby))
            elif isinstance(value, list):
                setattr(node, name, self._each(value, nearby))
        if "lineno" in node._attributes:
            # No extent: Python reports a method call on the line where its attribute ends.
            node.lineno = node.end_lineno = nearby.lineno  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = nearby.col_offset  # type: ignore[attr-defined]
            if isinstance(node, ast.Call) and isinstance(nearby, ast.expr):
                ast.copy_location(node, nearby)
        return node

    def _each(self, values: list[Node], nearby: ast.AST) -> list[Node]:
        results: list[Node] = []
        for value in values:
            result = self.visit(value, nearby) if isinstance(value, ast.AST) else value
            results += cast(list[Node], result if isinstance(result, list) else [result])
            if isinstance(value, ast.stmt):
                nearby = results[-1]
        return results

    def _mask_for(self, node: ast.AST) -> _Mask | None:
        reference = node.value if isinstance(node, ast.Expr) else node
        name = reference.value if isinstance(reference, ast.Subscript) else reference
        mask = self._masks.get(name.id) if isinstance(name, ast.Name) else None
        return mask if mask and isinstance(mask.original, list) == isinstance(node, ast.Expr) else None

    def _first_original(self, node: ast.AST) -> ast.AST | None:
        if isinstance(node, ast.Name):
            return _position(self._masks[node.id]) if node.id in self._masks else None
        for name in ("decorator_list",) if isinstance(node, ast.FunctionDef) else evaluated_fields(node):
            value = getattr(node, name)
            for child in value if isinstance(value, list) else (value,):
                if isinstance(child, ast.AST) and (found := self._first_original(child)):
                    return found
        return None


def _is_shown(node: ast.expr) -> bool:
    """Whether stage 1 lowers `node`, or has to know of it when it moves code into a lambda."""
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not) and isinstance(node.operand, ast.BoolOp)
    if isinstance(node, ast.Call):
        name = called_name(node)
        return name in EVALUATORS or lists_variables(node) or (name == "super" and not node.args)
    return is_control_expression(node) or isinstance(node, (ast.Lambda, *_FRAME_BOUND))


def _position(mask: _Mask) -> ast.AST:
    return mask.original[0] if isinstance(mask.original, list) else mask.original


def _replace(parent: ast.AST, field: str, index: int | None, child: ast.expr) -> None:
    if index is None:
        setattr(parent, field, child)
    else:
        getattr(parent, field)[index] = child


def _has_docstring(function: ast.FunctionDef) -> bool:
    return ast.get_docstring(function, clean=False) is not None


def _first_parameter(function: ast.FunctionDef | ast.Lambda) -> ast.arguments:
    """A signature with only the parameter that `super()` reads."""
    first = [ast.arg(parameter.arg) for parameter in (*function.args.posonlyargs, *function.args.args)][:1]
    return ast.arguments(posonlyargs=[], args=first, kwonlyargs=[], kw_defaults=[], defaults=[])


def _function(body: list[ast.stmt], position: ast.AST) -> ast.FunctionDef:
    function = cast(ast.FunctionDef, ast.parse("def function(): pass").body[0])
    function.body = [ast.copy_location(statement, position) for statement in body]
    return ast.copy_location(function, position)
