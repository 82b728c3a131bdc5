"""The result of one call of an operator or a layer on tensors. Layers repeat, so results are remembered."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from astfx import structures
from astfx.analysis.effects.rules import is_stock_layer
from astfx.analysis.operators import Operator, schemas
from astfx.analysis.shapes import kernels, numbers, values
from astfx.analysis.shapes.facts import Facts
from astfx.analysis.shapes.rules import RULES, Call
from astfx.analysis.shapes.sizes import ANY_INT, Symbols, Test, is_long, is_size
from astfx.analysis.shapes.state import UNKNOWN_MODE, Mode, State, unknown_test
from astfx.analysis.shapes.values import UNKNOWN, Abstract, NoAnswer, Real, TensorValue, key_of
from astfx.ir.nodes import PURE_FORMS, calls_operator
from astfx.torch_private import modules, operators

_OTHER_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_WITHOUT_EFFECT_ON_NOTES = ("generator", "pin_memory", "implicit")
_ILL_FORMED = (NoAnswer, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, StopIteration)
"""What a rule raises for a spelling or an operand that it does not cover."""


@functools.cache
def _is_pointwise(name: str) -> bool:
    return any(torch.Tag.pointwise in overload.tags for overload in schemas.tensor_overloads(name))


_attribute_getter = functools.cache(operator.attrgetter)


def _call(target: fx.node.Target, fake: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return target(*args, **kwargs) if callable(target) else getattr(args[0], target)(*args[1:], **kwargs)


class Tensors:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._kernels = kernels.Kernels(symbols)
        self._results: dict[Hashable, tuple[Abstract, tuple[Test, ...]]] = {}
        self._last: tuple[object, object, Facts] | None = None
        self._settings: dict[Hashable, tuple[bool, bool]] = {}
        self._layer_keys: dict[nn.Module, Hashable] = {}

    def has_gradients(self, modes: tuple[Mode, ...]) -> bool:
        return UNKNOWN_MODE in modes or self._settings_under(modes)[0]

    def _settings_under(self, modes: tuple[Mode, ...]) -> tuple[bool, bool]:
        if modes not in self._settings:
            self._settings[modes] = kernels.settings_under(modes)
        return self._settings[modes]

    def of_operator(
        self, node: fx.Node, row: Operator, args: tuple[Abstract, ...], kwargs: dict[str, Abstract], state: State
    ) -> Abstract:
        """The arguments hold no `Ref`, no `Setting` and no `OneOf`."""
        name, target = row.name, node.target
        if kwargs:
            kwargs = {key: value for key, value in kwargs.items() if key not in _WITHOUT_EFFECT_ON_NOTES}
        if node.target is getattr:
            target, args = _attribute_getter(args[1]), args[:1]
        elif calls_operator(node) or node.target in (abs, pow):
            target = PURE_FORMS.get(node.target, node.target)
            name = name.removeprefix("i") if target in (operator.getitem, operator.matmul) else "pointwise"
        if name not in RULES and _is_pointwise(name):
            name = "pointwise"
        return self._result(name, name, target, functools.partial(_call, target), (), args, kwargs, state)

    def of_function(self, function: Callable[..., Any], args: Any, kwargs: Any, state: State) -> Abstract:
        """For a function that is taken to do nothing but compute."""
        return self._result(None, "", function, functools.partial(_call, function), (), args, kwargs, state)

    def of_layer(self, layer: nn.Module, args: tuple[Abstract, ...], kwargs: dict[str, Abstract], state: State) -> Any:
        """The layer's own `forward` runs, if at all, on a copy with fake weights."""

        def run(fake: Callable[[Abstract], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return modules.with_tensors(layer, lambda tensor: fake(values.of_tensor(tensor)))(*args, **kwargs)

        if layer not in self._layer_keys:
            self._layer_keys[layer] = _layer_key(layer)
        cls: Any = type(layer) if is_stock_layer(layer) and not modules.has_forward_hooks(layer) else None
        return self._result(cls, type(layer).__name__, self._layer_keys[layer], run, (layer,), args, kwargs, state)

    def _result(
        self,
        rule: Hashable,
        name: str,
        target: Hashable,
        run: kernels.Run,
        subject: tuple[nn.Module, ...],
        args: tuple[Abstract, ...],
        kwargs: dict[str, Abstract],
        state: State,
    ) -> Abstract:
        if UNKNOWN_MODE in state.modes:
            return UNKNOWN
        facts = self._facts(state)
        key = target, key_of(args), key_of(kwargs) if kwargs else None, facts, state.modes
        if (found := self._results.get(key)) is None:
            fresh_before = self._symbols.made_fresh
            settings = self._settings_under(state.modes)
            call = Call(name, target, run, args, kwargs, facts, self._kernels, state.modes, *settings)
            found = self._compute(call, RULES.get(rule), subject), call.required
            if self._symbols.made_fresh == fresh_before:  # a size that depends on data is another one each time
                self._results[key] = found
        if found[1]:
            state.required += found[1]
        return found[0]

    def _facts(self, state: State) -> Facts:
        """Those of the tests, and those that earlier operations needed."""
        if self._last is None or self._last[0] is not state.facts or self._last[1] is not state.required:
            facts = functools.reduce(lambda facts, test: facts.assume(test) or facts, state.required, state.facts)
            self._last = state.facts, state.required, facts
        return self._last[2]

    def _compute(self, call: Call, rule: Callable[..., Abstract] | None, subject: tuple[nn.Module, ...]) -> Abstract:
        facts = call.facts
        call.args, call.kwargs = values.map_symbolic(
            (call.args, call.kwargs), lambda each: facts.simplified(each) if is_size(each) else each
        )
        args, kwargs = call.args, {_OTHER_NAMES.get(name, name): value for name, value in call.kwargs.items()}
        if not args and (first := next((name for name in ("input", "tensors") if name in kwargs), None)):
            args = (kwargs.pop(first),)
        try:
            if rule is None:
                raise NoAnswer
            result = rule(call, *subject, *args, **kwargs)
        except _ILL_FORMED:
            call.facts, call.required = facts, ()
            result = self._kernels.result(call.run, (call.args, call.kwargs), call.modes, facts)
            result = self._tensors_only(result)
        result = values.map_symbolic(result, functools.partial(self._shortened, call.facts))
        for part in values.walk(result):
            if type(part) is TensorValue:
                for size in part.shape:
                    if isinstance(size, sympy.Expr) and size is not values.VARIES:
                        call.require_at_least(size, 0)
        return result

    def _shortened(self, facts: Facts, size: Abstract) -> Abstract:
        if not is_size(size) or not is_long(size):
            return size
        return self._symbols.defined(size, facts.range(size), self._symbols.hint(size))

    def _tensors_only(self, result: Abstract) -> Abstract:
        """A plain result, such as a stride, may say something of fake tensors that is false of real ones."""
        if type(result) is TensorValue or result is None:
            return result
        if isinstance(result, (tuple, list)):
            return values.rebuilt(result, self._tensors_only)
        if numbers.is_number(result):
            is_real = type(result) in (float, Real)
            return (
                Real() if is_real else self._symbols.fresh(ANY_INT) if is_size(result) else unknown_test(self._symbols)
            )
        return UNKNOWN


def _layer_key(layer: nn.Module) -> Hashable:
    """Equal for layers that give the same shapes."""

    def setting(value: object) -> Hashable:
        if isinstance(value, Tensor):
            return values.of_tensor(value)
        if type(value) in (tuple, list):
            return tuple(map(setting, value))  # type: ignore[call-overload]
        return (type(value), value) if type(value) in structures.LITERALS else id(value)

    own = {name: value for name, value in modules.without_caches(layer).items() if name not in modules.BOOKKEEPING}
    own |= modules.parameters(layer) | modules.buffers(layer)
    children = [_layer_key(child) for child in modules.children(layer).values() if child is not None]
    hooks = id(layer) if modules.has_forward_hooks(layer) else None
    cls: Any = type(layer)
    return cls, layer.training, hooks, *[(name, setting(value)) for name, value in own.items()], *children


def is_tensor_operation(node: fx.Node, row: Operator) -> bool:
    """Whether a function is one that fake tensors can go through."""
    target = node.target
    is_torchs = str(getattr(target, "__module__", "")).partition(".")[0] == "torch"
    return bool(
        operators.tensor_function_name(target) or operators.as_operator(target) or (is_torchs and row.meta is not None)
    )
