"""Chooses what to do with one call: follow a rule, add a node, run it now, or enter it."""

from __future__ import annotations

import array
import enum
import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import Target

from astfx import structures
from astfx.analysis.effects.rules import is_stock_layer
from astfx.analysis.operators import NO_ROW, Does, Form, row_of_function
from astfx.analysis.shapes import kernels, purity, values
from astfx.ir import modes, ops
from astfx.ir.nodes import PURE_FORMS, is_hashable
from astfx.lowering.normalizing.specializing import (
    arrays,
    assertions,
    containers,
    folding,
    objects,
    opaque,
    operations,
    packing,
    reductions,
    rows,
    scalars,
    sequences,
    tensor_data,
    tensor_lists,
)
from astfx.lowering.normalizing.specializing.branches import fork, perform
from astfx.lowering.normalizing.specializing.builder import Builder, is_same
from astfx.lowering.normalizing.specializing.rules import RULES, STAGED, is_known, rule
from astfx.lowering.normalizing.specializing.values import (
    Array,
    Attribute,
    Cell,
    Raises,
    Rows,
    Sizes,
    natively,
    tuple_of,
)
from astfx.lowering.refusing import Refusal
from astfx.torch_private import modules, operators
from astfx.value import Value

_WITH_RULES = assertions, containers, reductions, tensor_data, tensor_lists  # importing these registers their rules

_PURE_LIBRARIES = ("numpy", "math", "cmath", "_operator", "itertools", "statistics", "scipy")


def apply(builder: Builder, target: Target, /, *args: Value, **kwargs: Value) -> Value:
    """The result of a call of a function, or of the method with this name."""
    return perform(builder, lambda: _apply(builder, target, args, kwargs))


