"""Writes a graph in the part of Python that TorchScript compiles, or says which node has no place there."""

from __future__ import annotations

import builtins
import inspect
import operator
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument, Target

from astfx.analysis.annotations import Types, hints
from astfx.analysis.annotations import rules as type_rules
from astfx.analysis.annotations.hints import Hint
from astfx.errors import GuardError
from astfx.ir import checks, guards, ops
from astfx.ir.codegen import IN_PLACE, is_in_place, parameter_name
from astfx.ir.nodes import calls, leaves_in, row_for
from astfx.ir.regions import Checkpoint, Region, Transform, Try, all_graphs
from astfx.ir.root import root_module
from astfx.lowering.refusing import cannot_lower
from astfx.lowering.source import SourceWriter
from astfx.torch_private import modules, operators
from astfx.value import Value

_TARGET = "TorchScript"
_MODES = ("no_grad", "autocast", "record_function")
_AS_SYNTAX = (ops.choose, ops.text, ops.read_state, ops.call, ops.call_module)
_TAKE_NONE = (operator.is_, operator.is_not, isinstance, print, ops.choose, ops.pick, ops.write_state, ops.text, str)
OTHER_ROOT = "_astfx_state"  # the child under which the text expects `ScriptWriter.other_root`
_NUMBER = object()  # TorchScript knows the name `number` as long as it stands for no class


