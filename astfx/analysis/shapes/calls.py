"""What a call gives, whatever it calls: a tensor operation, a layer, Python's own function, or unknown code."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import fx, nn

from astfx.analysis.effects import rules as effect_rules
from astfx.analysis.execution import run_node
from astfx.analysis.operators import NO_ROW, Does, Metadata, Operator, row_of, schemas
from astfx.analysis.shapes import containers, numbers, purity, values
from astfx.analysis.shapes.model_state import SETTING, ModelState, stored_attribute
from astfx.analysis.shapes.sizes import ANY_INT, ANY_SIZE, Symbols, product
from astfx.analysis.shapes.state import UNKNOWN_MODE, State, unknown_test
from astfx.analysis.shapes.tensors import Tensors, is_tensor_operation
from astfx.analysis.shapes.values import (
    NEVER,
    UNKNOWN,
    Abstract,
    Held,
    Many,
    NoAnswer,
    OneOf,
    Real,
    Ref,
    Setting,
    Shape,
    TensorValue,
)
from astfx.ir import ops, root
from astfx.ir.nodes import PURE_FORMS, calls_operator, first_argument, is_hashable, row_for

Arguments = tuple[Abstract, ...]
Keywords = dict[str, Abstract]

_MOST_COMBINATIONS = 16
_STATE_ACCESS = (ops.read_state, ops.write_state, ops.delete_state, getattr, setattr, delattr)
_ELEMENTWISE = frozenset(
    [
        *(getattr(operator, name) for name in "eq ne lt le gt ge neg pos invert abs".split()),
        *PURE_FORMS,
        *PURE_FORMS.values(),
        *(abs, pow),
    ]
)
_SIZE_READS = {"sym_size": "size", "sym_numel": "numel"}
_SHAPED_BY_FLOATS = ("arange", "range", "interpolate", "upsample")


class Reshaper(Protocol):
    def __call__(self, target: fx.node.Argument, old: Abstract, new: Abstract, state: State) -> None:
        """Told of each tensor that is changed in place, other than in its data."""


class Calls:
    def __init__(self, symbols: Symbols, model: ModelState, reshape: Reshaper) -> None:
        self._symbols, self._model, self._reshape = symbols, model, reshape
        self._tensors = Tensors(symbols)
        self.premises = 0
        """What the last result rests on besides the call's arguments."""

    def result(self, node: fx.Node, args: Arguments, kwargs: Keywords, state: State) -> Abstract:
        """For a layer's call by name, the layer is the first of `args`."""
        self.premises = 0
        given = (*args, *kwargs.values())
        if not any(type(value) is OneOf for value in given) or node.target is ops.choose:
            return self._of_one(node, args, kwargs, state)
        options = [value.options if type(value) is OneOf else (value,) for value in given]
        if math.prod(map(len, options)) > _MOST_COMBINATIONS or row_of(node).does in (Does.WRITE_FIRST, Does.ANYTHING):
            # Of several objects only one is written, and which is not known.
            is_on_objects = any(type(option) is Ref for option in options[0])
            if is_on_objects or math.prod(map(len, options)) > _MOST_COMBINATIONS:
                state.forget(given)
                args = tuple(UNKNOWN if type(value) is OneOf else value for value in args)
                kwargs = {name: UNKNOWN if type(value) is OneOf else value for name, value in kwargs.items()}
                return self._of_one(node, args, kwargs, state)
        if row_for(node, containers.WRITERS) and type(args[0]) is not OneOf:
            return self._of_one(node, args, kwargs, state)
        required, results = state.required, []
        for chosen in itertools.product(*options):
            result = self._of_one(node, chosen[: len(args)], dict(zip(kwargs, chosen[len(args) :])), state)
            results.append(state.stored(result))
            state.required = required
        return containers.either(state, results)

    def _of_one(self, node: fx.Node, args: Arguments, kwargs: Keywords, state: State) -> Abstract:
        target, first = node.target, args[0] if args else None
        if node.op == "call_module" or target is ops.call_module or target is ops.call:
            return self._of_callable(first, args[1:], kwargs, state)
        if target is ops.call_starred or target is ops.call_method_starred:
            if spelled := _without_stars(target, args, state):
                return self.result(*spelled, state)
        row = row_of(node)
        if first is None and args and (node.op == "call_method" or _needs_an_object(node, args)):
            return NEVER
        if type(first) is Held and any(target is each for each in (*_STATE_ACCESS, root.root_module)):
            return self._of_attribute(node, first.value, args[1:], state)
        if type(first) is TensorValue and (found := self._read(node, row, first, args[1:], kwargs, state)) is not NEVER:
            return found
        if self._is_on_tensors(node, row, args):
            return self._of_operator(node, row, args, kwargs, state)
        try:
            return self._plain(node, row, args, kwargs, state)
        except NoAnswer:
            return self._unknown(node, row, args, kwargs, state)

    @staticmethod
    def _is_on_tensors(node: fx.Node, row: Operator, args: Arguments) -> bool:
        if row.does is Does.ANYTHING or row.does is Does.KEEP_ORDER:
            return False
        is_on_tensor = bool(args) and type(args[0]) is TensorValue
        if node.op == "call_method" or node.target is operator.getitem or node.target is operator.setitem:
            return is_on_tensor
        if node.target is getattr:
            return is_on_tensor and row.result is torch.Tensor
        if node.target in _ELEMENTWISE:
            kinds = [type(values.unwrapped(each)) for each in args]
            return TensorValue in kinds and all(
                kind in (TensorValue, complex) or numbers.is_number(values.unwrapped(each))
                for kind, each in zip(kinds, args)
            )
        return is_tensor_operation(node, row) and not row.is_foldable and row.result is not torch.Size

    def _read(
        self, node: fx.Node, row: Operator, x: TensorValue, args: Arguments, kwargs: Keywords, state: State
    ) -> Abstract:
        """What a tensor tells about itself, or NEVER if the node asks for something else."""
        name = _SIZE_READS.get(row.name, row.name)
        if name == "size":
            dim = None if node.target is getattr else next(iter((*args, *kwargs.values())), None)
            return (
                Shape(x.shape)
                if dim is None
                else containers.READERS[operator.getitem](state, x.shape, _some(dim, self._symbols))
            )
        if name in ("numel", "nelement"):
            return product(x.shape)
        if name in ("item", "tolist", "_local_scalar_dense"):
            return containers.data_of(state, x if name == "tolist" else x.sized(()))
        if row.reads is Metadata.RANK:
            return x.rank
        if row.reads is Metadata.DEVICE:
            return Setting(x.device if name == "device" else x.device.type == name.removeprefix("is_"))
        if row.reads in (Metadata.DTYPE, Metadata.LAYOUT):
            return Setting(run_node(node, (torch.empty(0, dtype=x.dtype, device="meta"), *args), kwargs))
        return NEVER

    def _snapshot(self, row: Operator, value: Abstract, state: State) -> Abstract:
        """An argument as rules and kernels take it."""
        cls = type(value)
        if cls is TensorValue or cls is int:
            return value
        if cls is Ref:
            return self._snapshot(row, state.resolved(value), state)
        if cls is not Setting:
            return values.rebuilt(value, lambda part: self._snapshot(row, part, state))
        plain = value.value
        if type(plain) is float and not row.name.startswith(_SHAPED_BY_FLOATS):
            return Real(None, plain)
        is_harmless = type(plain) in (torch.dtype, torch.device, torch.layout) and row.name != "view"
        if not (is_harmless or (type(plain) is bool and (row.ignores_flags or "dropout" in row.name))):
            self.premises |= SETTING
        return plain

    def _of_operator(self, node: fx.Node, row: Operator, args: Arguments, kwargs: Keywords, state: State) -> Abstract:
        args, kwargs = self._snapshot(row, args, state), self._snapshot(row, kwargs, state)
        first = args[0] if args else next(iter(kwargs.values()), None)
        is_in_place = schemas.is_in_place(row.name) and not calls_operator(node)
        if type(first) is TensorValue and (is_in_place or row.does is Does.WRITE_FIRST):
            if node.target is not operator.imatmul:
                return self._in_place(node, row, first, args, kwargs, state)
        out = kwargs.pop("out", None)
        result = self._each_way(partial(self._tensors.of_operator, node, row, state=state), args, kwargs, state)
        if out is not None:
            return self._into(node.kwargs["out"], out, result, state)
        return self._by_type(row) if result is UNKNOWN else result

    def _each_way(self, compute: Callable[..., Abstract], args: Arguments, kwargs: Keywords, state: State) -> Abstract:
        """The result for each option of a `OneOf` in a list or a tuple, as in `cat([first_or_empty, x])`."""
        inner = [
            part for each in args if type(each) is not TensorValue for part in values.walk(each) if type(part) is OneOf
        ]
        if not inner:
            return compute(args, kwargs)
        if math.prod(len(each.options) for each in inner) > _MOST_COMBINATIONS:
            return UNKNOWN

        def chosen(value: Abstract, option: Abstract) -> Abstract:
            return option if value is inner[0] else values.rebuilt(value, lambda part: chosen(part, option))

        if any(type(part) is Many and inner[0] in values.walk(part) for part in values.walk(args)):
            return UNKNOWN  # its items need not all take the same option
        required, results = state.required, []
        for option in inner[0].options:
            results.append(self._each_way(compute, chosen(args, option), kwargs, state))
            state.required = required
        return containers.either(state, results)

    def _in_place(
        self, node: fx.Node, row: Operator, x: TensorValue, args: Arguments, kwargs: Keywords, state: State
    ) -> Abstract:
        if row.changes_shape:
            result = self._tensors.of_operator(node, row, args, kwargs, state)
        elif row.name in ("requires_grad_", "detach_"):
            result = x.replace(requires_grad=row.name != "detach_" and False not in (*args[1:], *kwargs.values()))
        else:
            gains = any(type(part) is TensorValue and part.requires_grad for part in values.walk((args, kwargs)))
            gains = gains and x.dtype.is_floating_point and self._tensors.has_gradients(state.modes)
            result = x.replace(requires_grad=True) if gains else x
        if result != x:
            self._reshape(first_argument(node), x, result, state)
        return None if node.target is operator.setitem or node.target == "__setitem__" else result

    def _into(self, target: Any, out: Abstract, result: Abstract, state: State) -> Abstract:
        """torch resizes an `out=` tensor, which keeps its dtype."""
        if type(out) is TensorValue:
            resized = out.sized(result.shape) if type(result) is TensorValue else UNKNOWN
            if resized != out:
                self._reshape(target, out, resized, state)
            return resized
        if isinstance(out, (tuple, list)):
            fits = isinstance(result, tuple) and len(result) == len(out)
            targets = target if isinstance(target, (tuple, list)) else [target] * len(out)
            found = [self._into(*each, state) for each in zip(targets, out, result if fits else [UNKNOWN] * len(out))]
            return values.structures.like(result, found) if fits else UNKNOWN
        self._reshape(target, UNKNOWN, UNKNOWN, state)
        return UNKNOWN

    def _of_callable(self, called: Abstract, args: Arguments, kwargs: Keywords, state: State) -> Abstract:
        layer = called.value if type(called) is Held else None
        if isinstance(layer, nn.Module) and purity.layer_only_computes(layer):
            if self._model.changes(layer):
                return UNKNOWN
            args, kwargs = self._snapshot(NO_ROW, (args, kwargs), state)
            return self._each_way(partial(self._tensors.of_layer, layer, state=state), args, kwargs, state)
        state.forget((args, kwargs))
        self._model.forget(state)
        return UNKNOWN

    def _of_attribute(self, node: fx.Node, owner: Any, args: Arguments, state: State) -> Abstract:
        if node.target is root.root_module:
            return Held(owner.module)
        name = args[0]
        if type(name) is not str:
            return self._unknown(node, row_of(node), args, {}, state)
        if node.target is ops.read_state or (node.target is getattr and self._model.is_written(owner, name)):
            self.premises |= SETTING
            return self._model.read(owner, name, state)
        if node.target is getattr:
            found = () if hasattr(type(owner), name) else stored_attribute(owner, name)
            if not isinstance(owner, nn.Module):
                self._model.rely_on_objects()
                found = () if self._model.is_open or not containers.has_plain_attributes(type(owner)) else found
                self.premises |= SETTING
            return self._model.abstract(found[0]) if found else UNKNOWN
        self._model.write(owner, name, args[1] if node.target is ops.write_state else UNKNOWN, state)
        return None

    def _plain(self, node: fx.Node, row: Operator, args: Arguments, kwargs: Keywords, state: State) -> Abstract:
        """What is computed from a `Setting` is one too."""
        target = node.target
        if not is_hashable(target):
            raise NoAnswer
        if type(state.opened(args[0] if args else None)) not in (list, Many) or type(args[0]) is not Ref:
            target = PURE_FORMS.get(target, target) if not (args and args[0] is UNKNOWN) else target
        if target is ops.choose and type(args[0]) is Setting:
            chosen = args[1] if args[0].value else args[2]
            plain = values.unwrapped(chosen)
            self.premises |= 0 if values.is_known(plain) else SETTING
            return Setting(plain) if values.is_known(plain) else chosen
        kept = target in containers.STORING or target is ops.choose
        if kept or not any(type(value) is Setting for value in (*args, *kwargs.values())):
            return self._python(node, target, row, args, kwargs, state)
        result = self._python(node, target, row, values.unwrapped(args), values.unwrapped(kwargs), state)
        if result is NEVER:
            return UNKNOWN
        if values.is_known(result) and type(result) not in (list, dict):
            return Setting(result)
        if type(result) is Real:
            return Real(None, result.hint)
        self.premises |= SETTING
        return result

    def _python(
        self, node: fx.Node, target: Any, row: Operator, args: Arguments, kwargs: Keywords, state: State
    ) -> Abstract:
        if target in containers.WRITERS and type(args[0]) is Ref:
            return _applied(containers.WRITERS[target], state, *map(state.stored, args), **kwargs)
        is_foldable = row.is_foldable or target in numbers.NUMBER_RULES or target in (range, slice)
        if is_foldable and callable(target) and values.is_known(args) and values.is_known(kwargs):
            if target is not operator.getitem and not any(type(each) in (list, dict) for each in args):
                return _folded(target, args, kwargs)
        if target in containers.READERS:
            try:
                return _applied(containers.READERS[target], state, *args, **kwargs)
            except NoAnswer:
                pass
        if target in numbers.NUMBER_RULES and not kwargs:
            return _applied(numbers.NUMBER_RULES[target], state.facts, *map(state.opened, args))
        raise NoAnswer

    def _unknown(self, node: fx.Node, row: Operator, args: Arguments, kwargs: Keywords, state: State) -> Abstract:
        first = args[0] if args else None
        is_store = node.target in (setattr, ops.write_state) if is_hashable(node.target) else False
        if is_store and type(first) is not Ref and (args[1] == "data" or type(args[1]) is not str):
            self._reshape(node.args[0], first, args[2] if args[1] == "data" else UNKNOWN, state)
        elif row.changes_shape or kwargs.get("out") is not None:
            self._reshape(node.kwargs.get("out") or first_argument(node), UNKNOWN, UNKNOWN, state)
        if type(first) is Held and row.does is not Does.NOTHING and row.does is not Does.KEEP_ORDER:
            self._model.open()
        if is_store and first is UNKNOWN:
            self._model.forget(state, args[1] if type(args[1]) is str else None)
        runs_unknown_code = row.does is Does.ANYTHING and not effect_rules.is_marked_pure(node.target)
        if runs_unknown_code and type(first) is not TensorValue or row is NO_ROW:
            self._model.forget(state)
        if node.op == "call_function" and effect_rules.of_function(node).ambient:
            if any(word in str(getattr(node.target, "__name__", "")) for word in ("default", "autocast")):
                state.modes += (UNKNOWN_MODE,)
        result = (
            self._by_type(row)
            if node.op != "call_method" or first is UNKNOWN or type(first) is TensorValue
            else UNKNOWN
        )
        if row.does is not Does.KEEP_ORDER and (result is UNKNOWN or row.does is not Does.NOTHING):
            state.forget((args, kwargs))
        return result

    def _by_type(self, row: Operator) -> Abstract:
        """Whatever the operands are, `len` gives an int, and that is enough for `zeros(n)` to have a shape."""
        if row.result is int:
            return self._symbols.fresh(ANY_SIZE if row.reads else ANY_INT)
        return unknown_test(self._symbols) if row.result is bool else Real() if row.result is float else UNKNOWN


