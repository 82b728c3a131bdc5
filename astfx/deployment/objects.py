"""Lets a program take and give the model's own objects, without registering their classes with torch.

The program itself knows only their plain forms, so a saved one loads anywhere. In this process, its `module()` has two
hooks that take the arguments apart and put the result together.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from astfx.analysis.shapes.declaration import Attribute, name_of
from astfx.errors import GuardError
from astfx.ir import checks
from astfx.lowering.layouts import Constant, Layout, Nested, parts_of, plain_from
from astfx.value import Value


class ProgramWithObjects(ExportedProgram):
    """An ExportedProgram whose `module()` takes and gives objects, such as dataclasses and caches."""

    conversions: _Conversions

    def module(self, *args: Any, **kwargs: Any) -> fx.GraphModule:
        return self.conversions.attach(super().module(*args, **kwargs))


class _Conversions:
    def __init__(self, arguments: Nested, result: Layout) -> None:
        self._arguments, self._result = arguments, result

    def attach(self, module: fx.GraphModule) -> fx.GraphModule:
        module.register_forward_pre_hook(self.take_apart, prepend=True, with_kwargs=True)
        module.register_forward_hook(self.put_together)
        # A GraphModule's copy would lack the hooks. Each GraphModule has a class of its own, so no other is affected.
        cls: Any = type(module)
        copy_plainly = cls.__deepcopy__
        cls.__deepcopy__ = lambda original, memo: self.attach(copy_plainly(original, memo))
        return module

    def take_apart(self, module: nn.Module, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        positional, named = self._arguments.parts.values()
        return _to_plain(positional, args, "args"), _to_plain(named, kwargs, "kwargs")

    def put_together(self, module: nn.Module, args: tuple[Value, ...], result: Value) -> Value:
        return self._result.build(_leaves_of_plain(self._result, result))

    def __deepcopy__(self, memo: dict[int, Any]) -> _Conversions:
        return self


def with_objects(program: ExportedProgram, arguments: Nested, result: Layout) -> ExportedProgram:
    """The program, for calls with the layout `arguments`, which is that of `(args, kwargs)`."""
    if arguments.has_objects() or result.has_objects():
        program.__class__ = ProgramWithObjects
        program.conversions = _Conversions(arguments, result)  # type: ignore[attr-defined]
    return program


def inputs_for(arguments: Nested, args: Sequence[Value], kwargs: Mapping[str, Value]) -> list[Value]:
    """The leaves of a call. Raises GuardError if it differs from the example in more than those."""
    parts = zip(arguments.parts.values(), (tuple(args), dict(kwargs)), ("args", "kwargs"))
    return [leaf for layout, value, name in parts for leaf in _leaves_of_plain(layout, _to_plain(layout, value, name))]


def _to_plain(layout: Layout, value: Value, name: str) -> Value:
    """The plain form of an argument. Raises GuardError if it differs from the example in more than its leaves."""
    if isinstance(layout, Constant):
        if value is not layout.value and (type(value) is not type(layout.value) or value != layout.value):
            raise GuardError(f"{name} was {layout.value!r} at export and is {value!r} now; export again for this case")
        return layout.plain(())
    if not isinstance(layout, Nested):
        return value
    if type(value) is not layout.cls and type(value) in (dict, list, tuple) and layout.cls not in (dict, list, tuple):
        return value  # it is in plain form already, and the program checks it
    mirrored = set(map(Attribute, layout.mirrored))
    parts = {step: part for step, part in (parts_of(value) or {}).items() if step not in mirrored}
    if checks.type_name(value) != layout.cls.__qualname__ or parts.keys() != layout.parts.keys():
        raise GuardError(f"{name} has another class or other parts than it had at export; export again for this case")
    plain = {step: _to_plain(part, parts[step], name_of(name, (step,))) for step, part in layout.parts.items()}
    return plain_from(layout, plain)


def _leaves_of_plain(layout: Layout, value: Value) -> Iterator[Value]:
    if isinstance(layout, Nested):
        for step, key in layout.plain_keys().items():
            yield from _leaves_of_plain(layout.parts[step], value[key])
    elif not isinstance(layout, Constant):
        yield value
