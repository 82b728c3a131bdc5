"""Proves that stock torch.fx traces a function correctly, by following which of its values are proxies.

Stock tracing records an operation that has a Proxy for an operand, and runs any other once, keeping the result. So a
function is harmless if it is straight-line code in which every operation has a Proxy or only literals:
`x + self.table` is, while `x + self.table[:n]` and `x + self.rng.random()` are not. Whatever has no rule here ends
the proof, and the function is rewritten.
"""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from astfx.rewriting import torch_names
from astfx.rewriting.definitions import Assignment, Definitions, variables_of
from astfx.rewriting.scopes import parameters


class _Kind(enum.Enum):
    PROXY = enum.auto()
    LITERAL = enum.auto()  # the same on every call, so computing with it while tracing is right
    OPERAND = enum.auto()  # a buffer, a setting or a default: it may be handed to a node, but not computed with


_Value: TypeAlias = "_Kind | tuple[_Value, ...]"  # a tuple stands for a tuple or a list written on the spot
_Arguments: TypeAlias = tuple[list[_Value], dict[str, _Value]]

# Unpacking a Proxy does not check its length, so `a, b = x.shape` would accept any rank. These fix their own length.
_FIXED_LENGTH = frozenset({"chunk", "max", "min", "sort", "topk"})
_CONVERSIONS = frozenset({"int", "float", "bool", "tuple", "min", "max", "round"})


class _Unproven(Exception):
    pass


class _Call(NamedTuple):
    """The function that is being followed."""

    owner: ast.ClassDef | None  # the class of `self`, in a method
    variables: frozenset[str]
    values: dict[str, _Value]