def _apply(builder: Builder, target: Any, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
    if isinstance(target, types.MethodType) and target.__func__ in RULES:
        target, args = target.__func__, [target.__self__, *args]
    args = [builder.resolved(each) for each in args]
    for each in RULES.get(target, ()) if is_hashable(target) else ():
        args[: each.settles] = map(builder.settled, args[: each.settles])
        named = kwargs if each.settles is not None else {key: builder.settled(own) for key, own in kwargs.items()}
        if (result := each.apply(builder, args, named)) is not NotImplemented:
            return result
    args, kwargs = list(map(builder.settled, args)), {key: builder.settled(each) for key, each in kwargs.items()}
    if _needs_more_than_none(builder, target, args):
        raise Raises(AttributeError if isinstance(target, str) else TypeError, "a value that is needed here is None")
    if _is_on_tensors(builder, target, args, kwargs):
        return operations.call(builder, target, args, kwargs)
    if isinstance(target, str):
        return _method(builder, args[0], target, args[1:], kwargs)
    if target is getattr and type(args[0]) is Cell:
        return _property(builder, args[0], args[1])
    if _is_pure_python(target):
        return _run_now(builder, target, args, kwargs)
    return opaque.call(builder, target, args, kwargs)


def _needs_more_than_none(builder: Builder, target: Any, args: Sequence[Value]) -> bool:
    """A path on which an optional tensor is missing often cannot be taken, and it would raise if it were."""
    if is_hashable(target) and (target in PURE_FORMS or target in (*PURE_FORMS.values(), *scalars.COMPARISONS[2:])):
        return any(each is None for each in args) and type(args[0]) is not str
    if target is torch.cat or target is torch.stack:
        return (
            bool(args)
            and isinstance(items := sequences.contents(builder, args[0]), tuple)
            and any(builder.settled(each) is None for each in items)
        )
    takes_an_object = isinstance(target, str) or target is operator.getitem or target is operator.setitem
    takes_a_tensor = bool(operators.tensor_function_name(target)) and row_of_function(target).rank is Form.STATIC
    return bool(args) and args[0] is None and (takes_an_object or takes_a_tensor)


def _is_on_tensors(builder: Builder, target: Any, args: Sequence[Value], kwargs: dict[str, Value]) -> bool:
    def may_be_tensor(value: Value) -> bool:
        return type(value) is fx.Node and builder.kind(value) in (Tensor, None)

    if isinstance(target, str):
        return may_be_tensor(args[0]) and target != "numpy"
    if any(target is each for each in (getattr, operator.getitem, operator.setitem, len, int, float)):
        return bool(args) and may_be_tensor(args[0])
    if getattr(target, "__module__", None) == operator.add.__module__ or target is abs or target is pow:
        return any(map(may_be_tensor, args))
    row = row_of_function(target)
    if operators.tensor_function_name(target) or operators.as_operator(target):
        return not (row.is_foldable or row.reads_setting or target is torch.from_numpy)
    is_torchs = _home_of(target) == "torch" and row.meta is not None and row.does is not Does.ANYTHING
    return is_torchs and not row.is_foldable and not row.reads_setting


def _home_of(function: object) -> str:
    is_numpys = isinstance(getattr(function, "__self__", function), np.ufunc)
    return "numpy" if is_numpys else str(getattr(function, "__module__", "")).partition(".")[0]


def _is_pure_python(function: object) -> bool:
    row = row_of_function(function)
    if any(function is each for each in (id, bin, hex, oct, bytes)):
        return function is not id
    if row is not NO_ROW and _home_of(function) != "numpy":
        return row.does in (Does.NOTHING, Does.WRITE_OUT, Does.WRITE_FIRST) or row.is_foldable or row.reads_setting
    makes_a_constant = isinstance(function, type) and issubclass(function, (BaseException, enum.Enum))
    return makes_a_constant or (
        _home_of(function) in _PURE_LIBRARIES and "random" not in str(getattr(function, "__module__", ""))
    )


def _method(builder: Builder, owner: Value, name: str, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
    if type(owner) is Cell or (isinstance(owner, tuple) and sequences.overrides(owner, name)):
        if type(owner) is Cell and name in builder.attributes(owner):
            return apply(builder, ops.call, builder.attributes(owner)[name], *args, **kwargs)
        function = natively(getattr, builder.kind(owner), name)
        if isinstance(function, types.FunctionType):
            return opaque.call(builder, function, (owner, *args), kwargs)
    elif type(owner) not in STAGED and not _is_plain_data(owner):
        return apply(builder, ops.call, apply(builder, getattr, owner, name), *args, **kwargs)
    return _run_now(
        builder, lambda own, /, *rest, **named: getattr(own, name)(*rest, **named), (owner, *args), kwargs, name
    )


def _is_plain_data(value: Value) -> bool:
    return structures.is_atom(value) or isinstance(value, (tuple, frozenset, slice, np.ndarray))


def _property(builder: Builder, owner: Cell, name: str) -> Value:
    found = getattr(owner.cls, name, None)
    if not isinstance(found, property):
        raise Refusal(f"the attribute {name!r} of a {owner.cls.__name__} that is made at run time", "store it plainly")
    return opaque.call(builder, found.fget, (owner,), {})


def _run_now(
    builder: Builder, function: Any, args: Sequence[Value], kwargs: dict[str, Value], method: str = ""
) -> Value:
    """A function without effects, such as one of NumPy's, on arguments that are the same on every call."""
    name = method or getattr(function, "__name__", "")
    copies: list[tuple[Value, Value]] = []
    containers_given: list[tuple[Value, list[int]]] = []

    def real(value: Value) -> Value:
        value = builder.literal(value)
        if hasattr(type(value), "__next__") or isinstance(value, (bytearray, array.array)):
            raise Refusal(f"{name}() of a {type(value).__name__}, which it may change", "use a list or a tensor")
        if isinstance(value, np.ndarray):
            folding.note_use(builder, value)
            copies.append((value, twin := value.copy()))
            return twin
        if isinstance(value, tuple):
            items = list(map(real, value))
            return torch.Size(items) if type(value) is Sizes else tuple_of(type(value), items)
        if type(value) is slice:
            return slice(*real((value.start, value.stop, value.step)))
        if type(value) is Cell and type(items := builder.items(value)) in (tuple, dict):
            twin = ops.rebuild(value.cls, real(tuple(items.items() if type(items) is dict else items)), {})
            containers_given.append((twin, list(map(id, structures.leaves(structures.contents(twin))))))
            return twin
        if type(value) is fx.Node and (known := folding.constant(builder, value)) is not None:
            return known.clone() if isinstance(known, Tensor) else known
        if type(value) in STAGED:
            fix = "write it with torch's operations, or fix the size that it follows with dynamic_shapes"
            regions: frozenset[fx.Node] = getattr(
                builder.items(value) if type(value) is Cell else value, "regions", frozenset()
            )
            raise Refusal(f"{name}() of a value that depends on the input", fix, None, regions)
        return value

    if row_of_function(function).does is Does.WRITE_FIRST and structures.is_record(args[0]) and is_known(args[0]):
        raise Refusal(f"{name}() of a {type(args[0]).__name__} of the model's", "use a list, a dict or a tensor")
    try:
        given = real(tuple(args)), {key: real(each) for key, each in kwargs.items()}
    except Refusal:
        if (result := arrays.call(builder, method or function, args, kwargs)) is NotImplemented:
            raise
        return result
    with kernels.entered(builder.path.modes):
        result = natively(function, *given[0], **given[1])
    if any(list(map(id, structures.leaves(structures.contents(twin)))) != ids for twin, ids in containers_given):
        raise Refusal(f"{name}(), which changes a container", "build a new container instead")
    if any(before.tobytes() != after.tobytes() for before, after in copies):
        raise Refusal("a write into a NumPy array", "use a tensor, or make a new array")
    if isinstance(result, np.ndarray):  # a view of a copy counts as a use of the array
        builder.array_bases += [(result, own) for own, twin in copies if np.may_share_memory(result, twin)]
    return operations.made_by_python(builder, result)


@rule(torch.from_numpy)
def _from_numpy(builder: Builder, data: Value) -> Value:
    if type(data) is Array and data.cls is np.ndarray:
        return builder.emit(operator.getitem, data.tensor, ...)
    if not isinstance(data, np.ndarray):
        return _run_now(builder, torch.from_numpy, (data,), {})
    return folding.from_array(builder, data)


@rule(nn.Module.to, nn.Module.type, nn.Module.float, nn.Module.cpu, ops.converted, named=True)
def _convert(builder: Builder, function: Any, subject: Value, /, *args: Value, **kwargs: Value) -> Value:
    """A model that moves a layer to its input's device and dtype has mostly nothing to do."""
    method, *given = args if function is ops.converted else (function.__name__, *args)
    is_layer = isinstance(subject, nn.Module)
    tensors = [*subject.parameters(), *subject.buffers()] if is_layer else [builder.abstract(subject)]

    def blank(like: Value) -> Value:
        is_tensor = isinstance(like := builder.abstract(like), (Tensor, values.TensorValue))
        return torch.empty(0, dtype=like.dtype, device=like.device) if is_tensor else like

    for tensor in tensors:
        after = natively(ops.converted, blank(tensor), method, *map(blank, given), **kwargs)
        if (after.dtype, after.device) != (tensor.dtype, tensor.device):
            raise Refusal("a layer that changes its dtype or device during the call", "convert it before the export")
    return subject


@rule(torch.set_grad_enabled, operators.set_grad_enabled)
def _set_gradients(builder: Builder, enabled: Value) -> None:
    if builder.literal(enabled) != kernels.settings_under(builder.path.modes)[0]:
        raise Refusal("a switch of the grad mode that no `with` undoes", "write `with torch.set_grad_enabled(...):`")


@rule(torch.is_grad_enabled, getattr, settles=0)
def _ask_about_gradients(
    builder: Builder, subject: Value = None, name: str = "requires_grad", *default: Value
) -> Value:
    if builder.knows_grad_mode or name not in ("requires_grad", "grad_fn", "is_leaf"):
        return NotImplemented
    fix = "use an `if` with one `with` in each arm"
    raise Refusal("a question about gradients, where the grad mode depends on the input", fix)


@rule(ops.call, ops.call_module, settles=1)
def _call(builder: Builder, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    if type(function) in STAGED:
        if type(function) is not Cell:
            raise Refusal("a call of a function that is made at run time", "call it where it is defined")
        return _method(builder, function, "__call__", args, kwargs)
    if not isinstance(function, nn.Module):
        return _apply(builder, function, args, kwargs)
    if not (is_stock_layer(function) and purity.layer_only_computes(function)):
        return opaque.call(builder, function, args, kwargs)
    if args and builder.settled(args[0]) is None and not isinstance(function, nn.Identity):
        raise Raises(TypeError, f"the input of a {type(function).__name__} is None")
    if isinstance(function, nn.RNNBase) and args and type(builder.settled(args[0])) is nn.utils.rnn.PackedSequence:
        return packing.call_layer(builder, function, builder.settled(args[0]), *args[1:], **kwargs)
    return operations.call(builder, ops.call_module, (_as_it_is_now(builder, function), *args), kwargs)


def _as_it_is_now(builder: Builder, layer: nn.Module) -> nn.Module:
    """The layer, or a copy with the settings that the graph has given it by now."""
    twin = layer
    for key in builder.assigned_names.get(id(layer), ()):
        cell = builder.cells[id(layer), key]
        assert cell.initial is not None and cell.cls is Attribute
        if not is_same(now := builder.items(cell), cell.initial.items):
            if not is_known(now):
                fix = "call the function of torch.nn.functional that the layer calls"
                raise Refusal(f"a call of a layer whose {key!r} the model has assigned", fix)
            twin = modules.shallow_copy(layer) if twin is layer else twin
            setattr(twin, key, now)
    if any(id(part) in builder.assigned_names for part in layer.modules() if part is not layer):
        raise Refusal("a call of a layer inside which the model has assigned", "assign before the export")
    return twin


@rule(ops.call_starred, ops.call_method_starred, named=True)
def _call_starred(builder: Builder, function: Any, callee: Value, *rest: Value) -> Value:
    *name, args, kwargs = rest
    if callee is zip and type(items := sequences.iterated(builder, args)) is Rows:
        return fork(builder, scalars.truth(builder, items), lambda: rows.transposed(builder, items), tuple)
    given = sequences.fixed(builder, args, "a call with *")
    if function is ops.call_method_starred:
        return apply(builder, name[0], callee, *given, **builder.items(kwargs))
    return apply(builder, ops.call, callee, *given, **builder.items(kwargs))


@rule(ops.closure)
def _closure(builder: Builder, template: Value, held: Value, defaults: Value, keyword_defaults: Value) -> Value:
    cells = sequences.fixed(builder, held, "a closure over")
    if not is_known((cells, defaults, keyword_defaults)):
        raise Refusal("a function that closes over a tensor and is handed to untraced code", "pass it the tensor")
    return ops.closure(template, cells, defaults, keyword_defaults)


@rule(ops.imported)
def _imported(builder: Builder, module: str, name: str = "") -> Value:
    return objects.imported(builder, ops.imported(module, name), name or module)


@rule(ops.draw, settles=0)
def _draw(builder: Builder, /, *args: Value, **kwargs: Value) -> Value:
    raise Refusal("a draw from Python's or NumPy's generator, which it would freeze", "draw with torch.rand")


@rule(modes.enter_mode)
def _enter_mode(builder: Builder, kind: str, /, *args: Value, **kwargs: Value) -> Value:
    """A mode stays only if it changes what is computed. The result is the node, if any, and the modes before."""
    before = builder.path.modes
    if kind == "fork_rng":
        raise Refusal("torch.random.fork_rng", "draw the numbers outside the model, and pass them in")
    if kind not in kernels.MODES_THAT_MATTER:
        return None, before
    mode = kind, args, tuple(kwargs.items())
    if kind == "set_grad_enabled" and not is_known(mode) and builder.is_for_inference:
        builder.knows_grad_mode = False  # only a call that asks about gradients can tell
        return None, before
    if not is_known(mode):
        raise Refusal(f"{kind} with a setting that depends on the input", "use an `if` with one `with` in each arm")
    builder.path.modes += (mode,)
    settings = kernels.settings_under(builder.path.modes)
    matters = kind == "device" or settings != kernels.settings_under(before) or (kind == "autocast" and settings[1])
    return builder.emit(modes.enter_mode, kind, *args, **kwargs) if matters else None, before


@rule(modes.exit_mode)
def _exit_mode(builder: Builder, entered: Value) -> None:
    node, builder.path.modes = entered
    if node is not None:
        if builder.program.info[node].serial < builder.block_start or node.op == "placeholder":
            raise Refusal("a mode that is entered and left in different branches", "use one `with` block")
        builder.emit(modes.exit_mode, node)
