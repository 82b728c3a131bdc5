"""Writes a graph's `forward`.

The text looks like torch.fx's. torch's own generator is not used because it changes meaning: it
prints `-1 ** x`, lets `a += b` rebind a number that is used again, lets a parameter named `inf`
hide the constant, and makes keyword-only parameters positional.
"""

from __future__ import annotations

import builtins
import enum
import keyword
import math
import operator
import re
import sys
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.node import Argument, Target

from astfx.ir import modes, ops, replay
from astfx.ir.naming import PUBLIC_HOMES, torch_path
from astfx.torch_private.graphs import ReplaceableCodeGen

_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^",
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {getattr(operator, name): symbol for name, symbol in (_SYMBOLS | _COMPARISONS).items()}
IN_PLACE = {getattr(operator, f"i{name.rstrip('_')}"): f"{symbol}=" for name, symbol in _SYMBOLS.items()}
_PREFIX = {operator.neg: "-", operator.pos: "+", operator.invert: "~", operator.not_: "not "}
_IDENTITY = {operator.is_: "is", operator.is_not: "is not"}
DEEPEST_WITH = 16  # CPython allows 20 nested blocks


def is_name(text: str) -> bool:
    """Whether the text can be spelled as a name. Python would normalise other letters, so only ASCII counts."""
    return text.isidentifier() and text.isascii() and not keyword.iskeyword(text)


def is_in_place(node: fx.Node) -> bool:
    """Whether the node is an augmented assignment, such as `a += b`."""
    return isinstance(node.target, types.BuiltinFunctionType) and node.target in IN_PLACE


