"""Objects and their attributes: those that the graph makes, and the model's own, which are never changed here."""

from __future__ import annotations

import collections
import functools
import operator
import types
from typing import Any

import torch
from torch import Tensor, fx, nn

from astfx import structures
from astfx.analysis.shapes.model_state import stored_attribute
from astfx.ir import checks, ops, root
from astfx.lowering.normalizing.blocks import Atom
from astfx.lowering.normalizing.specializing import scalars
from astfx.lowering.normalizing.specializing.branches import fork, perform
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import STAGED, rule
from astfx.lowering.normalizing.specializing.values import (
    ABSENT,
    Attribute,
    Cell,
    Contents,
    Raises,
    Sizes,
    natively,
    tuple_of,
)
from astfx.lowering.refusing import Refusal
from astfx.value import Value

_NO_DEFAULT: Any = object()


def imported(builder: Builder, value: Value, name: str = "") -> Value:
    """What stands for an object that exists before the call."""
    if isinstance(value, Tensor):
        node = builder.held(value)
        builder.program.names.setdefault(node, name)
        return node
    if isinstance(value, tuple):
        return tuple_of(type(value), [imported(builder, item, f"{name}[{at}]") for at, item in enumerate(value)])
    if not structures.is_container(value):
        if not structures.is_atom(value):
            builder.owners.setdefault(id(value), (value, name))
        return value
    if id(value) not in builder.cells:
        cell = builder.cells[id(value)] = Cell(type(value), -1, name=name, real=value)
        contents = structures.contents(value) or ()
        items: Value
        if isinstance(value, dict):
            items = {key: imported(builder, item, f"{name}[{key!r}]") for key, item in contents}
        else:
            items = imported(builder, contents, name)
        attributes = {
            key: imported(builder, item, f"{name}.{key}") for key, item in structures.attributes(value).items()
        }
        cell.initial = Contents(
            items, attributes | ({"maxlen": value.maxlen} if isinstance(value, collections.deque) else {})
        )
    return builder.cells[id(value)]


def attribute_cell(builder: Builder, owner: object, name: str) -> Cell:
    if (id(owner), name) not in builder.cells:
        prefix = builder.owners.get(id(owner), (None, type(owner).__name__))[1]
        label = f"{prefix}.{name}" if prefix else name
        cell = builder.cells[id(owner), name] = Cell(Attribute, -1, name=label, real=(owner, name))
        found = stored_attribute(owner, name) or [getattr(owner, name, ABSENT)]
        cell.initial = Contents(imported(builder, found[0], label), None)
        if id(owner) in builder.inspected:
            builder.first_reads.add(cell)
    return builder.cells[id(owner), name]


def _is_of_the_model(value: Value) -> bool:
    return type(value) not in STAGED and not isinstance(value, (tuple, slice)) and not structures.is_atom(value)


def _lookup(builder: Builder, owner: Value, name: str) -> Value:
    """The attribute, which may be `ABSENT` or a `Choice` with that option. NotImplemented for a tensor's."""
    if type(owner) is Cell:
        if name in (attributes := builder.attributes(owner)):
            return attributes[name]
        found = owner.cls if name == "__class__" else getattr(owner.cls, name, ABSENT)
        if (found is ABSENT and hasattr(owner.cls, "__getattr__")) or hasattr(type(found), "__get__"):
            return NotImplemented
        return imported(builder, found, f"{owner.cls.__name__}.{name}")
    if isinstance(owner, tuple) and name in (fields := getattr(owner, "_fields", getattr(owner, "__match_args__", ()))):
        return owner[fields.index(name)]
    if type(owner) in STAGED:
        return NotImplemented
    if not _is_of_the_model(owner):
        return imported(builder, getattr(owner, name, ABSENT))
    if name == "__dict__":
        builder.inspected.add(id(owner))
        assigned = builder.assigned_names.get(id(owner), ())
        names = {*vars(owner), *(each for each in assigned if builder.cells[id(owner), each] in builder.path.heap)}
        found = {each: builder.settled(_lookup(builder, owner, each)) for each in sorted(names)}
        return builder.make(dict, {each: value for each, value in found.items() if value is not ABSENT})
    return builder.contents(attribute_cell(builder, owner, name)).items


@rule(getattr, ops.read_state, settles=2)
def read(builder: Builder, owner: Value, name: str, default: Value = _NO_DEFAULT) -> Value:
    if (found := _lookup(builder, owner, name)) is NotImplemented:
        if default is _NO_DEFAULT or builder.kind(owner) is None or type(owner) is Cell:
            return NotImplemented
        return NotImplemented if hasattr(builder.kind(owner), name) else default

    def missing() -> Value:
        if default is _NO_DEFAULT:
            raise Raises(AttributeError, f"there is no attribute {name!r}")
        return default

    is_missing = is_same(builder, found, ABSENT)
    return fork(builder, is_missing, missing, lambda: builder.resolved(found))


@rule(hasattr, ops.has_state)
def _has(builder: Builder, owner: Value, name: str) -> Value:
    if (found := _lookup(builder, owner, name)) is not NotImplemented:
        return builder.negation(is_same(builder, found, ABSENT))
    if type(owner) is fx.Node and owner in builder.program.held:
        return hasattr(builder.program.held[owner], name)
    return hasattr(_class_of(builder, owner), name)