class Prover:
    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._results: dict[object, _Value | None] = {}  # None for a call that is unproven, or under way

    def is_harmless(self, function: ast.FunctionDef, owner: ast.ClassDef | None) -> bool:
        """Whether the body is traced correctly when each parameter without a default is a Proxy."""
        has_self = _has_self(function, owner)
        is_static = any(ast.unparse(decorator) == "staticmethod" for decorator in function.decorator_list)
        given = parameters(function)[owner is not None and not is_static :]
        values: dict[str, _Value] = {parameter.arg: _Kind.PROXY for parameter in given}
        values.update(dict.fromkeys(_optional(function), _Kind.OPERAND))
        try:
            self._run(function, owner if has_self else None, values)
        except (_Unproven, RecursionError):
            return False
        return True

    def _run(self, function: ast.FunctionDef, owner: ast.ClassDef | None, values: dict[str, _Value]) -> _Value:
        key = (function, owner, frozenset(values.items()))
        if key not in self._results:
            self._results[key] = None
            # One Proxy stands for all of a root's `*args`, which then behaves like no tuple.
            stars = {star.arg for star in (function.args.vararg, function.args.kwarg) if star}
            known = {name: value for name, value in values.items() if name not in stars}
            self._results[key] = self._body(function.body, _Call(owner, variables_of(function), known))
        return _proven(self._results[key])

    def _body(self, statements: list[ast.stmt], call: _Call) -> _Value:
        for statement in statements:
            match statement:
                case ast.Pass() | ast.AnnAssign(value=None):
                    pass
                case ast.Expr(value):
                    self._value(value, call)
                case ast.Assign(targets, value):
                    self._assign(targets, value, call)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign([target], value, call)
                case ast.Return(ast.expr() as value) if statement is statements[-1]:
                    return self._value(value, call)
                case ast.Return(None) | ast.Raise() if statement is statements[-1]:
                    pass  # with no branch before it, a `raise` stops the trace just as it stops every call
                case _:
                    raise _Unproven
        return _Kind.LITERAL

    def _assign(self, targets: list[ast.expr], source: ast.expr, call: _Call) -> None:
        value = self._value(source, call)
        callee = source.func if isinstance(source, ast.Call) else None
        has_fixed_length = isinstance(callee, ast.Attribute) and (callee.attr in _FIXED_LENGTH or _is_own(callee, call))
        pending = [(target, value) for target in targets]
        for target, value in pending:
            if isinstance(target, ast.Name) and target.id != "self":
                call.values[target.id] = value
            elif not isinstance(target, (ast.Tuple, ast.List)):
                raise _Unproven
            elif isinstance(value, tuple) and len(value) == len(target.elts):
                pending += zip(target.elts, value)
            else:
                _require(value is _Kind.PROXY and has_fixed_length)
                pending += [(part, value) for part in target.elts]

    def _value(self, node: ast.expr, call: _Call) -> _Value:
        match node:
            case ast.Constant():
                return _Kind.LITERAL
            case ast.Name(name) if name in call.variables:
                return _proven(call.values.get(name))
            case ast.Name():
                meaning = self._definitions.meaning(node)
                _require(isinstance(meaning, ast.expr) and _is_literal(meaning) or _is_constant(meaning))
                return _Kind.LITERAL
            case ast.Attribute():
                return self._attribute(node, call)
            case ast.Tuple(parts) | ast.List(parts):
                return tuple(self._value(part, call) for part in parts)
            case ast.Dict(keys, parts):
                _require(all(isinstance(key, ast.Constant) for key in keys))
                self._values(parts, call)
                return _Kind.OPERAND
            case ast.Slice(lower, upper, step):
                return tuple(self._values(filter(None, (lower, upper, step)), call))
            case ast.Subscript(container, index):
                _require(self._values([container, index], call)[0] is _Kind.PROXY)
                return _Kind.PROXY
            case ast.BinOp(left, ast.Mod(), right):
                operands = self._values([left, right], call)
                _require(operands[0] is _Kind.PROXY or operands[1] is _Kind.LITERAL)  # `"%d" % x` prints the Proxy
                return _operated(operands)
            case ast.BinOp(left, _, right):
                return _operated(self._values([left, right], call))
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() | ast.Eq() | ast.NotEq()], [right]):
                return _operated(self._values([left, right], call))
            case ast.UnaryOp(ast.USub() | ast.UAdd() | ast.Invert(), operand):
                return _operated([self._value(operand, call)])
            case ast.Call():
                return self._result(node, call)
        raise _Unproven

    def _values(self, nodes: Iterable[ast.expr], call: _Call) -> list[_Value]:
        return [self._value(node, call) for node in nodes]

    def _attribute(self, node: ast.Attribute, call: _Call) -> _Value:
        if _is_constant(self._definitions.meaning(node, call.variables)):
            return _Kind.LITERAL
        if _is_own(node, call):
            return _joined([self._stored(assignment) for assignment in self._assignments(node, call)])
        # A Proxy reads an attribute only where it is used, and a call like `cache.update(x)` may come between.
        _require(self._value(node.value, call) is _Kind.PROXY and node.attr in torch_names.TENSOR_ATTRIBUTES)
        return _Kind.PROXY

    def _assignments(self, node: ast.Attribute, call: _Call) -> list[Assignment]:
        """An attribute that the file does not assign may be anything: a base's property, or `training`."""
        assignments = self._definitions.assignments(call.owner, node.attr) if call.owner else []
        _require(bool(assignments) and node.attr != "training")
        return assignments

    def _stored(self, assignment: Assignment) -> _Value:
        """What reading an attribute gives."""
        value, path = assignment.value, self._callee_path(assignment)
        if not isinstance(value, ast.expr):  # a property runs code
            raise _Unproven
        if path in ("torch.nn.Parameter", "torch.nn.parameter.Parameter"):
            return _Kind.PROXY
        if _is_literal(value):
            return _Kind.LITERAL
        match value:
            case ast.Call(ast.Attribute(attr="register_buffer")):
                return _Kind.OPERAND
        # A node takes numbers and tensors. What any other call makes may be an object that it cannot take.
        for node in ast.walk(value):
            _require(not isinstance(node, ast.Lambda))
            if isinstance(node, ast.Call) and not (isinstance(node.func, ast.Name) and node.func.id in _CONVERSIONS):
                namespace, _, name = self._callee_path(assignment._replace(value=node)).partition(".")
                _require(namespace in ("torch", "math") and name.islower())
        return _Kind.OPERAND

    def _callee_path(self, assignment: Assignment) -> str:
        """The imported name that is called to make the value, or the empty string."""
        value = assignment.value
        path = self._definitions.meaning(value.func, assignment.variables) if isinstance(value, ast.Call) else None
        return path if isinstance(path, str) else ""

    def _result(self, node: ast.Call, call: _Call) -> _Value:
        args = self._values(node.args, call)
        kwargs = {keyword.arg or "**": self._value(keyword.value, call) for keyword in node.keywords}
        _require(not kwargs.keys() & {"**", "generator"})
        callee = self._definitions.meaning(node.func, call.variables)
        if isinstance(callee, str):
            return _imported_result(callee, args)
        if isinstance(callee, ast.FunctionDef):
            return self._entered(callee, None, (args, kwargs))
        if not isinstance(node.func, ast.Attribute):
            raise _Unproven
        if _is_own(node.func, call):
            # A subclass in another file may override the callee, which can only notice the trace by a Proxy.
            _require(_holds_proxy((*args, *kwargs.values())))
            return _joined([self._called(each, call, (args, kwargs)) for each in self._assignments(node.func, call)])
        # In-place methods are unproven, since an `x.shape` that was read earlier would see `x.unsqueeze_(0)`.
        _require(not node.func.attr.endswith("_") and self._value(node.func.value, call) is _Kind.PROXY)
        return _Kind.PROXY

    def _called(self, assignment: Assignment, call: _Call, arguments: _Arguments) -> _Value:
        """The result of calling a method or a layer."""
        value = assignment.value
        if isinstance(value, ast.FunctionDef):
            return self._entered(value, call.owner, arguments)
        if isinstance(value, ast.IfExp):
            arms = (assignment._replace(value=arm) for arm in (value.body, value.orelse))
            return _joined([self._called(arm, call, arguments) for arm in arms])
        if not isinstance(value, ast.Call):
            raise _Unproven
        cls = self._definitions.meaning(value.func, assignment.variables)
        if isinstance(cls, str) and torch_names.is_leaf_layer(cls):
            return _Kind.PROXY
        _require(not self._definitions.has_hooks)  # those of a layer that is traced through run only while tracing
        if cls == "torch.nn.Sequential":
            _require(len(arguments[0]) == 1)
            result = arguments[0][0]
            for layer in value.args:
                _require(isinstance(layer, (ast.Call, ast.IfExp)))
                result = self._called(assignment._replace(value=layer), call, ([result], {}))
            return result
        if not isinstance(cls, ast.ClassDef):
            raise _Unproven
        _require(set(self._definitions.outside_bases(cls)) == {"torch.nn.Module"})
        _require(not any(relative.decorator_list for relative in self._definitions.family(cls)))
        _require(not self._definitions.assignments(cls, "__call__"))
        forwards = [each.value for each in self._definitions.assignments(cls, "forward")]
        methods = [forward for forward in forwards if isinstance(forward, ast.FunctionDef)]
        _require(bool(methods) and methods == forwards)
        return _joined([self._entered(method, cls, arguments) for method in methods])

    def _entered(self, function: ast.FunctionDef, owner: ast.ClassDef | None, arguments: _Arguments) -> _Value:
        """Follow a call into a function of this file."""
        is_static = [ast.unparse(decorator) for decorator in function.decorator_list] == ["staticmethod"]
        has_self = _has_self(function, owner)
        _require(is_static or not function.decorator_list and has_self == (owner is not None))
        names = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)][has_self:]
        values = {**dict.fromkeys(_optional(function), _Kind.OPERAND), **dict(zip(names, arguments[0])), **arguments[1]}
        return self._run(function, owner if has_self else None, values)