class ScriptWriter(SourceWriter):
    """`module` is `original`, or a copy of it with plain tests. `called` collects the layers that the text calls."""

    def __init__(self, module: fx.GraphModule, types: Types, original: fx.GraphModule) -> None:
        super().__init__(module)
        self.original = original
        self.types = types
        self.other_root: nn.Module | None = None  # the owner of the root's state, where that is another graph
        self.called: set[nn.Module] = set()
        self._unwrapped: Mapping[fx.Node, bool] = {}
        self._paths: dict[nn.Module, str] = {}
        pieces = [child for child in module.children() if isinstance(child, fx.GraphModule)]
        # TorchScript copies a module for each place that holds it, so pieces that share state have to become one.
        self._merges_pieces = any(
            body.graph.find_nodes(op="call_function", target=ops.write_state)
            for piece in pieces
            for body in all_graphs(piece)
        )

    def inlines_piece(self, piece: fx.GraphModule) -> bool:
        return self._merges_pieces

    def path(self, target: str) -> str:
        text = super().path(target)
        owner = self.module
        if self._merges_pieces and self.root.startswith("self.") and self.root.count(".") == 1:
            owner = getattr(owner, self.root.removeprefix("self."))
            first, _, rest = target.partition(".")
            if isinstance(held := modules.children(owner).get(first), nn.Module):
                text = self._paths.setdefault(held, super().path(first))
                for part in rest.split(".") if rest else ():
                    text = self.attribute(text, part)
        return text

    def header(self) -> str:
        parts = ["self"]
        for node in self.placeholders:
            if str(node.target).startswith("*") or (node.args and node.args[0] is ...):
                raise cannot_lower(_TARGET, f"the parameter {node.target}, which has no fixed type or default", node)
            # TorchScript allows no default on a keyword-only parameter, so such a one is an ordinary parameter there.
            if not node.args and "=" in parts[-1] and "*" not in parts:
                parts.append("*")
            hint = self.annotation(self.types.of(node) or node.type or Tensor)
            parts.append(f"{parameter_name(node)}: {hint}" + (f" = {self.value(node.args[0])}" if node.args else ""))
        declared = hints.normal(self.module.graph.output_node().type)
        return ", ".join(parts) + (")" if declared is None else f") -> {self.annotation(declared)}")

    def annotation(self, hint: Hint) -> str:
        if hint is hints.NUMBER:
            return self.global_name("number", _NUMBER)
        return "tuple[()]" if hint == tuple[()] else super().annotation(list[int] if hint is range else hint)

    def finish(self, result: Argument) -> None:
        self.emit(f"return {self._as(result, hints.normal(self.module.graph.output_node().type))}")

    def _as(self, value: Argument, wanted: Hint) -> str:
        """A value that is None only on paths which do not get here, as the type that it has here."""
        if isinstance(value, fx.Node):
            narrow = wanted is not None and not hints.is_optional(wanted) and hints.is_optional(self.types.of(value))
            return self._unwrap(value) if narrow else self.names[value]
        if type(value) is tuple and len(hints.fields(wanted) or ()) == len(value):
            return f"({''.join(f'{self._as(item, hint)}, ' for item, hint in zip(value, typing.get_args(wanted)))})"
        return self.value(value)

    def _unwrap(self, node: fx.Node) -> str:
        return f"{self.global_name('required', operators.unwrap_optional)}({self.names[node]})"

    def name_of(self, node: fx.Node) -> str:
        return self._unwrap(node) if self._unwrapped.get(node) else self.names[node]

    def _needs_value(self, node: fx.Node) -> dict[fx.Node, bool]:
        """The optional arguments for which None would be an error. A branch on `is None` is not always in sight."""
        optional = {used: True for used in node.all_input_nodes if hints.is_optional(self.types.of(used))}
        if not optional or calls(node, *_TAKE_NONE) or guards.is_guard(node):
            return {}
        layer = self.types.effects.called_module(node)
        callee, skipped = (node.target, 0) if layer is None else (layer.forward, int(node.op != "call_module"))
        arguments: list[tuple[int | str, Argument]] = [*enumerate(node.args[skipped:]), *node.kwargs.items()]
        for position, value in arguments:
            if isinstance(value, fx.Node) and value in optional and type_rules.accepts_none(callee, position):
                optional[value] = False
        return optional

    def node(self, node: fx.Node) -> None:
        self._unwrapped = self._needs_value(node)
        if form := row_for(node, _STATEMENTS):
            form(self, node)
        elif is_in_place(node) and self._first_type(node) in hints.NUMBERS:
            self._number_update(node)
        else:
            super().node(node)
        self._unwrapped = {}

    def _first_type(self, node: fx.Node) -> Hint:
        return hints.required(self.types.of(node.args[0])) if node.args else None

    def _number_update(self, node: fx.Node) -> None:
        """`a += b` may make a float of an int, which one TorchScript variable cannot hold in turn."""
        name = self.names[node] = self.variable(node.name)
        left, right = map(self.operand, node.args)
        self.emit(f"{name} = {left} {IN_PLACE[node.target].removesuffix('=')} {right}")

    def _guards(self, node: fx.Node) -> None:
        for function, args, kwargs in guards.guards_in(node):
            if function not in _GUARDS:
                raise cannot_lower(_TARGET, f"a call of {function.__name__}", node)
            _GUARDS[function](self, node, *args, **kwargs)

    def _value_guard(self, node: fx.Node, value: Argument, expected: Value, what: str) -> None:
        self._guard(self._differs(self.value(value), self.types.of(value), expected), what)

    def _argument_guard(self, node: fx.Node, argument: Argument, name: str, /, **aspects: Value) -> None:
        for aspect, expected in aspects.items():
            differs = self._aspect_differs(node, argument, name, aspect, expected)
            self._guard(differs, f"the {aspect} of argument {name}")

    def _sizes_guard(self, node: fx.Node, /, *arguments: Value, **ranges: tuple[int, int | None]) -> None:
        found: dict[str, str] = {}
        for argument, name, axes, *is_int in arguments:
            if not is_int:
                self._argument_guard(node, argument, name, type="Tensor", rank=len(axes))
            for position, axis in enumerate(axes):
                size = self._as(argument, int) if is_int else f"{self._as(argument, Tensor)}.size({position})"
                if isinstance(axis, int):
                    differs = f"{size} != {axis}"
                else:
                    symbol, scale, offset = checks.parts_of(axis)
                    value, (low, high) = found.setdefault(symbol, f"(({size} - {offset}) // {scale})"), ranges[symbol]
                    differs = f"{size} != {value} * {scale} + {offset} or {value} < {low}"
                    differs += "" if high is None else f" or {value} > {high}"
                self._guard(differs, f"axis {position} of argument {name}")

    def _shape_guard(self, node: fx.Node, tensor: Argument, expected: tuple[Argument, ...], what: str) -> None:
        text = self._as(tensor, Tensor)
        sizes = [f"{text}.size({at}) != {self.value(size)}" for at, size in enumerate(expected) if size is not None]
        self._guard(" or ".join([f"{text}.dim() != {len(expected)}", *sizes]), f"the shape of {what}")

    def _length_check(self, node: fx.Node) -> None:
        at_least = node.kwargs.get("at_least") or node.args[2:] == (True,)
        with self.block(f"if len({self.value(node.args[0])}) {'<' if at_least else '!='} {node.args[1]}"):
            self.emit("raise ValueError('wrong number of values to unpack')")

    def _index_check(self, node: fx.Node) -> None:
        name = self.names[node] = self.variable(node.name)
        self.emit(f"{name} = list(range({node.args[1]}))[int({self.value(node.args[0])})]")

    def _type_name(self, node: fx.Node) -> None:
        hint = self._first_type(node)
        self.names[node] = repr(getattr(hints.origin(hint) or hint, "__name__", "unknown"))

    def spell_in_place(self, node: fx.Node, module: fx.GraphModule) -> bool:
        if node.target is root_module and (owner := self.types.effects.static(node)) is not self.original:
            self.names[node], self.modules[node], self.other_root = f"self.{OTHER_ROOT}", owner, owner
            return True
        self._unwrapped = self._needs_value(node)
        spelled = super().spell_in_place(node, module)
        self._unwrapped = {}
        return spelled

    def _guard(self, differs: str | None, what: str) -> None:
        if differs is not None:
            with self.block(f"if {differs}"):
                message = f"{what} is not what it was while tracing; trace again for this case"
                self.emit(f"raise {self.reference(GuardError)}({message!r})")

    def _differs(self, text: str, hint: Hint, expected: Value) -> str:
        if expected is None:
            return f"{text} is not None"
        if hint is Tensor:
            return f"not {self.reference(torch.equal)}({text}, {self.value(expected)})"
        as_list = hints.origin(hint) is list and isinstance(expected, tuple)
        return f"{text} != {self.value(list(expected) if as_list else expected)}"

    def _aspect_differs(self, guard: fx.Node, argument: Any, name: str, aspect: str, expected: Value) -> str | None:
        hint = self.types.of(argument)
        text = self._unwrap(argument) if hints.is_optional(hint) else self.value(argument)
        if aspect == "type" or (aspect == "value" and expected is None):  # the signature enforces the rest
            contradiction = "is not None" if expected in ("NoneType", None) else "is None"
            return f"{self.names[argument]} {contradiction}" if hints.is_optional(hint) else None
        if aspect in ("keys", "key_set"):
            keys = f"list({text}.keys())"
            return self._differs(keys if aspect == "keys" else f"sorted({keys})", list[str], expected)
        spelled = {"rank": f"{text}.dim()", "dtype": f"{text}.dtype", "length": f"len({text})", "value": text}
        if aspect not in spelled:
            raise cannot_lower(_TARGET, f"argument {name}, which is an object", guard)
        return self._differs(spelled[aspect], None, expected)

    def failure(self, error: Any, steps: Sequence[checks.Deferred]) -> str:
        """TorchScript formats fewer things than Python does, so a message keeps only its fixed text."""
        cls = getattr(builtins, error) if isinstance(error, str) else error
        base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        texts = leaves_in([step[1] if type(step) is tuple else step for step in steps[:1]])
        message = next((text for text in texts if isinstance(text, str)), cls.__name__)
        return f"raise {self.reference(base)}({message!r})"

    def declared(self, node: fx.Node) -> str:
        """Only where TorchScript cannot tell the type itself: it disagrees with Python here and there."""
        hint = self.types.of(node)
        untyped = node.target is list or node.target is dict or node.target == "tolist"
        if hint is not None and (untyped or (node.op == "get_attr" and hints.is_optional(hint))):
            return f"{self.names[node]}: {self.annotation(hint)}"
        return self.names[node]

    def expression(self, node: fx.Node) -> str:
        if (called := self.types.effects.called_module(node)) is not None:
            if isinstance(called, Region):
                raise cannot_lower(_TARGET, "control flow that is nested this deeply", node)
            self.called.add(called)
        elif (form := row_for(node, _EXPRESSIONS)) and (text := form(self, node)):
            return text
        elif node.op == "call_function":
            _require_compilable(node)
        return super().expression(node)

    def _choose(self, node: fx.Node) -> None:
        _require_one_type(self.types.of(node), node)

    def _pick(self, node: fx.Node) -> str:
        _require_one_type(self.types.of(node), node)
        options: Any = node.args[0]
        first, *others = map(self.value, options)
        index = self.value(node.args[1])
        return "".join(f"{other} if {index} == {position} else " for position, other in enumerate(others, 1)) + first

    def _sequence(self, node: fx.Node) -> str:
        items = self.value(node.args[0])
        return f"list({items})" if hints.origin(self._first_type(node)) is dict else items

    def _range(self, node: fx.Node) -> str:
        return f"list({super().expression(node)})"

    def _empty_container(self, node: fx.Node) -> str | None:
        if any(node.args) or node.kwargs:
            return None
        return "[]" if node.target is list else "{}"

    def _tuple(self, node: fx.Node) -> str | None:
        return f"list({self.value(node.args[0])})" if hints.origin(self._first_type(node)) is list else None

    def _field(self, node: fx.Node) -> str | None:
        owner = self._first_type(node)
        position = hints.field_position(owner, str(node.args[1])) if hints.origin(owner) is tuple else None
        return None if position is None else f"{self.value(node.args[0])}[{position}]"

    def _named_tuple(self, node: fx.Node) -> str | None:
        cls, contents = node.args[:2]
        if hints.is_named_tuple(cls) and isinstance(contents, (list, tuple)):
            return f"{self.value(cls)}({self.arguments(contents, {})})"
        return None

    def context(self, enter: fx.Node) -> str:
        if enter.args[0] not in _MODES:
            raise cannot_lower(_TARGET, f"the context {enter.args[0]}", enter)
        return super().context(enter)

    def unwinding(self, module: fx.GraphModule, nodes: list[fx.Node]) -> None:
        raise cannot_lower(_TARGET, "a mode that is not entered and left like a `with` block", nodes[0])

    def region(self, call: fx.Node, region: Region, prefix: str, wishes: dict[int, str]) -> list[str]:
        if isinstance(region, Try):
            raise cannot_lower(_TARGET, "`try`", call)
        if isinstance(region, Transform):
            raise cannot_lower(_TARGET, f"torch.func.{region.name}", call)
        for hint in self.types.results.get(call, ()):
            _require_one_type(hint, call)
        return super().region(call, region, prefix, wishes)

    def nested_function(self, call: fx.Node, region: Checkpoint | Transform, results: list[str]) -> None:
        """Checkpointing only saves memory, unless it is reentrant, which also decides about gradients."""
        if isinstance(region, Checkpoint) and region.options.get("use_reentrant") is not False:
            raise cannot_lower(_TARGET, "a reentrant checkpoint", call)
        body = region.graphs()["body"]
        self.bind(body, call.args)
        self.assign(results, [self.value(result) for result in self.graph(body)])

    def carried_variable(self, placeholder: fx.Node) -> str:
        hint = self.types.of(placeholder)
        is_wide = hints.is_optional(hint) or hint is hints.NUMBER  # wider than the first value's type
        return self.names[placeholder] + (f": {self.annotation(hint)}" if is_wide else "")

    def truth(self, test: Argument) -> str:
        return self.value(test) if self.types.of(test) is bool else f"bool({self._as(test, bool)})"


