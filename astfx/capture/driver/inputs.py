"""The placeholders of a graph, and the values that the traced function gets for them."""

from __future__ import annotations

import collections
import inspect
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.tensor_type import Dyn, TensorType

from astfx import structures
from astfx.analysis.abstract import NOT_NONE
from astfx.capture.builder import lifting
from astfx.capture.state import objects
from astfx.capture.state.arguments import Origin
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, GraphValue, VarArgs
from astfx.ir import checks, ops
from astfx.torch_private import tracing

_SPELLABLE = (Tensor, int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device, list, tuple, dict)
_STARS: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


class BadExample(TypeError):
    """The example or `concrete_args` does not fit the signature."""


def annotation_of(hint: Any, function: Any) -> Any:
    """The annotation, if generated code can spell it without the model's own classes."""
    if isinstance(hint, str):
        try:
            hint = eval(hint, getattr(inspect.unwrap(function), "__globals__", {}))
        except Exception:
            return None
    if isinstance(hint, (TensorType, type(Dyn))):  # for fx's gradual type checker
        return hint
    origin = typing.get_origin(hint)
    if origin is None:
        return (
            hint
            if any(hint is cls for cls in _SPELLABLE) or isinstance(hint, type) and hasattr(hint, "_fields")
            else None
        )
    parts = [part for part in typing.get_args(hint) if part is not ...]
    is_known = origin in (list, tuple, dict, typing.Union, types.UnionType)
    return hint if is_known and all(annotation_of(part, function) is not None for part in parts) else None


def _is_literal(value: Any) -> bool:
    return (
        all(map(_is_literal, value))
        if type(value) is tuple
        else type(value) in structures.LITERALS and value is not ...
    )


def _is_optional(parameter: inspect.Parameter) -> bool:
    return parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.default is not parameter.empty


def _item_getter(container: Any) -> Callable[..., Any]:
    """A subclass may give `[]` another meaning, as a batch does that takes some rows of each of its fields."""
    base = next((base for base in (tuple, list, dict) if isinstance(container, base)), None)
    return base.__getitem__ if base and objects.python_method(container, "__getitem__") else operator.getitem  # type: ignore[attr-defined]


