"""The type of one operation's result, from the types of its arguments."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import operator
import re
import sys
import types
import typing
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from astfx.ir import checks, ops
from astfx.ir.effects import rules as effect_rules
from astfx.ir.types import hints
from astfx.ir.types.hints import NONE, NUMBERS
from astfx.torch_private import modules, operators

TypeOf = Callable[[Any], Any]


def _all(module: Any, names: str, hint: Any) -> dict[Any, Any]:
    return {getattr(module, name): hint for name in names.split()}


_RESULTS = {
    **dict.fromkeys([bool, isinstance, hasattr, callable, any, all, ops.has_state], bool),
    **_all(operator, "not_ truth is_ is_not contains", bool),
    **_all(torch, "is_tensor is_grad_enabled is_autocast_enabled", bool),
    **_all(math, "isnan isinf isfinite", bool),
    **dict.fromkeys([int, len, operator.index, checks.check_index, checks.check_key, checks.handler_for], int),
    **_all(math, "floor ceil trunc gcd", int),
    **_all(math, "sqrt exp log log2 log10 pow sin cos tan tanh fabs", float),
    **dict.fromkeys([str, repr, format, ops.text, checks.type_name], str),
    **_all(checks, "check check_not check_length guard guard_argument", NONE),
    **dict.fromkeys([print, operator.setitem, ops.write_state], NONE),
    float: float,
    range: range,
    torch.Size: list[int],
    torch.device: torch.device,
}
_TENSOR_ATTRIBUTES = {
    **dict.fromkeys("T H mT mH data real imag".split(), Tensor),
    **dict.fromkeys("requires_grad is_cuda is_cpu is_meta is_leaf is_sparse is_quantized is_nested".split(), bool),
    **{"shape": list[int], "ndim": int, "dtype": torch.dtype, "device": torch.device, "grad": Tensor | None},
}
_TENSOR_METHODS = {
    **dict.fromkeys("float double half bfloat16 int long short bool byte char cpu cuda to new_tensor".split(), Tensor),
    **dict.fromkeys("ndimension nelement".split(), int),
}
_COMPARISONS = frozenset(_all(operator, "eq ne lt le gt ge", None))
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor neg pos invert abs"
_OPERATORS = frozenset([*_all(operator, _ARITHMETIC, None), *effect_rules.IN_PLACE_OPERATORS, abs, min, max])
_BITWISE = frozenset(_all(operator, "and_ or_ xor iand ior ixor", None)) | {min, max}


def of_function(node: fx.Node, type_of: TypeOf) -> Any:
    target: Any = node.target
    if type(target).__hash__ is None:
        return None
    if target in _RESULTS:
        return _RESULTS[target]
    if target in _COMPARISONS or target in _OPERATORS:
        return _of_operator(target, [hints.required(type_of(operand)) for operand in node.args])
    if target is ops.choose or target is ops.given_or:
        return hints.union(map(type_of, node.args[-2:]))
    first = hints.required(type_of(node.args[0])) if node.args else None
    if target is ops.pick:
        return element_type(first)
    if target is operator.getitem:
        return item_type(first, node.args[1], type_of)
    if target is getattr or target is ops.read_state:
        return attribute_type(first, node.args[1])
    if target is ops.sequence or (target is tuple and hints.fields(first)):
        return first
    if target in (list, tuple, sorted):
        return hints.generic(list, [element_type(first)])
    if target is dict:
        return first if hints.origin(first) is dict else None
    if target is sum:
        return _of_operator(operator.add, [element_type(first), int])
    if hints.is_named_tuple(target) or (target is ops.rebuild and hints.is_named_tuple(node.args[0])):
        return node.args[0] if target is ops.rebuild else target
    if registered := operators.as_operator(target):
        return _by_schema(operators.overloads(registered), node, type_of)
    if name := operators.tensor_function_name(target):
        return _of_torch_function(name, node, type_of)
    own = (getattr(target, "__module__", None) or "").startswith("astfx.")
    return _of_python_function(target) if isinstance(target, types.FunctionType) and not own else None


def _of_operator(target: Any, operands: list[Any]) -> Any:
    if target in (min, max) and len(operands) == 1:
        return element_type(operands[0])
    if hints.origin(operands[0]) is list or operands[0] is str:
        return bool if target in _COMPARISONS else operands[0]
    if Tensor in operands:
        return Tensor
    if None in operands:
        return None
    if target in _COMPARISONS:
        return bool
    if all(hints.origin(operand) is tuple for operand in operands):
        return hints.generic(tuple, [field for operand in operands for field in typing.get_args(operand)])
    if not all(operand in NUMBERS for operand in operands):
        return next((operand for operand in operands if hints.origin(operand) is list), None)
    if target in (operator.truediv, operator.itruediv) and complex not in operands:
        return float
    widest = max(operands, key=NUMBERS.index)
    return int if widest is bool and target not in _BITWISE else widest


def element_type(container: Any) -> Any:
    """What iterating gives."""
    if container is Tensor or container is str or container is range:
        return int if container is range else container
    if hints.origin(container) in (list, dict):
        return typing.get_args(container)[0]
    return hints.union(hints.fields(container) or ())


def item_type(container: Any, key: Any, type_of: TypeOf) -> Any:
    if hints.origin(container) is dict:
        return typing.get_args(container)[1]
    fields = hints.fields(container)
    if isinstance(key, slice):
        if fields is None:
            return container
        return None if effect_rules.nodes_in(key) else hints.generic(tuple, fields[key])
    if fields is not None and isinstance(key, int):
        return fields[key] if -len(fields) <= key < len(fields) else None
    return element_type(container) if container is Tensor or type_of(key) is not None else None


def attribute_type(owner: Any, name: Any) -> Any:
    if owner is Tensor:
        return _TENSOR_ATTRIBUTES.get(name)
    if owner is torch.device:
        return {"type": str, "index": int | None}.get(name)
    if (fields := hints.fields(owner)) is not None:
        position = hints.field_position(owner, name)
        return None if position is None else fields[position]
    return hints.annotations_of(owner).get(name) if isinstance(owner, type) else None


def of_method(node: fx.Node, type_of: TypeOf) -> Any:
    receiver, name = hints.required(type_of(node.args[0])), str(node.target)
    if receiver is Tensor:
        return _TENSOR_METHODS.get(name) or _by_schema(operators.aten_overloads(name), node, type_of)
    parts = typing.get_args(receiver)
    if hints.origin(receiver) is list:
        return {"pop": parts[0], "copy": receiver, "index": int, "count": int, "numel": int, "append": NONE}.get(name)
    if hints.origin(receiver) is dict:
        key, item = parts
        if name == "get":
            return hints.union([item, type_of(node.args[2]) if len(node.args) > 2 else NONE])
        views = {"keys": key, "values": item, "items": hints.generic(tuple, parts)}
        return hints.generic(list, [views[name]]) if name in views else {"pop": item, "copy": receiver}.get(name)
    return _by_schema(operators.aten_overloads(name), node, type_of) if receiver is str else None


def _of_torch_function(name: str, node: fx.Node, type_of: TypeOf) -> Any:
    if not isinstance(node.target, types.FunctionType):
        return _by_schema(operators.aten_overloads(name), node, type_of) or (Tensor if "tensor" in name else None)
    if "return_indices" in node.kwargs and isinstance(node.kwargs["return_indices"], bool):
        return tuple[Tensor, Tensor] if node.kwargs["return_indices"] else Tensor
    declared = _declared_result(node.target)
    results = {_result_of(operators.schema(each)) for each in operators.aten_overloads(name)}
    return declared or (results.pop() if len(results) == 1 else None)


def _result_of(schema: Any) -> Any:
    results = [hints.of_script_type(result.type) for result in schema.returns] or [NONE]
    return results[0] if len(results) == 1 else hints.generic(tuple, results)


class _Overload(typing.NamedTuple):
    parameters: dict[str, Any]
    positional: list[str]
    needed: frozenset[str]
    result: Any


@functools.cache
def _described(overload: Any) -> _Overload:
    schema = operators.schema(overload)
    return _Overload(
        {each.name: hints.of_script_type(each.type) for each in schema.arguments},
        [each.name for each in schema.arguments if not each.kwarg_only],
        frozenset(each.name for each in schema.arguments if not each.has_default_value()),
        _result_of(schema),
    )


def _by_schema(overloads: list[Any], node: fx.Node, type_of: TypeOf) -> Any:
    """The result that all overloads which could be meant agree on."""
    described = [_described(overload) for overload in overloads]
    if len({each.result for each in described}) > 1:
        on_tensors = [each for each in described if Tensor in map(hints.required, each.parameters.values())]
        # TorchScript registers operations on numbers and lists under the same names.
        described = described if node.args and type_of(node.args[0]) is str else on_tensors or described
        described = [each for each in described if _fits(each, node, type_of)] or described
    results = {each.result for each in described}
    return results.pop() if len(results) == 1 else None


def _fits(overload: _Overload, node: fx.Node, type_of: TypeOf) -> bool:
    renamed = {"input": "self", "axis": "dim", "keepdims": "keepdim"}
    given = dict(zip(overload.positional, node.args))
    given |= {name if name in overload.parameters else renamed.get(name, name): v for name, v in node.kwargs.items()}
    if len(node.args) > len(overload.positional) or not overload.needed <= set(given) <= set(overload.parameters):
        return False
    for name, value in given.items():
        wanted, found = hints.required(overload.parameters[name]), hints.required(type_of(value))
        if wanted is None or found in (None, NONE):
            continue
        if (wanted is Tensor) != (found is Tensor) or (wanted is str) != (found is str):
            return False
    return True


def accepts_none(callee: Any, position: int | str) -> bool:
    """Whether None means something as this argument of a function, or of the tensor method of this name."""
    if isinstance(callee, (types.FunctionType, types.MethodType)):
        parameters = inspect.signature(callee).parameters
        names = list(parameters)
        name = position if isinstance(position, str) else names[min(position, len(names) - 1)]
        declared = hints.annotations_of(callee).get(name)
        return name in parameters and (parameters[name].default is None or hints.is_optional(declared))
    registered = operators.as_operator(callee)
    name = callee if isinstance(callee, str) else operators.tensor_function_name(callee) or ""
    for overload in map(_described, operators.overloads(registered) if registered else operators.aten_overloads(name)):
        key = position if isinstance(position, str) else "".join(overload.positional[position : position + 1])
        if hints.is_optional(overload.parameters.get(key)):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _declared_result(function: Any) -> Any:
    return hints.annotations_of(function).get("return")


@functools.lru_cache(maxsize=256)
def _of_python_function(function: Any) -> Any:
    return _declared_result(function) or _ask_torchscript(function)


def of_layer(layer: nn.Module) -> Any:
    if isinstance(layer, nn.RNNBase):
        return tuple[Tensor, tuple[Tensor, Tensor]] if isinstance(layer, nn.LSTM) else tuple[Tensor, Tensor]
    if effect_rules.is_stock_layer(layer) and vars(layer).get("return_indices"):
        return tuple[Tensor, Tensor]
    if isinstance(layer, torch.jit.ScriptModule):
        return _result_of(layer.forward.schema)  # type: ignore[attr-defined]
    if declared := _declared_result(type(layer).forward):
        return declared
    # Scripting replaces children in place, so it gets a copy of the tree.
    return Tensor if effect_rules.is_stock_layer(layer) else _ask_torchscript(modules.with_tensors(layer, lambda t: t))


def _ask_torchscript(callee: Any) -> Any:
    """Compiling tells the type without running the user's code. Most code does not compile, which is no error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compiled = torch.jit.script(callee)
        return _result_of((compiled.forward if isinstance(callee, nn.Module) else compiled).schema)
    except Exception:
        return None