@rule(ops.write_state, setattr, settles=2, named=True)
def _write(builder: Builder, function: Any, owner: Value, name: str, value: Value) -> Value:
    cls = builder.kind(owner)
    if function is setattr and isinstance(getattr(cls, "__setattr__", None), types.FunctionType):
        if getattr(cls, "__setattr__", None) is not nn.Module.__setattr__:
            return NotImplemented
    if type(owner) is Cell:
        attributes = builder.attributes(owner) | {name: value}
        builder.change(owner, attributes={key: each for key, each in attributes.items() if each is not ABSENT})
    elif _is_of_the_model(owner):
        builder.change(cell := attribute_cell(builder, owner, name), items=value)
        builder.path.assigned |= {cell}
        builder.assigned_names.setdefault(id(owner), set()).add(name)
    elif name == "data" and owner in builder.program.held and _has_sizes_of(builder, builder.settled(value), owner):
        builder.apply("copy_", owner, value)  # as a layer does that constrains its weight
    elif name != "requires_grad" or torch.is_grad_enabled():
        fix = "assign to a variable, or write into the tensor with copy_"
        raise Refusal(f"an assignment to the attribute {name!r} of a tensor", fix)
    return None


def _has_sizes_of(builder: Builder, value: Value, tensor: fx.Node) -> bool:
    own, other = builder.tensor(value), builder.tensor(tensor)
    return own is not None and other is not None and (own.shape, own.dtype) == (other.shape, other.dtype)


@rule(ops.delete_state, delattr)
def _delete(builder: Builder, owner: Value, name: str) -> Value:
    is_plain = type(owner) is Cell or isinstance(owner, type)
    inherited = ABSENT if is_plain else imported(builder, getattr(type(owner), name, ABSENT))
    return _write(builder, ops.write_state, owner, name, inherited)


@rule(root.root_module, root.root_model, named=True)
def _root(builder: Builder, function: Any, handle: root.Root) -> nn.Module:
    module = function(handle)
    builder.owners[id(module)] = module, ""
    return module


def _class_of(builder: Builder, value: Value) -> type:
    if type(value) is fx.Node and value in builder.program.held:
        return nn.Parameter if isinstance(builder.program.held[value], nn.Parameter) else Tensor
    if (cls := builder.kind(value)) is None:
        raise Refusal("a test of the type of an untraced function's result", "let astfx trace that function")
    return cls


@rule(type, checks.type_name, torch.is_tensor, callable, named=True)
def _type(builder: Builder, function: Any, value: Value) -> Value:
    if type(value) not in (*STAGED, Sizes):
        return function(value)
    cls = _class_of(builder, value)
    if function is checks.type_name:
        return "Tensor" if issubclass(cls, Tensor) else cls.__qualname__
    if function is callable:
        return any("__call__" in vars(base) for base in cls.__mro__)
    return cls if function is type else issubclass(cls, Tensor)


@rule(isinstance)
def _is_instance(builder: Builder, value: Value, classes: Value) -> Value:
    if type(value) not in (*STAGED, Sizes):
        return natively(isinstance, value, classes)
    return natively(issubclass, _class_of(builder, value), classes)


@rule(ops.class_position)
def _class_position(builder: Builder, tensor: Value, names: tuple[str, ...]) -> int:
    blank = torch.empty(0)
    return natively(ops.class_position, blank if _class_of(builder, tensor) is Tensor else nn.Parameter(blank), names)


@rule(operator.is_, settles=0)
def is_same(builder: Builder, a: Value, b: Value) -> Atom:
    """`a is b`."""
    return perform(builder, lambda: _is_same(builder, builder.settled(a), builder.settled(b)))


@rule(operator.is_not, settles=0)
def _is_other(builder: Builder, a: Value, b: Value) -> Atom:
    return builder.negation(is_same(builder, a, b))


def _is_same(builder: Builder, a: Value, b: Value) -> Atom:
    if a is b:
        return True
    kinds, info = (builder.kind(a), builder.kind(b)), builder.program.info
    if kinds == (bool, bool) and fx.Node in (type(a), type(b)):
        return scalars.binary(builder, operator.eq, a, b)
    if type(a) is type(b) is Cell:
        is_open = b in a.twins or a in b.twins
    elif type(a) is type(b) is fx.Node and (kinds[0] is kinds[1] or None in kinds):
        inputs = builder.program.inputs
        crossed = [info[each].origin for each in (a, b) if each.op == "placeholder" and each not in inputs]
        if crossed or kinds[0] is not Tensor or any(each in info[other].shares for each, other in ((a, b), (b, a))):
            regions = frozenset(each for each in crossed if each is not None)
            raise Refusal("`is` between values that may be one object", "keep a flag instead", None, regions)
        is_open = False
    else:
        is_open = False
    if is_open:
        raise Refusal("`is` between containers that may be one object", "keep a flag instead")
    return False


@rule(ops.given_or)
def _given_or(builder: Builder, argument: Value, default: Value) -> Value:
    return default if argument is ... else argument


@rule(ops.present)
def _present(builder: Builder, attributes: Cell, conditions: Cell) -> Cell:
    table, tests = builder.make(dict, {}), builder.items(conditions)
    for name, value in builder.items(attributes).items():
        store = functools.partial(builder.apply, operator.setitem, table, name, value)
        fork(builder, scalars.truth(builder, tests.get(name, True)), store, lambda: None)
    return table


@rule(ops.present_items)
def _present_items(builder: Builder, entries: Value) -> Cell:
    items = builder.listed(())
    for is_there, item in builder.items(entries) if type(entries) is Cell else entries:
        fork(
            builder,
            scalars.truth(builder, is_there),
            functools.partial(builder.apply, "append", items, item),
            lambda: None,
        )
    return items
