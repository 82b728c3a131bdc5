"""What `torch.jit.script` compiles in a graph's place: a plain module with native control flow."""

from __future__ import annotations

import builtins
import inspect
import operator
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from astfx.errors import GuardError
from astfx.ir import checks, ops
from astfx.ir.codegen import IN_PLACE, is_name, parameter_name
from astfx.ir.graph import holder_of
from astfx.ir.lowering.refusing import cannot_lower
from astfx.ir.lowering.source import SourceWriter
from astfx.ir.lowering.truth import with_plain_tests
from astfx.ir.regions import Checkpoint, Region, Transform, Try, all_graphs
from astfx.ir.root import ROOT_ATTRIBUTE, root_module
from astfx.ir.types import Types, hints
from astfx.ir.types import rules as type_rules
from astfx.torch_private import graphs, modules, operators

_TARGET = "TorchScript"
_MODES = ("no_grad", "autocast", "record_function")
_AS_SYNTAX = (ops.choose, ops.text, ops.read_state, ops.call, ops.call_module)
_TAKE_NONE = (operator.is_, operator.is_not, isinstance, print, ops.choose, ops.pick, ops.write_state, ops.text, str)
_OTHER_ROOT = "_astfx_state"
_NUMBER = object()  # TorchScript knows the name `number` as long as it stands for no class


def lower_for_script(module: fx.GraphModule) -> nn.Module:
    types = Types(module)
    plain = with_plain_tests(module, types)
    writer = _ScriptWriter(plain, types if plain is module else Types(plain))
    writer.original = module
    source = writer.function()
    name = type(module).__name__ if is_name(type(module).__name__) else "GraphModule"
    forward = graphs.compile_function(source, {**writer.globals, "__name__": __name__})
    lowered: nn.Module = object.__new__(type(name, (nn.Module,), {"forward": forward, "__module__": __name__}))
    vars(lowered).update(vars(_only_state(module, writer.called, {})))
    if writer.other_root is not None:
        modules.children(lowered)[_OTHER_ROOT] = _only_state(writer.other_root, writer.called, {})
    return lowered


def _only_state(module: nn.Module, called: set[nn.Module], made: dict[nn.Module, nn.Module]) -> nn.Module:
    """TorchScript compiles every child, so those that the graph never calls become plain holders of their tensors."""
    if module not in made:
        holder = made[module] = holder_of(module)
        vars(holder).pop(ROOT_ATTRIBUTE, None)
        if len(made) > 1:
            modules.keep_forward_hooks(holder, lambda hook: False)
        table = modules.children(holder)
        for name, child in list(table.items()):
            if isinstance(child, Region):
                del table[name]
            elif child is not None and child not in called:
                table[name] = _only_state(child, called, made)
    return made[module]


