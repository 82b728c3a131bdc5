"""The type of one operation's result, from the types of its arguments."""

from __future__ import annotations

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument, Target

from astfx.analysis.annotations import hints
from astfx.analysis.annotations.hints import NONE, NUMBERS, Hint
from astfx.analysis.effects import rules as effect_rules
from astfx.analysis.operators import NO_ROW, Operator, result_types, row_of, row_of_attribute, row_of_function
from astfx.ir import checks, guards, ops
from astfx.ir.nodes import is_hashable, nodes_in
from astfx.quiet import warnings_ignored
from astfx.torch_private import modules, operators

TypeOf = Callable[[Argument], Hint]


def _named(module: types.ModuleType, names: str) -> list[Target]:
    return [getattr(module, name) for name in names.split()]


def _declared_by_row(row: Operator) -> Hint:
    """The annotation for the type that the operator table gives, if that says enough for TorchScript."""
    return hints.normal(row.result) if row.result not in (None, set, slice, type, torch.layout) else None


_BITWISE = frozenset(_named(operator, "and_ or_ xor iand ior ixor")) | {min, max}


def _first(node: fx.Node, type_of: TypeOf) -> Hint:
    return hints.required(type_of(node.args[0])) if node.args else None


def _of_choice(node: fx.Node, type_of: TypeOf) -> Hint:
    return hints.union(map(type_of, node.args[-2:]))


def _of_attribute(node: fx.Node, type_of: TypeOf) -> Hint:
    return _attribute_type(_first(node, type_of), node.args[1])


def _of_list(node: fx.Node, type_of: TypeOf) -> Hint:
    return hints.generic(list, [element_type(_first(node, type_of))])


def _of_tuple(node: fx.Node, type_of: TypeOf) -> Hint:
    """TorchScript has no tuple of unknown length, so such a one counts as a list."""
    first = _first(node, type_of)
    return first if hints.fields(first) else _of_list(node, type_of)


def _of_dict(node: fx.Node, type_of: TypeOf) -> Hint:
    first = _first(node, type_of)
    return first if hints.origin(first) is dict else None


def _of_operands(node: fx.Node, type_of: TypeOf) -> Hint:
    return _of_operator(node.target, [hints.required(type_of(operand)) for operand in node.args])


_RULES: dict[Target, Callable[[fx.Node, TypeOf], Hint]] = {
    **dict.fromkeys((min, max), _of_operands),
    **dict.fromkeys(_named(checks, "check check_not check_length"), lambda *_: NONE),
    **dict.fromkeys(guards.FUNCTIONS, lambda *_: NONE),
    **dict.fromkeys((print, operator.setitem, ops.write_state), lambda *_: NONE),
    operator.getitem: lambda node, type_of: _item_type(_first(node, type_of), node.args[1], type_of),
    getattr: _of_attribute,
    list: _of_list,
    sorted: _of_list,
    tuple: _of_tuple,
    dict: _of_dict,
    sum: lambda node, type_of: _of_operator(operator.add, [element_type(_first(node, type_of)), int]),
    ops.choose: _of_choice,
    ops.given_or: _of_choice,
    ops.pick: lambda node, type_of: element_type(_first(node, type_of)),
    ops.read_state: _of_attribute,
    ops.sequence: _first,
    ops.rebuild: lambda node, _: node.args[0] if hints.is_named_tuple(node.args[0]) else None,
}
"""The functions whose result depends on their arguments."""


def of_function(node: fx.Node, type_of: TypeOf) -> Hint:
    """The type of a `call_function` node's result, or None if unknown. `type_of` gives the type of an argument."""
    target = node.target
    if not is_hashable(target):
        return None
    if target in _RULES:
        return _RULES[target](node, type_of)
    row = row_of(node)
    if row.result_rule in (result_types.arithmetic, result_types.comparison):
        return _of_operands(node, type_of)
    if hints.is_named_tuple(target):
        return target
    if registered := operators.as_operator(target):
        return _by_schema(operators.overloads(registered), node, type_of)
    if name := operators.tensor_function_name(target):
        return _of_torch_function(name, node, type_of)
    if row is not NO_ROW:
        return _declared_by_row(row)
    own = (getattr(target, "__module__", None) or "").startswith("astfx.")
    return _of_python_function(target) if isinstance(target, types.FunctionType) and not own else None


def _of_operator(target: Target, operands: list[Hint]) -> Hint:
    if target in (min, max) and len(operands) == 1:
        return element_type(operands[0])
    compares = row_of_function(target).result_rule is result_types.comparison
    if hints.origin(operands[0]) is list or operands[0] is str:
        return bool if compares else operands[0]
    if Tensor in operands:
        return Tensor
    if None in operands:
        return None
    if compares:
        return bool
    if all(hints.origin(operand) is tuple for operand in operands):
        return hints.generic(tuple, [field for operand in operands for field in typing.get_args(operand)])
    if not all(operand in NUMBERS for operand in operands):
        return next((operand for operand in operands if hints.origin(operand) is list), None)
    if target in (operator.truediv, operator.itruediv) and complex not in operands:
        return float
    widest = max(operands, key=NUMBERS.index)
    return int if widest is bool and target not in _BITWISE else widest


