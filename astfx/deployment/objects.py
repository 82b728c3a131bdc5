"""Lets a program take and give the model's own objects, without registering their classes with torch.

The program itself knows only their plain forms, so a saved one loads anywhere. In this process, its `module()` takes
the arguments apart and puts the result together.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from astfx import structures
from astfx.analysis.shapes.declaration import Attribute, name_of
from astfx.errors import GuardError
from astfx.ir import checks, tree
from astfx.lowering.aten import repairs
from astfx.lowering.aten.assuming import only_excludes_tiny_sizes
from astfx.lowering.aten.program import Exported
from astfx.lowering.layouts import Constant, Layout, Nested, parts_of, plain_from, update
from astfx.torch_private import shape_env
from astfx.value import Value


class Program(ExportedProgram):
    """An ExportedProgram whose `module()` takes and gives objects, such as dataclasses and caches."""

    conversions: _Conversions | None

    def module(self, *args: Any, **kwargs: Any) -> fx.GraphModule:
        module = super().module(*args, **kwargs)
        return module if self.conversions is None else self.conversions.attach(module)

    def run_decompositions(self, *args: Any, **kwargs: Any) -> ExportedProgram:
        """torch's own would refuse a size of 1 afterwards, where it takes it for a program of `torch.export`."""
        with shape_env.small_sizes_are_symbolic():
            program = super().run_decompositions(*args, **kwargs)
        shape_env.drop_guards(program, self, only_excludes_tiny_sizes)
        repairs.prepare_for_onnx(program.graph_module, program.graph)
        return _as_program(program, self.conversions)


class _Conversions:
    def __init__(self, exported: Exported) -> None:
        self._arguments, self._result = exported.arguments, exported.result
        self._returned = {key: place for key, place in exported.changed.values() if place is not None}

    def attach(self, module: fx.GraphModule) -> fx.GraphModule:
        # Each GraphModule has a class of its own, so no other is affected.
        cls: Any = type(module)
        call, copy_plainly = cls.__call__, cls.__deepcopy__
        cls.__call__ = lambda module, /, *args, **kwargs: self._call(functools.partial(call, module), args, kwargs)
        cls.__deepcopy__ = lambda module, memo: self.attach(copy_plainly(module, memo))
        return module

    def _call(self, run: Callable[..., Value], args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        positional, named = self._arguments.parts.values()
        plain = run(*_to_plain(positional, args, "args"), **_to_plain(named, kwargs, "kwargs"))
        result = self._result.build(_leaves_of_plain(self._result, plain))
        for key, place in self._returned.items():
            update(args[key] if isinstance(key, int) else kwargs[key], list(structures.walk(result))[place])
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> _Conversions:
        return self


class _Hidden(structures.Internal):
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __deepcopy__(self, memo: dict[int, Any]) -> _Hidden:
        return self


class ForComparison(nn.Module):
    """A program as the comparison with eager takes it. That copies a module to reset it, and searches what it holds.

    So this one holds only copies of the buffers. The graph is hidden in one of astfx's own objects.
    """

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self._hidden = _Hidden(module := program.module())
        self._state = {path: tensor.clone() for path, tensor in module.named_buffers()}

    def forward(self, /, *args: Value, **kwargs: Value) -> Value:
        module = self._hidden.module
        for path, tensor in self._state.items():
            setattr(*tree.parent_and_name(module, path), tensor)
        return module(*args, **kwargs)


def _as_program(program: Any, conversions: _Conversions | None) -> ExportedProgram:
    program.__class__, program.conversions = Program, conversions
    return program


def inputs_for(arguments: Nested, args: Sequence[Value], kwargs: Mapping[str, Value]) -> list[Value]:
    """The leaves of a call. Raises GuardError if it differs from the example in more than those."""
    parts = zip(arguments.parts.values(), (tuple(args), dict(kwargs)), ("args", "kwargs"))
    return [leaf for layout, value, name in parts for leaf in _leaves_of_plain(layout, _to_plain(layout, value, name))]


def program_of(exported: Exported) -> ExportedProgram:
    has_objects = exported.arguments.has_objects() or exported.result.has_objects() or exported.changed
    return _as_program(exported.program, _Conversions(exported) if has_objects else None)


def lost_changes(exported: Exported) -> list[str]:
    """What the user has to be told about arguments that the model changes and the program does not."""
    return [
        f"the model changes its argument {name}, and the program does not; return it from the model to get the change"
        for name, (_, place) in exported.changed.items()
        if place is None
    ]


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