class _ScriptWriter(SourceWriter):
    def __init__(self, module: fx.GraphModule, types: Types) -> None:
        super().__init__(module)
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

    def annotation(self, hint: Any) -> str:
        if hint is hints.NUMBER:
            return self.global_name("number", _NUMBER)
        return "tuple[()]" if hint == tuple[()] else super().annotation(list[int] if hint is range else hint)

    def finish(self, result: Any) -> None:
        self.emit(f"return {self._as(result, hints.normal(self.module.graph.output_node().type))}")

    def _as(self, value: Any, wanted: Any) -> str:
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
        if not optional or any(node.target is each for each in (*_TAKE_NONE, checks.guard, checks.guard_argument)):
            return {}
        layer = self.types.effects.called_module(node)
        callee, skipped = (node.target, 0) if layer is None else (layer.forward, int(node.op != "call_module"))
        arguments: list[tuple[int | str, Any]] = [*enumerate(node.args[skipped:]), *node.kwargs.items()]
        for position, value in arguments:
            if isinstance(value, fx.Node) and value in optional and type_rules.accepts_none(callee, position):
                optional[value] = False
        return optional

    def node(self, node: fx.Node) -> None:
        target, args = node.target, node.args
        self._unwrapped = self._needs_value(node)
        if target is checks.guard:
            self._guard(self._differs(self.value(args[0]), self.types.of(args[0]), args[1]), str(args[2]))
        elif target is checks.guard_argument:
            for aspect, expected in node.kwargs.items():
                self._guard(self._aspect_differs(node, aspect, expected), f"the {aspect} of argument {args[1]}")
        elif target is checks.check_length:
            at_least = node.kwargs.get("at_least") or args[2:] == (True,)
            with self.block(f"if len({self.value(args[0])}) {'<' if at_least else '!='} {args[1]}"):
                self.emit("raise ValueError('wrong number of values to unpack')")
        elif target is checks.check_index:
            self.names[node], index = self.variable(node.name), f"int({self.value(args[0])})"
            self.emit(f"{self.names[node]} = list(range({args[1]}))[{index}]")
        elif target is checks.type_name:
            self.names[node] = repr(_type_name(hints.required(self.types.of(args[0]))))
        elif self.is_statement(node) and target in IN_PLACE and hints.required(self.types.of(args[0])) in hints.NUMBERS:
            self.names[node] = self.variable(node.name)
            self.emit(f"{self.names[node]} = {self.operand(args[0])} {IN_PLACE[target][:-1]} {self.operand(args[1])}")
        else:
            super().node(node)
        self._unwrapped = {}

    def _is_spelled_in_place(self, node: fx.Node, module: fx.GraphModule) -> bool:
        if node.target is root_module and (owner := self.types.effects.static(node)) is not self.original:
            self.names[node], self.modules[node], self.other_root = f"self.{_OTHER_ROOT}", owner, owner
            return True
        self._unwrapped = self._needs_value(node)
        spelled = super()._is_spelled_in_place(node, module)
        self._unwrapped = {}
        return spelled

    def _guard(self, differs: str | None, what: str) -> None:
        if differs is not None:
            with self.block(f"if {differs}"):
                message = f"{what} is not what it was while tracing; trace again for this case"
                self.emit(f"raise {self.reference(GuardError)}({message!r})")

    def _differs(self, text: str, hint: Any, expected: Any) -> str:
        if expected is None:
            return f"{text} is not None"
        if hint is Tensor:
            return f"not {self.reference(torch.equal)}({text}, {self.value(expected)})"
        as_list = hints.origin(hint) is list and isinstance(expected, tuple)
        return f"{text} != {self.value(list(expected) if as_list else expected)}"

    def _aspect_differs(self, guard: fx.Node, aspect: str, expected: Any) -> str | None:
        argument: Any = guard.args[0]
        hint = self.types.of(argument)
        text = self._unwrap(argument) if hints.is_optional(hint) else self.names[argument]
        if aspect == "type" or (aspect == "value" and expected is None):  # the signature enforces the rest
            absent = expected in ("NoneType", None)
            return f"{self.names[argument]} is {'not ' * absent}None" if hints.is_optional(hint) else None
        if aspect in ("keys", "key_set"):
            keys = f"list({text}.keys())"
            return self._differs(keys if aspect == "keys" else f"sorted({keys})", list[str], expected)
        spelled = {"rank": f"{text}.dim()", "dtype": f"{text}.dtype", "length": f"len({text})", "value": text}
        if aspect not in spelled:
            raise cannot_lower(_TARGET, f"argument {guard.args[1]}, which is an object", guard)
        return self._differs(spelled[aspect], None, expected)

    def failure(self, error: Any, steps: Sequence[Any]) -> str:
        """TorchScript formats fewer things than Python does, so a message keeps only its fixed text."""
        cls = getattr(builtins, error) if isinstance(error, str) else error
        base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        texts: list[Any] = []
        fx.node.map_aggregate([step[1] if type(step) is tuple else step for step in steps[:1]], texts.append)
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
        target, args = node.target, node.args
        first = hints.required(self.types.of(args[0])) if args else None
        if (called := self.types.effects.called_module(node)) is not None:
            if isinstance(called, Region):
                raise cannot_lower(_TARGET, "control flow that is nested this deeply", node)
            self.called.add(called)
        elif target is ops.choose or target is ops.pick:
            _require_one_type(self.types.of(node), node)
            if target is ops.pick:
                options: Any = args[0]
                later = (
                    f"{self.value(each)} if {self.value(args[1])} == {at} else "
                    for at, each in enumerate(options)
                    if at
                )
                return "".join(later) + self.value(options[0])
        elif target is ops.sequence:
            return f"list({self.value(args[0])})" if hints.origin(first) is dict else self.value(args[0])
        elif target is range:
            return f"list({super().expression(node)})"
        elif (target is list or target is dict) and not any(args) and not node.kwargs:
            return "[]" if target is list else "{}"
        elif target is tuple and hints.origin(first) is list:
            return f"list({self.value(args[0])})"
        elif target is operator.index or target is operator.truth:
            return f"{'int' if target is operator.index else 'bool'}({self.value(args[0])})"
        elif target is operator.contains:
            return f"{self.operand(args[1])} in {self.operand(args[0])}"
        elif target is getattr and hints.origin(first) is tuple:
            if (position := hints.field_position(first, str(args[1]))) is not None:
                return f"{self.value(args[0])}[{position}]"
        elif target is ops.rebuild and hints.is_named_tuple(args[0]) and isinstance(args[1], (list, tuple)):
            return f"{self.value(args[0])}({self.arguments(args[1], {})})"
        elif (getattr(target, "__module__", None) or "").startswith("astfx.ir") and target not in _AS_SYNTAX:
            raise cannot_lower(_TARGET, f"a call of {target.__name__}", node)  # type: ignore[union-attr]
        elif node.op == "call_function" and not _is_compilable(target):
            raise cannot_lower(_TARGET, f"a call of {target!r}", node)
        return super().expression(node)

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

    def nested_function(self, call: fx.Node, region: Any, results: list[str]) -> None:
        """Checkpointing only saves memory, unless it is reentrant, which also decides about gradients."""
        if isinstance(region, Checkpoint) and region.options.get("use_reentrant") is not False:
            raise cannot_lower(_TARGET, "a reentrant checkpoint", call)
        body = region.graphs()["body"]
        self.bind(body, call.args)
        self._assign(results, [self.value(result) for result in self.graph(body)])

    def carried_variable(self, placeholder: fx.Node) -> str:
        hint = self.types.of(placeholder)
        is_wide = hints.is_optional(hint) or hint is hints.NUMBER  # wider than the first value's type
        return self.names[placeholder] + (f": {self.annotation(hint)}" if is_wide else "")

    def truth(self, test: Any) -> str:
        return self.value(test) if self.types.of(test) is bool else f"bool({self._as(test, bool)})"


def _require_one_type(hint: Any, node: fx.Node) -> None:
    """TorchScript joins tuples of one length item by item."""
    options = hints.alternatives(hints.required(hint))
    lengths = {len(fields) if (fields := hints.fields(option)) else None for option in options}
    if len(options) > 1 and (None in lengths or len(lengths) > 1):
        kinds = " or ".join(
            str(getattr(each, "__name__", "") if hints.origin(each) is None else each) for each in options
        )
        raise cannot_lower(_TARGET, f"a variable that is {kinds} depending on the path", node)


def _is_compilable(target: Any) -> bool:
    return (
        inspect.isroutine(target)
        or isinstance(target, (type, torch.jit.ScriptFunction))
        or bool(operators.as_operator(target))
    )


def _type_name(hint: Any) -> str:
    return getattr(hints.origin(hint) or hint, "__name__", "unknown")