_GUARDS: dict[Target, Callable[..., None]] = {
    checks.guard: ScriptWriter._value_guard,
    checks.guard_argument: ScriptWriter._argument_guard,
    checks.guard_sizes: ScriptWriter._sizes_guard,
    checks.guard_shape: ScriptWriter._shape_guard,
}

_STATEMENTS: dict[Target, Callable[[ScriptWriter, fx.Node], None]] = {
    **dict.fromkeys(guards.FUNCTIONS, ScriptWriter._guards),
    checks.check_length: ScriptWriter._length_check,
    checks.check_index: ScriptWriter._index_check,
    checks.type_name: ScriptWriter._type_name,
}
"""The calls that are written as other statements than in Python source."""

_EXPRESSIONS: dict[Target, Callable[[ScriptWriter, fx.Node], str | None]] = {
    ops.choose: ScriptWriter._choose,
    ops.pick: ScriptWriter._pick,
    ops.sequence: ScriptWriter._sequence,
    ops.rebuild: ScriptWriter._named_tuple,
    range: ScriptWriter._range,
    list: ScriptWriter._empty_container,
    dict: ScriptWriter._empty_container,
    tuple: ScriptWriter._tuple,
    getattr: ScriptWriter._field,
    operator.index: lambda writer, node: f"int({writer.value(node.args[0])})",
    operator.abs: lambda writer, node: f"abs({writer.value(node.args[0])})",
    operator.truth: lambda writer, node: f"bool({writer.value(node.args[0])})",
    operator.contains: lambda writer, node: f"{writer.operand(node.args[1])} in {writer.operand(node.args[0])}",
}
"""The calls that TorchScript spells in its own way. A form gives None where Python's spelling will do."""


def _require_one_type(hint: Hint, node: fx.Node) -> None:
    """TorchScript joins tuples of one length item by item."""
    options = hints.alternatives(hints.required(hint))
    lengths = {len(fields) if (fields := hints.fields(option)) else None for option in options}
    if len(options) > 1 and (None in lengths or len(lengths) > 1):
        kinds = " or ".join(
            str(getattr(each, "__name__", "") if hints.origin(each) is None else each) for each in options
        )
        raise cannot_lower(_TARGET, f"a variable that is {kinds} depending on the path", node)


def _require_compilable(node: fx.Node) -> None:
    target: Any = node.target
    if (getattr(target, "__module__", None) or "").startswith("astfx.ir") and not calls(node, *_AS_SYNTAX):
        raise cannot_lower(_TARGET, f"a call of {target.__name__}", node)
    is_function = inspect.isroutine(target) or isinstance(target, (type, torch.jit.ScriptFunction))
    if not (is_function or operators.as_operator(target)):
        raise cannot_lower(_TARGET, f"a call of {target!r}", node)