def _imported_result(path: str, args: list[_Value]) -> _Value:
    namespace, _, name = path.rpartition(".")
    if namespace == "math":  # stock tracing wraps these
        _require(bool(args) and not any(isinstance(value, tuple) for value in args))
        return _operated(args)
    first = args[0] if args else None
    if namespace == "torch" and name in torch_names.JOINS:
        _require(isinstance(first, tuple) and _Kind.PROXY in first)
    elif path == "torch.einsum":
        _require(first is _Kind.LITERAL and _Kind.PROXY in args)
    else:
        _require(torch_names.is_operation(path) and first is _Kind.PROXY)
    return _Kind.PROXY


def _operated(operands: list[_Value]) -> _Value:
    if _Kind.PROXY in operands:
        return _Kind.PROXY
    _require(all(operand is _Kind.LITERAL for operand in operands))
    return _Kind.LITERAL


def _joined(values: list[_Value]) -> _Value:
    return values[0] if len(set(values)) == 1 else _Kind.OPERAND


def _holds_proxy(value: _Value) -> bool:
    return any(map(_holds_proxy, value)) if isinstance(value, tuple) else value is _Kind.PROXY


def _is_literal(node: ast.expr) -> bool:
    kinds = (ast.Constant, ast.Tuple, ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator, ast.Load)
    return all(isinstance(part, kinds) for part in ast.walk(node))


def _is_constant(path: object) -> bool:
    namespace, _, name = path.rpartition(".") if isinstance(path, str) else ("", "", "")
    return namespace in ("torch", "math") and name in torch_names.CONSTANTS


def _is_own(node: ast.Attribute, call: _Call) -> bool:
    return call.owner is not None and isinstance(node.value, ast.Name) and node.value.id == "self"


def _has_self(function: ast.FunctionDef, owner: ast.ClassDef | None) -> bool:
    return owner is not None and [parameter.arg for parameter in parameters(function)[:1]] == ["self"]


def _optional(function: ast.FunctionDef) -> list[str]:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    named = [parameter for parameter, default in zip(given.kwonlyargs, given.kw_defaults) if default]
    return [parameter.arg for parameter in (*positional[len(positional) - len(given.defaults) :], *named)]


def _require(condition: bool) -> None:
    if not condition:
        raise _Unproven


def _proven(value: _Value | None) -> _Value:
    if value is None:
        raise _Unproven
    return value
