"""Calls of torch's operators and layers. They stay in the graph, with arguments that hold only nodes and literals."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import Target

from astfx import structures
from astfx.analysis.operators import row_of, row_of_function, row_of_method
from astfx.analysis.shapes import numbers, values
from astfx.analysis.shapes.sizes import Size, product
from astfx.analysis.shapes.values import Abstract, Many, Shape, TensorValue
from astfx.ir import ops
from astfx.ir.nodes import PURE_FORMS, nodes_in
from astfx.lowering.normalizing.specializing import bounds, folding, rows, scalars, sequences
from astfx.lowering.normalizing.specializing.branches import fork
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import is_known, rule
from astfx.lowering.normalizing.specializing.values import Array, Cell, Pieces, Range, Rows, Sizes, natively, tuple_of
from astfx.lowering.refusing import Refusal
from astfx.torch_private import operators
from astfx.value import Value

_CONVERSIONS = frozenset("to type type_as float double half bfloat16 long int short bool byte char cpu cuda".split())
_TAKE_BOOLS_AS_DATA = frozenset("full full_like new_full fill_ scalar_tensor".split())
# For each of these, the position from which on a tensor can only stand for a Python number.
_NUMBERS_FROM = {
    **dict.fromkeys("zeros ones empty rand randn arange eye randperm linspace full randint".split(), 0),
    **dict.fromkeys(
        "view reshape expand repeat tile narrow topk kthvalue split chunk roll pad unflatten select".split(), 1
    ),
    **dict.fromkeys("new_zeros new_ones new_empty new_full one_hot interpolate unfold triu tril full_like".split(), 1),
}
_SIZED_BY_MASK = frozenset(
    "getitem nonzero argwhere where masked_select unique unique_consecutive torchvision::nms".split()
)
_ENDLESS = (itertools.count, itertools.cycle, itertools.repeat)
_AS_VIEWS = frozenset("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_".split())


def name_of(target: Target) -> str:
    return (row_of_method(target) if isinstance(target, str) else row_of_function(target)).name


def as_argument(builder: Builder, value: Value) -> Value:
    """The value as a node takes it."""
    value = builder.settled(value)
    cls = type(value)
    if cls is fx.Node or cls in structures.LITERALS:
        return value
    if cls is nn.utils.rnn.PackedSequence:
        raise Refusal("this use of a packed sequence", "pad it with pad_packed_sequence first")
    if cls is slice:
        return sequences.as_index(builder, value)
    if cls is Cell and issubclass(value.cls, dict):
        return {key: as_argument(builder, item) for key, item in builder.items(value).items()}
    if cls in (Cell, Rows, Range, Pieces) or isinstance(value, tuple):
        items = [as_argument(builder, item) for item in sequences.fixed(builder, value, "a call of torch's with")]
        return items if cls is Cell else tuple(items) if cls in (Sizes, Rows, Range, Pieces) else tuple_of(cls, items)
    if cls is Array:
        return value.tensor if value.cls is np.ndarray else scalars.item(builder, value.tensor)
    if isinstance(value, np.generic):
        return value.item()
    return folding.from_array(builder, value) if cls is np.ndarray else builder.held(value)


def call(builder: Builder, target: Target, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
    """Add the call of an operator, or with `ops.call_module` that of one of torch's layers."""
    if (target == "new" or isinstance(target, type)) and args and type(args[-1]) is Sizes:
        args = (*args[:-1], *args[-1])  # a plain tuple would be taken for data
    if target in PURE_FORMS and builder.is_number(args[0]):
        target = PURE_FORMS[target]
    name = name_of(target)
    if isinstance(target, str) and builder.kind(args[0]) is Tensor:
        natively(getattr, Tensor, target)
    args, kwargs = as_argument(builder, tuple(args)), {key: as_argument(builder, each) for key, each in kwargs.items()}
    if name in _AS_VIEWS:
        return _reshape_in_place(builder, name, args, kwargs)
    if name in _NUMBERS_FROM:
        args = (*args[: _NUMBERS_FROM[name]], *_with_numbers(builder, args[_NUMBERS_FROM[name] :]))
        kwargs = {
            key: each if key in ("input", "out") else _with_numbers(builder, each) for key, each in kwargs.items()
        }
    if name not in _TAKE_BOOLS_AS_DATA and any(builder.is_number(each) for each in nodes_in(args, kwargs)):
        args, kwargs = structures.map_leaves((args, kwargs), functools.partial(_as_setting, builder, target, name))
    oldest = len(builder.symbols.info)
    node = builder.emit(target, *args, **kwargs)
    info = builder.program.info[node]
    if name in _SIZED_BY_MASK:
        _note_ceilings(builder, node, oldest)
    if row_of(node).changes_shape or "out" in kwargs:
        if any(builder.abstract(each) != info.abstract for each in info.writes):
            raise Refusal(f"{name}, which changes a tensor's shape in place", "assign the result to a variable instead")
    if len(info.writes) == 1 and type(info.abstract) is TensorValue and (target is not ops.call_module or info.shares):
        if not _writes_on_the_side(node):
            return info.writes[0]  # an in-place operation gives the very tensor that it changed
    if name in _CONVERSIONS and _changes_nothing(builder, node):
        return args[0]
    return taken_apart(builder, node, info.abstract)