class Printer:
    """Turns nodes into statements, and collects the globals that they need."""

    def __init__(self, taken: Iterable[str], root: str = "self") -> None:
        self.root = root
        self.taken = set(taken)
        self.globals: dict[str, Any] = {}
        self._spellings: dict[int, str] = {}

    def name_of(self, node: fx.Node) -> str:
        return node.name

    def global_name(self, hint: str, value: object) -> str:
        """A name for `value` that no parameter, node or other global hides."""
        base = name = re.sub(r"\W|^(?=\d)", "_", hint, flags=re.ASCII)
        number = 0
        while name in self.taken or not is_name(name) or self.globals.get(name, value) is not value:
            number += 1
            name = f"{base}_{number}"
        self.globals[name] = value
        return name

    def reference(self, target: object) -> str:
        """An expression for a function or class."""
        if id(target) not in self._spellings:
            self._spellings[id(target)] = self._spell(target)
        return self._spellings[id(target)]

    def _spell(self, target: object) -> str:
        name = getattr(target, "__name__", type(target).__name__)
        home = getattr(target, "__module__", None) or ""
        if getattr(builtins, name, None) is target:
            return self.global_name(name, target)
        if path := torch_path(target):
            return self.global_name("torch", torch) + path.removeprefix("torch")
        home = PUBLIC_HOMES.get(home, home)
        module = sys.modules.get(home)
        if (home in ("operator", "math") or home.startswith("astfx.ir.")) and getattr(module, name, None) is target:
            return f"{self.global_name(home.rpartition('.')[2], module)}.{name}"
        if target is typing.Union or target is typing.Optional:  # TorchScript goes by the spelling
            return self.global_name(name, target)
        return self.global_name(f"{home}.{name}", target)

    def value(self, value: object) -> str:
        """An expression for an argument of a node."""
        if isinstance(value, fx.Node):
            return self.name_of(value)
        if value is None or type(value) in (int, bool, str, bytes):
            return repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f"{self.reference(float)}('{value}')"
        if value is ...:
            return "..."
        if isinstance(value, (tuple, list, dict)):
            return self._container(value)
        if isinstance(value, (slice, range)):
            return f"{self.reference(type(value))}({self.arguments((value.start, value.stop, value.step), {})})"
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)):
            return self.global_name("torch", torch) + repr(value).removeprefix("torch")
        if isinstance(value, torch.device):
            return f"{self.reference(torch.device)}({str(value)!r})"
        if type(value) is complex:
            return f"{self.reference(complex)}({self.value(value.real)}, {self.value(value.imag)})"
        if isinstance(value, enum.Enum) and is_name(str(value.name)):
            return f"{self.reference(type(value))}.{value.name}"
        return self.reference(value)

    def _container(self, value: tuple[object, ...] | list[object] | dict[object, object]) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
        items = ", ".join(map(self.value, value))
        if isinstance(value, list):
            return f"[{items}]"
        if isinstance(value, torch.Size):
            return f"{self.reference(torch.Size)}([{items}])"
        if hasattr(value, "_fields"):
            return f"{self.reference(type(value))}({items})"
        return f"({items},)" if len(value) == 1 else f"({items})"

    def operand(self, value: object) -> str:
        """A value beside an operator, where `-1 ** x` would not mean `(-1) ** x`."""
        text = self.value(value)
        return f"({text})" if text.startswith("-") else text

    def arguments(self, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
        parts = [self.value(argument) for argument in args]
        parts += [
            f"{key} = {self.value(item)}" if is_name(key) else f"**{{{key!r}: {self.value(item)}}}"
            for key, item in kwargs.items()
        ]
        return ", ".join(parts)

    def attribute(self, owner: str, name: str) -> str:
        return f"{owner}.{name}" if is_name(name) else f"{self.reference(getattr)}({owner}, {name!r})"

    def path(self, target: str) -> str:
        """An expression for the dotted target of a `get_attr` or `call_module` node."""
        text = self.root
        for part in target.split("."):
            text = self.attribute(text, part)
        return text

    def receiver(self, value: object) -> str:
        """A value before a dot, a subscript or a call."""
        return self.value(value) if isinstance(value, fx.Node) else f"({self.value(value)})"

    def annotation(self, hint: object) -> str:
        if isinstance(hint, str):
            return repr(hint)
        if hint is None or hint is type(None) or hint is ...:
            return "..." if hint is ... else "None"
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if origin in (typing.Union, types.UnionType):
            origin = typing.Union
        if origin is typing.Union and len(parts) == 2 and type(None) in parts:
            origin, parts = typing.Optional, tuple(part for part in parts if part is not type(None))
        if origin in (typing.Union, typing.Optional, tuple, list, dict) and parts:
            return f"{self.reference(origin)}[{', '.join(map(self.annotation, parts))}]"
        return self.reference(hint)

    def expression(self, node: fx.Node) -> str:
        """What a node computes. In-place operators and item assignment are statements; see `statement`."""
        target, args, kwargs = node.target, node.args, node.kwargs
        if node.op == "get_attr":
            return self.path(str(target))
        if node.op == "call_module":
            return f"{self.path(str(target))}({self.arguments(args, kwargs)})"
        if node.op == "call_method":
            return f"{self.attribute(self.receiver(args[0]), str(target))}({self.arguments(args[1:], kwargs)})"
        if target is ops.call or target is ops.call_module:
            return f"{self.receiver(args[0])}({self.arguments(args[1:], kwargs)})"
        if isinstance(target, types.BuiltinFunctionType) and not kwargs and (text := self._syntax(target, args)):
            return text
        return f"{self.reference(target)}({self.arguments(args, kwargs)})"

    def _syntax(self, target: Target, args: tuple[Argument, ...]) -> str | None:
        if len(args) == 1 and target in _PREFIX:
            return _PREFIX[target] + self.operand(args[0])
        if len(args) != 2:
            return None
        if target in _INFIX:
            return f"{self.operand(args[0])} {_INFIX[target]} {self.operand(args[1])}"
        if target in _IDENTITY and isinstance(args[0], fx.Node) and (args[1] is None or isinstance(args[1], fx.Node)):
            return f"{self.operand(args[0])} {_IDENTITY[target]} {self.operand(args[1])}"
        if target is operator.getitem:
            return f"{self.receiver(args[0])}[{self.value(args[1])}]"
        if target is getattr and isinstance(args[1], str):
            return self.attribute(self.receiver(args[0]), args[1])
        return None

    def statement(self, node: fx.Node) -> str:
        name = self.name_of(node)
        declared = name if node.type is None else f"{name} : {self.annotation(node.type)}"
        if is_in_place(node):
            left, right = map(self.value, node.args)
            return f"{declared} = {left};  {name} {IN_PLACE[node.target]} {right}"
        if node.target is operator.setitem:
            owner, key, item = node.args
            return f"{self.receiver(owner)}[{self.value(key)}] = {self.value(item)};  {name} = None"
        return f"{declared} = {self.expression(node)}"

    def context(self, enter: fx.Node) -> str:
        """The expression after `with` for a node that enters a mode."""
        kind = str(enter.args[0])
        factory = modes.MODES[kind]
        spelled = f"{self.global_name('torch', torch)}.{kind}" if vars(torch).get(kind) is factory else None
        return f"{spelled or self.reference(factory)}({self.arguments(enter.args[1:], enter.kwargs)})"

    def signature(self, placeholders: Iterable[fx.Node], annotated: bool = True) -> str:
        """What stands between the parentheses of the `def`."""
        parts, starred, defaulted = [self.root], False, False
        for node in placeholders:
            target = str(node.target)
            # Stock passes drop `meta`. A required parameter after a default can only have been keyword-only.
            by_keyword = node.meta.get("keyword_only") or (defaulted and not node.args and not target.startswith("*"))
            if by_keyword and not starred:
                parts.append("*")
            starred = starred or target.startswith("*") or bool(by_keyword)
            defaulted = defaulted or bool(node.args)
            hint = f" : {self.annotation(node.type)}" if annotated and node.type is not None else ""
            parts.append(target + hint + (f" = {self.value(node.args[0])}" if node.args else ""))
        return ", ".join(parts)


def parameter_name(placeholder: fx.Node) -> str:
    """The name that callers use, which the node's own name need not be."""
    return str(placeholder.target).lstrip("*")


def _last_uses(nodes: list[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    """For each node, the values that can be freed after it."""
    seen: set[fx.Node] = set()
    freed = {}
    for node in reversed(nodes):
        freed[node] = [used for used in node.all_input_nodes if used not in seen]
        seen.update(freed[node])
        if not node.users:
            freed[node].append(node)
    return freed


_Line = tuple[int | None, str]  # the index of the node, and the text


def _statements(nodes: list[fx.Node], printer: Printer) -> list[_Line]:
    freed, native = _last_uses(nodes), modes.are_nested(nodes, DEEPEST_WITH)
    lines: list[_Line] = []
    indent = ""
    for index, node in enumerate(nodes):
        if node.op == "placeholder":
            continue
        if node.op == "output":
            lines.append((index, f"{indent}return {printer.value(node.args[0] if node.args else None)}"))
        elif native and node.target is modes.enter_mode:
            lines.append((index, f"{indent}with {printer.context(node)}:"))
            indent += "    "
        elif native and node.target is modes.exit_mode:
            if node.prev is node.args[0]:
                lines.append((index, f"{indent}pass"))
            indent = indent[4:]
        else:
            release = "".join(f"{dead.name} = " for dead in freed[node])
            lines.append((index, indent + printer.statement(node) + (f";  {release}None" if release else "")))
    return lines if native else _unwinding(lines, printer)


def _unwinding(lines: list[_Line], printer: Printer) -> list[_Line]:
    depth = printer.global_name("depth", None)
    return [
        (None, f"{depth} = {printer.reference(modes.depth)}()"),
        (None, "try:"),
        *((index, f"    {text}") for index, text in lines),
        (None, f"except {printer.reference(BaseException)}:"),
        (None, f"    {printer.reference(modes.unwind)}({depth})"),
        (None, "    raise"),
    ]


def _handover(placeholders: list[fx.Node], printer: Printer) -> list[_Line]:
    """Tracers that would misread this code get the nodes instead. TorchScript skips the block only in this form."""
    names = ", ".join([printer.root, *(node.name for node in placeholders)])
    wanted, run = printer.reference(replay.wanted), printer.reference(replay.run)
    return [
        (None, f"if not {printer.global_name('torch', torch)}.jit.is_scripting():"),
        (None, f"    if {wanted}({names}): return {run}({names})"),
    ]


class CodeGen(ReplaceableCodeGen):
    """The code generator of astfx's graphs."""

    in_region = False  # other tracers never enter a region, so its graphs need no handover
    is_view = False  # of `apply_pass`, which needs each node's `meta` back from a pass that traces again

    def write(self, nodes: Iterable[fx.Node], root: str) -> tuple[str, dict[str, Any], dict[int, int | None]]:
        nodes = list(nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        printer = Printer([root, *(node.name for node in nodes), *map(parameter_name, placeholders)], root)
        body: list[_Line] = []
        if renamed := [node for node in placeholders if node.name != parameter_name(node)]:
            names, parameters = [node.name for node in renamed], map(parameter_name, renamed)
            body.append((None, f"{', '.join(names)} = {', '.join(parameters)}"))
        if self.is_view or (not self.in_region and replay.is_needed(nodes)):
            body += _handover(placeholders, printer)
        body += _statements(nodes, printer)
        result = nodes[-1].type if nodes and nodes[-1].op == "output" else None
        returns = "" if result is None else f" -> {printer.annotation(result)}"
        # As in torch's text, the `def` is on the fourth line.
        lines = ["", "", "", f"def forward({printer.signature(placeholders)}){returns}:"]
        lines += [f"    {text}" for _, text in body or [(None, "pass")]]
        return "\n".join(lines) + "\n", printer.globals, {line: index for line, (index, _) in enumerate(body, 1)}