def _without_stars(target: Any, args: Arguments, state: State) -> tuple[fx.Node, Arguments, Keywords] | None:
    """The ordinary call that `f(*args, **kwargs)` amounts to, if their number is known and it only computes."""
    called, given, named = args[:-2], state.opened(args[-2]), state.opened(args[-1])
    if type(given) not in (list, tuple, Shape) or type(named) is not dict or "out" in named:
        return None
    if target is ops.call_method_starred:
        op, function, given = "call_method", called[1], (called[0], *given)
    elif type(called[0]) is Held and callable(called[0].value):
        op, function = "call_function", called[0].value
    else:
        return None
    node = fx.Graph().create_node(op, function, (None,) * len(given), dict.fromkeys(named), name="call")
    row = row_of(node)
    only_computes = row.does in (Does.NOTHING, Does.AS_SCHEMA_SAYS) and not schemas.is_in_place(row.name)
    return (node, tuple(given), named) if only_computes else None


def _some(index: Abstract, symbols: Symbols) -> Abstract:
    return index if numbers.is_size(index) else symbols.fresh(ANY_INT)


def _needs_an_object(node: fx.Node, args: Arguments) -> bool:
    """Whether the call raises if its first argument is None."""
    if node.target is getattr:
        return len(args) == 2 and type(args[1]) is str and not args[1].startswith("__")
    return node.target is operator.getitem or node.target is len


def _applied(function: Callable[..., Abstract], *args: Abstract, **kwargs: Abstract) -> Abstract:
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError, ArithmeticError) as error:  # the call is ill-formed, or a rule does not cover it
        raise NoAnswer from error


def _folded(function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Abstract:
    def real(value: Abstract) -> Any:
        return torch.Size(value) if type(value) is Shape else values.rebuilt(value, real)

    try:
        result = function(*real(args), **real(kwargs))
    except Exception:  # then the node raises whenever it is reached
        return NEVER
    if type(result) is np.float64:
        return Real((int(result), 1) if result.is_integer() else None, float(result))
    result = Shape(result) if type(result) is torch.Size else result
    return result if values.is_known(result) else UNKNOWN