def _as_setting(builder: Builder, target: Target, name: str, argument: Value) -> Value:
    """A target needs a literal for a flag, an axis or a stride, so the call moves into the branch that chose it."""
    if type(argument) is not fx.Node:
        return argument
    is_operator = getattr(target, "__module__", "") == operator.add.__module__
    if builder.kind(argument) is bool:
        is_data = is_operator and target is not operator.getitem
        return scalars.as_tensor(builder, argument) if is_data else builder.decided(argument)
    takes_any = is_operator or (name in _NUMBERS_FROM and name not in ("interpolate", "unfold"))
    return builder.literal(argument) if argument in builder.selected and not takes_any else argument


def _with_numbers(builder: Builder, argument: Value) -> Value:
    def number(leaf: Value) -> Value:
        tensor = builder.tensor(leaf)
        return scalars.item(builder, leaf) if tensor is not None and all(size == 1 for size in tensor.shape) else leaf

    return structures.map_leaves(argument, number)


def _writes_on_the_side(node: fx.Node) -> bool:
    """Whether a call that writes gives a new tensor, as `embedding` with `max_norm` and custom operators do."""
    if registered := operators.as_operator(node.target):
        return not any(
            each.alias_info for op in operators.overloads(registered) for each in operators.schema(op).returns
        )
    return bool(row_of(node).hidden_write)


def _changes_nothing(builder: Builder, node: fx.Node) -> bool:
    before, after = builder.abstract(node.args[0]), builder.abstract(node)
    is_forced = node.kwargs.get("copy") or "memory_format" in node.kwargs or any(each is True for each in node.args)
    both = type(before) is type(after) is TensorValue
    return both and not is_forced and (before.dtype, before.device) == (after.dtype, after.device)


def _note_ceilings(builder: Builder, node: fx.Node, oldest: int) -> None:
    """A selection has no more items than there were, which bounds the buffer of a loop that collects them."""
    tensors = [each for each in map(builder.tensor, nodes_in(node.args)) if each is not None]
    masks = [each for each in tensors if each.dtype is torch.bool]
    if not tensors or (node.target is operator.getitem and not masks):
        return
    shape = (masks or tensors)[0].shape
    most = product(shape[:1] if row_of(node).name.endswith("nms") else shape)
    for part in values.walk(builder.abstract(node)):
        if getattr(part, "is_Symbol", False) and not builder.symbols.is_older(part, oldest):
            builder.ceilings[part] = (most,)