class Inputs:
    def __init__(self, trace: Trace, function: Callable[..., Any], concrete_args: Any) -> None:
        self._trace, self._function = trace, function
        self._stand_ins: dict[int, tuple[Any, GraphValue]] = {}
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        try:
            self.signature = inspect.signature(function)
        except ValueError as error:
            raise BadExample(f"cannot trace {function!r}: it has no signature") from error
        parameters = self.signature.parameters
        if isinstance(concrete_args, tuple) and len(concrete_args) > len(parameters):
            raise BadExample(f"concrete_args has more items than {self.signature} has parameters")
        concrete = (
            dict(zip(parameters, concrete_args)) if isinstance(concrete_args, tuple) else dict(concrete_args or {})
        )
        concrete = {name.lstrip("*"): value for name, value in concrete.items()}
        if unknown := concrete.keys() - parameters.keys():
            raise BadExample(f"concrete_args names {min(unknown)!r}, which is not a parameter of {self.signature}")
        example = self._bound_example(concrete)
        placeholders = {name: self._placeholder(parameter) for name, parameter in parameters.items()}
        # A decorator may fill in an optional argument by keyword unless it was given by keyword.
        has_star = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
        by_position, prefers_keywords = True, example is None and hasattr(function, "__wrapped__") and not has_star
        for name, parameter in parameters.items():
            value = self._value(parameter, placeholders[name], concrete, example)
            if parameter.kind is parameter.VAR_POSITIONAL:
                self.args += [VarArgs(value)] if isinstance(value, GraphValue) else value
            elif parameter.kind is parameter.VAR_KEYWORD:
                self.kwargs.update({"**": VarArgs(value)} if isinstance(value, GraphValue) else value)
            else:
                is_named = name in (trace.options.example_kwargs or ()) or parameter.kind is parameter.KEYWORD_ONLY
                is_named = is_named or (prefers_keywords and _is_optional(parameter))
                by_position = by_position and not is_named and value is not UNBOUND
                if by_position:
                    self.args.append(value)
                elif value is not UNBOUND:
                    self.kwargs[name] = value

    def _bound_example(self, concrete: dict[str, Any]) -> Mapping[str, Any] | None:
        options = self._trace.options
        if not options.has_example:
            return None
        try:
            given = self.signature.bind_partial(*options.example_args or (), **options.example_kwargs or {}).arguments
        except TypeError as error:
            raise BadExample(f"the example does not fit the signature {self.signature}: {error}") from None
        for name, each in self.signature.parameters.items():
            if each.default is each.empty and each.kind not in _STARS and name not in given and name not in concrete:
                raise BadExample(f"the example lacks the argument {name!r}")
        return given

    def _placeholder(self, parameter: inspect.Parameter) -> GraphValue:
        default: tuple[Any, ...] = (
            ()
            if parameter.default is parameter.empty
            else (parameter.default if _is_literal(parameter.default) else ...,)
        )
        name = "self_" if parameter.name == "self" else parameter.name  # the graph's own code has a `self`
        value = self._trace.emit("placeholder", _STARS.get(parameter.kind, "") + name, default)
        if parameter.kind not in _STARS and (hint := annotation_of(parameter.annotation, self._function)) is not None:
            value.node.type = hint
        if parameter.kind is parameter.KEYWORD_ONLY:
            value.node.meta["keyword_only"] = True
        return value

    def _value(self, parameter: inspect.Parameter, value: GraphValue, concrete: dict[str, Any], example: Any) -> Any:
        trace, node, name = self._trace, value.node, parameter.name
        nothing = {parameter.VAR_POSITIONAL: (), parameter.VAR_KEYWORD: {}}.get(parameter.kind)  # type: ignore[call-overload]
        if name in concrete:
            trace.arguments.example[node] = (example or {}).get(name, concrete[name])
            return self._concrete(value, name, concrete[name])
        if example is not None and (name in example or nothing is not None):
            given = trace.arguments.example[node] = example.get(name, nothing)
            return self._stand_in(value, name, given, is_star=nothing is not None)
        if example is not None:
            trace.arguments.example[node] = node.args[0]
            self._fix(value, name, value=node.args[0])
            return UNBOUND
        if nothing is not None:
            trace.values.declare_type(node, type(nothing))
            if not trace.plan.no_extra_arguments or (nothing == () and not self.args):
                return value
            self._fix(value, name, length=0)
            return nothing
        if node.args == (...,):
            return trace.compute(ops.given_or, node, lifting.escape(trace, parameter.default))
        if node.type is Tensor and parameter.default is parameter.empty:
            trace.values.declare_type(node, Tensor)
            trace.values.assumptions.add(node, name, type="Tensor")
        return value

    def _fix(self, argument: GraphValue, name: str, /, **aspects: Any) -> None:
        self._trace.values.assumptions.add(argument.node, name, **aspects).used.update(aspects)

    def _concrete(self, value: GraphValue, name: str, given: Any) -> Any:
        if isinstance(given, tracing.PLACEHOLDER_MARK):
            return value
        if any(isinstance(leaf, tracing.PLACEHOLDER_MARK) for leaf in structures.leaves(given)):
            return self._structure(value, name, given, self._concrete)
        self._fix(
            value,
            name,
            value=lifting.operand(self._trace, given) if _is_literal(given) else self._trace.constant(given).node,
        )
        self._trace.provenance.add_root(given)
        return given

    def _stand_in(self, value: GraphValue, name: str, given: Any, is_star: bool = False) -> Any:
        trace, node = self._trace, value.node
        if isinstance(given, (Tensor, bool, int, float, str, slice, torch.Size, np.ndarray, np.generic)):
            trace.tensors.has_subclasses |= isinstance(given, Tensor) and type(given) not in (Tensor, nn.Parameter)
            assumption = trace.values.declare_example(node, name, given)
            if isinstance(given, (bool, str)):
                assumption.aspects["value"] = given
                trace.foldable[node] = None
            elif isinstance(given, torch.Size):
                assumption.aspects["length"] = len(given)
            return value
        if id(given) in self._stand_ins:
            twin, first = self._stand_ins[id(given)]
            trace.emit(
                "call_function",
                checks.guard,
                (trace.compute(operator.is_, node, first.node).node, True, f"whether {name} is another argument too"),
            )
            return twin
        if isinstance(given, tuple) or structures.is_record(given) and not isinstance(given, set):
            return self._structure(value, name, given, self._stand_in, is_star)
        if structures.is_atom(given) or isinstance(
            given, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
        ):
            self._fix(value, name, value=lifting.operand(trace, given))
            return given
        if isinstance(given, nn.Module):
            trace.values.declare_type(node, NOT_NONE)
        return value

    def _structure(self, value: GraphValue, name: str, given: Any, convert: Any, is_star: bool = False) -> Any:
        """A copy of a tuple, container or object, with stand-ins for its parts."""
        trace, node, contents = self._trace, value.node, structures.contents(given)
        aspects: dict[str, Any] = {} if is_star else {"type": checks.type_name(given)}
        state = structures.attributes(given)
        if isinstance(given, dict):
            keys = tuple(key for key, _ in contents or ())
            for key in keys:  # the guard names the caller's own objects, and no copies of them
                trace.provenance.add_root(key)
            aspects["key_set" if is_star else "keys"] = tuple(sorted(keys)) if is_star else lifting.operand(trace, keys)
        elif contents is not None and not objects.python_method(given, "__len__"):
            aspects["length"] = len(contents)
        if isinstance(given, collections.deque):
            aspects["maxlen"] = given.maxlen
        if structures.is_python_class(type(given)) and hasattr(given, "__dict__"):
            aspects["attributes"] = tuple(sorted(vars(given)))
        self._fix(value, name, **aspects)
        if is_star and isinstance(given, dict):
            trace.arguments.keywords = trace.values.assumptions[node]
            trace.arguments.keywords.aspects["keys"] = tuple(given)

        getter = _item_getter(given)

        def item(key: Any, part: Any) -> Any:
            return convert(lifting.removable_call(trace, getter, value, key), f"{name}[{key!r}]", part)

        if isinstance(given, tuple):
            return structures.like(given, [item(index, part) for index, part in enumerate(given)])
        twin = objects.remade(given, None, {})
        self._stand_ins[id(given)] = twin, value
        if contents is not None:
            pairs = contents if isinstance(given, dict) else enumerate(contents)
            parts = [(key, item(key, part)) for key, part in pairs]
            ops.refill(twin, parts if isinstance(given, dict) else [part for _, part in parts])
        for key, part in state.items():
            # What the object stores is copied as it is, past any descriptor that its class has under that name.
            is_hidden = key in structures.own_dict(given) and hasattr(
                objects.class_attribute(type(given), key), "__set__"
            )
            holder = (operator.getitem, trace.compute(vars, node).node) if is_hidden else (getattr, node)
            stand_in = convert(trace.compute(*holder, key, name=key), f"{name}.{key}", part)
            structures.store_attribute(twin, key, stand_in)
        if not is_star:
            trace.values.declare_type(node, type(given))
            trace.provenance.keep_old(twin)
            trace.arguments.origins[id(twin)] = Origin(
                node, structures.contents(twin), structures.attributes(twin), twin, set()
            )
        return twin