_LAST_FRAME = re.compile(r'File "(?P<file>[^\n]*)", line (?P<line>\d+), in [^\n]*\n(?P<text>[^\n]*)[\s~^]*\Z')


def last_frame(node: fx.Node) -> re.Match[str] | None:
    """The `file`, `line` and `text` of the user's source that a node came from."""
    trace = node.meta.get("stack_trace") or ""
    return _LAST_FRAME.search(trace, max(trace.rfind('File "'), 0))


def of_annotated_local(node: fx.Node) -> Any:
    """The `T` of the line `name: T = callee(...)`, if the node is that call."""
    frame = last_frame(node)
    if frame is None or not re.match(r"\s*\w+\s*:.*=", frame["text"]):
        return None
    for ending in ("", ")"):  # the call may go on in the next lines
        try:
            statement = ast.parse(frame["text"].strip() + "\n" + ending).body[0]
        except SyntaxError:
            continue
        if isinstance(statement, ast.AnnAssign) and _is_outermost(statement.value, node, frame["text"]):
            files = (vars(module) for module in list(sys.modules.values()) if isinstance(module, types.ModuleType))
            scope = next((names for names in files if names.get("__file__") == frame["file"]), {})
            try:
                return hints.normal(_look_up(statement.annotation, {**_ALWAYS_KNOWN, **scope}))
            except (AttributeError, KeyError, TypeError, SyntaxError):
                return None
    return None