def _reshape_in_place(builder: Builder, name: str, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
    """From here on the tensor's node stands for a view of it."""
    tensor, info = args[0], builder.program.info[args[0]]
    may_have_other_names = tensor.op == "placeholder" and tensor not in builder.program.inputs
    may_have_other_names |= bool(info.shares) and (
        tensor.target is ops.call_module or name_of(tensor.target) == "contiguous"
    )
    if info.serial < builder.block_start or (may_have_other_names and not _is_only_name(builder, tensor)):
        fix = f"write x = x.{name[:-1]}(...) instead"
        raise Refusal(f"{name} on a tensor that is also known outside this branch, loop or call", fix)
    builder.path.known[tensor] = view = builder.apply(name[:-1], *args, **kwargs)
    return view


def _is_only_name(builder: Builder, tensor: fx.Node) -> bool:
    """Whether the tensor that this one may be is one that nothing else has used."""
    return tensor.op != "placeholder" and all(len(each.users) == 1 for each in builder.program.info[tensor].shares)


def taken_apart(builder: Builder, node: fx.Node, found: Abstract) -> Value:
    """The value of a node, with a node of its own for each tensor and number in it."""
    if type(found) is Shape and all(map(builder.can_spell, found)):
        return Sizes(map(builder.spelled, found))
    if type(found) is Many:
        raise Refusal("an operation that gives a number of tensors that depends on the input", rows.FIXED_LENGTH)
    if not isinstance(found, (tuple, list)):
        return found if values.is_known(found) else builder.shared(node) if numbers.is_number(found) else node
    parts = []
    for position, each in enumerate(found):
        part = builder.emit(operator.getitem, node, position)
        builder.describe(part, each)
        builder.program.info[part].shares = builder.program.info[node].shares
        parts.append(taken_apart(builder, part, each))
    return (
        builder.listed(parts)
        if isinstance(found, list)
        else Sizes(parts)
        if type(found) is Shape
        else tuple_of(type(found), parts)
    )


@rule(getattr, "size", "numel", "nelement", torch.numel, named=True)
def _size(
    builder: Builder, target: Any, tensor: Value, which: Value = None, dim: Value = None, *default: Value
) -> Value:
    if (found := builder.tensor(tensor)) is None or (target is getattr and which != "shape"):
        return NotImplemented
    sizes = Sizes(builder.size(tensor, axis) for axis in range(found.rank))
    if target not in (getattr, "size"):
        return builder.apply(math.prod, sizes)
    axis = None if target is getattr else dim if which is None else which
    return sizes if axis is None else builder.apply(operator.getitem, sizes, axis)


@rule("tolist")
def _to_list(builder: Builder, tensor: Value) -> Value:
    if builder.kind(tensor) is not Tensor:
        return NotImplemented
    known = folding.if_constant(builder, tensor)
    return rows.to_python(builder, tensor) if known is None else made_by_python(builder, known.tolist())


def made_by_python(builder: Builder, value: Value) -> Value:
    """What stands for the new result of a function that has run on known values."""
    if isinstance(value, Tensor):
        return folding.as_constant(builder, value)
    if isinstance(value, tuple):
        return tuple_of(type(value), [made_by_python(builder, item) for item in value])
    if type(value) in structures.PLAIN_DICTS:
        return builder.make(type(value), {key: made_by_python(builder, item) for key, item in value.items()})
    if type(value) is list or (type(value).__module__ == "itertools" and type(value) not in _ENDLESS):
        return builder.listed([made_by_python(builder, item) for item in value])
    return builder.make(set, tuple(value)) if type(value) is set else value


@rule("squeeze", torch.squeeze)
def _squeeze(builder: Builder, input: Value, *axes: Value, **named: Value) -> Value:
    """An axis that may be 1 and may not be gives a branch, since the rank depends on it."""
    given = list(structures.leaves(as_argument(builder, (*axes, *named.values()))))
    if (found := builder.tensor(input)) is None or not found.rank or not is_known(given):
        return NotImplemented

    def without(tensor: fx.Node, left: list[int]) -> Value:
        if not left:
            return tensor
        *others, axis = left
        is_one = builder.calculate(operator.eq, builder.size(tensor, axis), 1)

        def squeezed() -> Value:
            return without(builder.emit("select", tensor, axis, 0), others)  # a target may not see that the size is 1

        if _is_one_or_empty(builder, builder.abstract(tensor).shape[axis]):
            builder.check(is_one, RuntimeError, "an axis that squeeze should remove is empty")
        return fork(builder, is_one, squeezed, lambda: without(tensor, others), usual=False)

    result = without(input, sorted({axis % found.rank for axis in given or range(found.rank)}))
    return builder.emit(operator.getitem, input, ...) if result is input else result


def _is_one_or_empty(builder: Builder, size: Size) -> bool:
    """As the length of `x[i : i + 1]` is, for an `i` that the graph computes."""
    if all(builder.symbols.info[symbol].is_input for symbol in getattr(size, "free_symbols", ())):
        return False
    return bounds.ceiling(builder, size, lambda each: type(each) is int, most_steps=8) == 1


@rule(torch.equal, "equal", torch.allclose, "allclose", named=True)
def _are_equal(builder: Builder, target: Any, a: Value, b: Value, *options: Value, **named: Value) -> Value:
    if not builder.kind(a) is builder.kind(b) is Tensor:
        return NotImplemented
    if target in (torch.allclose, "allclose"):
        return scalars.truth(builder, builder.emit("all", builder.emit(torch.isclose, a, b, *options, **named)))
    same_shape = sequences.equal(builder, builder.apply("size", a), builder.apply("size", b))
    return fork(
        builder, same_shape, lambda: scalars.truth(builder, builder.emit("all", builder.emit(operator.eq, a, b))), bool
    )


@rule("take_along_dim", torch.take_along_dim)
def _take_along_dim(builder: Builder, input: Value, indices: Value, dim: Value = None) -> Value:
    """torch's kernel decides how to broadcast from the example's sizes, and so fixes them."""
    source, index = builder.tensor(input), builder.tensor(indices)
    if source is None or index is None or type(dim) is not int or not -source.rank <= dim < source.rank == index.rank:
        return NotImplemented
    sizes: list[Value] = [-1] * source.rank
    for axis in sorted({*range(source.rank)} - {dim % source.rank}):
        own, other = builder.size(input, axis), builder.size(indices, axis)
        is_one = other != 1 and builder.calculate(operator.eq, own, 1)
        sizes[axis] = builder.apply(ops.choose, is_one, other, own)
    wrapped = builder.emit(operator.mod, indices, builder.size(input, dim))
    return builder.emit("gather", builder.emit("expand", input, sizes), dim, builder.emit("expand", wrapped, sizes))
