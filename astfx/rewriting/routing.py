"""Stage 2: route every attribute, call, subscript and operator through the runtime.

Its output is only ever compiled, so it works on `ast`, where each new node takes the position of the one it replaces.
"""

from __future__ import annotations

import ast
from typing import TypedDict, TypeGuard, TypeVar, cast

from astfx.rewriting.names import Reserved, mangled
from astfx.rewriting.scopes import UNTOUCHED, evaluated_fields, parameters
from astfx.runtime.protocol import Shape, Targets

Node = TypeVar("Node", bound=ast.AST)

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.MatMult: "matmul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Is: "is_",
    ast.IsNot: "is_not",
    ast.In: "in",
    ast.NotIn: "not in",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Not: "not_",
}
_LOAD = ast.Load()


class _Position(TypedDict):
    lineno: int
    end_lineno: int
    col_offset: int
    end_col_offset: int


class Routing(ast.NodeTransformer):
    """Rewrites the output of stage 1 in place. `class_name` is the class whose name mangles private attributes.

    Each read of a variable in `doubtful` is routed too, since only a tracer knows on which paths it is bound.
    """

    def __init__(self, names: Reserved, class_name: str | None, doubtful: frozenset[str] = frozenset()) -> None:
        self._doubtful = doubtful
        self._names = names
        self._class_name = class_name
        self._reserved = {names.runtime}  # and each frame, whose name a stored file has already chosen

    def generic_visit(self, node: Node) -> Node:
        if isinstance(node, UNTOUCHED):
            return node
        for name in evaluated_fields(node):
            value = getattr(node, name)
            if isinstance(value, ast.AST):
                setattr(node, name, self.visit(value))
            elif isinstance(value, list):
                results: list[object] = []
                for item in value:
                    result = self.visit(item) if isinstance(item, ast.AST) else item
                    results += result if isinstance(result, list) else [result]
                setattr(node, name, results)
        if isinstance(node, ast.FunctionDef):
            self._announce_parameters(node)
        return node

    def _announce_parameters(self, function: ast.FunctionDef) -> None:
        starred = (function.args.vararg, function.args.kwarg)
        names = tuple(each.arg for each in parameters(function) if each not in starred and each.arg != "self")
        if names:
            first = function.body[0]
            values = ast.Tuple([ast.copy_location(ast.Name(name, _LOAD), first) for name in names], _LOAD)
            call = self._runtime("received", first, names, ast.copy_location(values, first))
            has_docstring = ast.get_docstring(function, clean=False) is not None
            function.body.insert(has_docstring, ast.copy_location(ast.Expr(call), first))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._doubtful and isinstance(node.ctx, ast.Load) and node.id not in self._reserved:
            return self._runtime("bound", node, node)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        self.generic_visit(node)
        node.decorator_list = [self._runtime("callee", decorator, decorator) for decorator in node.decorator_list]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if self._is_reserved(node):
            return node
        if isinstance(node.ctx, ast.Load):
            return self._lookup("attr", node)
        node.value = self._runtime("of", node, self.visit(node.value))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        node.value = self._runtime("at", node, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = node.func
        if self._is_runtime_call(function, "callee"):  # stage 1 has already routed this call
            function = function.args[0]
        elif self._is_runtime_call(node, "Frame") or self._is_runtime_call(node, "bind"):
            node.args[1:] = map(self.visit, node.args[1:])  # the first is a lambda that only lists variables
            return node
        elif self._is_reserved(function):
            return self.generic_visit(node)
        if _has_star(node.args) or any(keyword.arg is None for keyword in node.keywords):
            node.func = self._runtime("starred", node, self.visit(function))
        elif isinstance(function, ast.Attribute) and not self._is_reserved(function):
            node.func = self._lookup("method", function)
            node.lineno, node.col_offset = node.func.lineno, node.func.col_offset
        else:
            node.func = self._runtime("callee", node, self.visit(function))
        node.args = [self.visit(argument) for argument in node.args]
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            keyword.value = value if keyword.arg else self._runtime("keywords", value, value)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = self._runtime("star", node, node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self._runtime("binary", node, _OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) > 1:  # a chain that stage 1 had to leave
            return node
        return self._runtime("binary", node, _OPERATORS[type(node.ops[0])], node.left, node.comparators[0])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if _is_constant(node):
            return node
        return self._runtime("unary", node, _OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        if all(map(_is_constant, node.values)):
            return node
        return self._runtime("join", node, *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        conversion = chr(node.conversion) if node.conversion > 0 else ""
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return self._runtime("field", node, self.visit(node.value), conversion, spec)

    def visit_List(self, node: ast.List | ast.Tuple) -> ast.expr:
        self.generic_visit(node)
        return self._display(node) if isinstance(node.ctx, ast.Load) and _has_star(node.elts) else node

    visit_Tuple = visit_List

    def visit_Set(self, node: ast.Set) -> ast.expr:
        return node if all(map(_is_constant, node.elts)) else self._display(self.generic_visit(node))

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        self.generic_visit(node)
        if all(map(_is_constant, node.keys)):
            return node
        entries = [[value] if key is None else [key, value] for key, value in zip(node.keys, node.values)]
        return self._runtime("mapping", node, *(ast.copy_location(ast.Tuple(entry, _LOAD), node) for entry in entries))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        self.generic_visit(node)
        target = node.target
        if not isinstance(target, ast.Name):
            cast(ast.Call, target.value).args.append(ast.copy_location(ast.Constant(True), target))  # to `of` or `at`
            return node
        name = "i" + _OPERATORS[type(node.op)].rstrip("_")
        current = ast.copy_location(ast.Name(target.id, _LOAD), target)
        value = self._assigned(target, self._runtime("binary", node, name, current, node.value))
        return ast.copy_location(ast.Assign([target], value), node)

    def visit_AnnAssign(self, node: ast.AnnAssign | ast.NamedExpr) -> ast.AST:
        self.generic_visit(node)
        if node.value is not None:
            node.value = self._assigned(node.target, node.value)
        return node

    visit_NamedExpr = visit_AnnAssign

    def visit_Assign(self, node: ast.Assign) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        if all(_fits(target, node.value) for target in node.targets):
            node.value = self._assigned(node.targets[0], node.value)
            return node
        if len(node.targets) == 1:
            (target,) = node.targets
            node.value = self._assigned(target, self._runtime("unpack", target, node.value, _shape(target)))
            return node
        hold = ast.copy_location(ast.Assign([self._held(node, ast.Store())], node.value), node)
        return [hold, *self._distribute(node.targets)]

    def visit_Delete(self, node: ast.Delete | ast.Tuple | ast.List) -> list[ast.stmt]:
        """One `del` for each target. A variable is read first, since it may be bound on some paths only."""
        statements: list[ast.stmt] = []
        for target in node.targets if isinstance(node, ast.Delete) else node.elts:
            if isinstance(target, (ast.Tuple, ast.List)):
                statements += self.visit_Delete(target)
                continue
            if isinstance(target, ast.Name):
                read = self.visit(ast.copy_location(ast.Name(target.id, _LOAD), target))
                statements.append(ast.copy_location(ast.Expr(read), target))
            statements.append(ast.copy_location(ast.Delete([self.visit(target)]), target))
        return statements or [ast.copy_location(ast.Pass(), node)]

    def visit_With(self, node: ast.With) -> ast.stmt:
        for item in node.items:
            if self._is_runtime_call(item.context_expr, "Frame") and isinstance(item.optional_vars, ast.Name):
                self._reserved.add(item.optional_vars.id)
        self.generic_visit(node)
        for index, item in reversed(list(enumerate(node.items))):
            target = item.optional_vars
            if isinstance(target, (ast.Tuple, ast.List)):
                if later := node.items[index + 1 :]:  # they may use the names that this item binds
                    node.body = [ast.copy_location(ast.With(later, node.body), node)]
                    del node.items[index + 1 :]
                item.optional_vars = self._held(target, ast.Store())
                node.body[:0] = self._distribute([target])
        return node

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.target, (ast.Tuple, ast.List)) and not getattr(node, "is_async", False):
            node.iter = self._runtime("unpacking", node.target, node.iter, _shape(node.target))
        if isinstance(node, ast.For) and isinstance(target := node.target, ast.Name):
            item = self._assigned(target, ast.copy_location(ast.Name(target.id, _LOAD), target))
            node.body.insert(0, ast.copy_location(ast.Expr(item), target))
        return node

    visit_comprehension = visit_For

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        node.exc = node.exc and self._runtime("exception", node, self.visit(node.exc))
        node.cause = node.cause and self._runtime("exception", node, self.visit(node.cause))
        return node

    def _distribute(self, targets: list[ast.expr]) -> list[ast.stmt]:
        """Assign the held value to each of `targets`, and let go of it."""
        statements: list[ast.stmt] = []
        for target in targets:
            value: ast.expr = self._held(target, _LOAD)
            if isinstance(target, (ast.Tuple, ast.List)):
                value = self._runtime("unpack", target, value, _shape(target))
            statements.append(ast.copy_location(ast.Assign([target], self._assigned(target, value)), target))
        return [*statements, ast.copy_location(ast.Delete([self._held(targets[-1], ast.Del())]), targets[-1])]

    def _assigned(self, target: ast.expr, value: ast.expr) -> ast.expr:
        targets = _targets(target)
        return value if targets is None or _is_constant(value) else self._runtime("assigned", value, targets, value)

    def _held(self, position: ast.AST, context: ast.expr_context) -> ast.Name:
        return ast.copy_location(ast.Name(self._names.value, context), position)

    def _display(self, node: ast.List | ast.Tuple | ast.Set) -> ast.expr:
        items = ast.copy_location(ast.List(node.elts, _LOAD), node)
        return self._runtime("display", node, type(node).__name__.lower(), items)

    def _lookup(self, name: str, node: ast.Attribute) -> ast.expr:
        owner = self.visit(node.value)
        if node.end_lineno and node.end_col_offset and node.end_lineno != node.lineno:
            # In a chain of calls over several lines, Python reports the line of the attribute's name.
            node.lineno, node.col_offset = node.end_lineno, max(node.end_col_offset - len(node.attr), 0)
        return self._runtime(name, node, owner, mangled(node.attr, self._class_name))

    def _runtime(self, name: str, position: ast.expr | ast.stmt, *arguments: ast.expr | Shape | str | None) -> ast.Call:
        """`_fx.name(*arguments)` at `position`. An argument that is no node becomes a constant."""
        line, column = position.lineno, position.col_offset
        start: _Position = {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}
        function = ast.Attribute(ast.Name(self._names.runtime, _LOAD, **start), name, _LOAD, **start)
        # The stubs of `ast` do not know that a constant may be a tuple, as a shape is.
        nodes = [it if isinstance(it, ast.expr) else ast.Constant(cast(str, it), **start) for it in arguments]
        return ast.copy_location(ast.Call(function, nodes, []), position)

    def _is_reserved(self, node: ast.expr) -> TypeGuard[ast.Attribute]:
        return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in self._reserved

    def _is_runtime_call(self, node: ast.expr, name: str) -> TypeGuard[ast.Call]:
        return isinstance(node, ast.Call) and self._is_reserved(node.func) and node.func.attr == name


def _has_star(nodes: list[ast.expr]) -> bool:
    return any(isinstance(node, ast.Starred) for node in nodes)


def _is_constant(node: ast.expr | None) -> bool:
    return _is_constant(node.operand) if isinstance(node, ast.UnaryOp) else isinstance(node, ast.Constant)


def _shape(target: ast.expr) -> Shape | str | None:
    if isinstance(target, (ast.Tuple, ast.List)):
        return tuple(map(_shape, target.elts))
    return "*" if isinstance(target, ast.Starred) else None


def _targets(target: ast.expr) -> Targets:
    if isinstance(target, (ast.Tuple, ast.List)) and not _has_star(target.elts):
        return tuple(map(_targets, target.elts))
    return target.id if isinstance(target, ast.Name) else None


def _fits(target: ast.expr, value: ast.expr) -> bool:
    """Whether the assignment takes nothing apart but displays written on the spot, as in `a, b = b, a`."""
    if not isinstance(target, (ast.Tuple, ast.List)):
        return True
    if not isinstance(value, (ast.Tuple, ast.List)) or len(value.elts) != len(target.elts) or _has_star(target.elts):
        return False
    return all(map(_fits, target.elts, value.elts))