def _is_outermost(value: ast.expr | None, node: fx.Node, text: str) -> bool:
    if isinstance(value, ast.Subscript):
        return node.target is operator.getitem and not any(user.stack_trace == node.stack_trace for user in node.users)
    callee = value.func if isinstance(value, ast.Call) else None
    spelled = getattr(callee, "attr", None) or getattr(callee, "id", None)
    called = node.meta.get("module") or (node.target if isinstance(node.target, str) else node.target.__name__)
    return spelled == called.rpartition(".")[2] and text.count(f"{spelled}(") == 1


_ALWAYS_KNOWN = {**vars(typing), "torch": torch} | {cls.__name__: cls for cls in (*NUMBERS, str, list, tuple, dict)}


def _look_up(expression: ast.expr, scope: dict[str, Any]) -> Any:
    """The value of an annotation. Python never evaluates those of locals, so no call in one may run here."""
    match expression:
        case ast.Name(name):
            return scope[name]
        case ast.Constant(str(text)):
            return _look_up(ast.parse(text, mode="eval").body, scope)
        case ast.Constant(value):
            return value
        case ast.Attribute(owner, name):
            return getattr(_look_up(owner, scope), name)
        case ast.Tuple(items):
            return tuple(_look_up(item, scope) for item in items)
        case ast.Subscript(container, parts):
            return _look_up(container, scope)[_look_up(parts, scope)]
        case ast.BinOp(left, ast.BitOr(), right):
            return _look_up(left, scope) | _look_up(right, scope)
    raise TypeError("not a type")