def element_type(container: Hint) -> Hint:
    """The type of the items that iterating over a value of this type gives."""
    if container is Tensor or container is str or container is range:
        return int if container is range else container
    if hints.origin(container) in (list, dict):
        return typing.get_args(container)[0]
    return hints.union(hints.fields(container) or ())


def _item_type(container: Hint, key: Argument, type_of: TypeOf) -> Hint:
    if hints.origin(container) is dict:
        return typing.get_args(container)[1]
    fields = hints.fields(container)
    if isinstance(key, slice):
        if fields is None:
            return container
        return None if nodes_in(key) else hints.generic(tuple, fields[key])
    if fields is not None and isinstance(key, int):
        return fields[key] if -len(fields) <= key < len(fields) else None
    return element_type(container) if container is Tensor or type_of(key) is not None else None


def _attribute_type(owner: Hint, name: Any) -> Hint:
    if owner is Tensor:
        row = row_of_attribute(name)
        return {"shape": list[int], "grad": Tensor | None}.get(name) or _declared_by_row(row)
    if owner is torch.device:
        return {"type": str, "index": int | None}.get(name)
    if (fields := hints.fields(owner)) is not None:
        position = hints.field_position(owner, name)
        return None if position is None else fields[position]
    return hints.annotations_of(owner).get(name) if isinstance(owner, type) else None


def of_method(node: fx.Node, type_of: TypeOf) -> Hint:
    """The type of a `call_method` node's result, or None if unknown. `type_of` gives the type of an argument."""
    receiver, name = hints.required(type_of(node.args[0])), str(node.target)
    if receiver is Tensor:
        return _by_schema(operators.aten_overloads(name), node, type_of) or _declared_by_row(row_of(node))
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


def _of_torch_function(name: str, node: fx.Node, type_of: TypeOf) -> Hint:
    if not isinstance(node.target, types.FunctionType):
        return _by_schema(operators.aten_overloads(name), node, type_of) or (Tensor if "tensor" in name else None)
    if "return_indices" in node.kwargs and isinstance(node.kwargs["return_indices"], bool):
        return tuple[Tensor, Tensor] if node.kwargs["return_indices"] else Tensor
    declared = _declared_result(node.target)
    results = {_result_of(operators.schema(each)) for each in operators.aten_overloads(name)}
    return declared or (results.pop() if len(results) == 1 else None)


def _result_of(schema: torch.FunctionSchema) -> Hint:
    results = [hints.of_script_type(result.type) for result in schema.returns] or [NONE]
    return results[0] if len(results) == 1 else hints.generic(tuple, results)


class _Overload(typing.NamedTuple):
    parameters: dict[str, Hint]
    positional: list[str]
    needed: frozenset[str]
    result: Hint


@functools.cache
def _described(overload: Any) -> _Overload:
    schema = operators.schema(overload)
    return _Overload(
        {each.name: hints.of_script_type(each.type) for each in schema.arguments},
        [each.name for each in schema.arguments if not each.kwarg_only],
        frozenset(each.name for each in schema.arguments if not each.has_default_value()),
        _result_of(schema),
    )


def _by_schema(overloads: list[Any], node: fx.Node, type_of: TypeOf) -> Hint:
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


def accepts_none(callee: object, position: int | str) -> bool:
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
def _declared_result(function: Callable[..., object]) -> Hint:
    return hints.annotations_of(function).get("return")


@functools.lru_cache(maxsize=256)
def _of_python_function(function: Callable[..., object]) -> Hint:
    return _declared_result(function) or _ask_torchscript(function)


def of_layer(layer: nn.Module) -> Hint:
    """The type that any call of this layer returns, or None if unknown. The layer is not run."""
    if isinstance(layer, nn.RNNBase):
        return tuple[Tensor, tuple[Tensor, Tensor]] if isinstance(layer, nn.LSTM) else tuple[Tensor, Tensor]
    if effect_rules.is_stock_layer(layer) and vars(layer).get("return_indices"):
        return tuple[Tensor, Tensor]
    if isinstance(layer, torch.jit.ScriptModule):
        return _result_of_script(layer)
    if declared := _declared_result(type(layer).forward):
        return declared
    # Scripting replaces children in place, so it gets a copy of the tree.
    return Tensor if effect_rules.is_stock_layer(layer) else _ask_torchscript(modules.with_tensors(layer, lambda t: t))


def _result_of_script(compiled: Any) -> Hint:
    function: Any = compiled.forward if isinstance(compiled, nn.Module) else compiled
    return _result_of(function.schema)


def _ask_torchscript(callee: object) -> Hint:
    """Compiling tells the type without running the user's code. Most code does not compile, which is no error."""
    try:
        with warnings_ignored():
            compiled = torch.jit.script(callee)
        return _result_of_script(compiled)
    except Exception:
        return None
