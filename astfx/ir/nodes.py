"""Small questions about one node: what it calls, what its arguments hold, and which line it came from."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import fx
from torch.fx.node import Argument

T = TypeVar("T")

_BINARY = "add sub mul matmul truediv floordiv mod pow lshift rshift and_ or_ xor".split()
PURE_FORMS: dict[Any, Callable[..., Any]] = {
    getattr(operator, "i" + name.rstrip("_")): getattr(operator, name) for name in _BINARY
}
"""For the function of each augmented assignment, such as `operator.iadd`, that of the plain operator."""

VARIABLE = "variable"
"""The key in `meta` for the first variable that the model assigned the node's value to."""

LATER_VARIABLES = "later_variables"
"""The key in `meta` for the other variables that it was assigned to, such as `residual` after `residual = x`."""

PARAMETER = "parameter"
"""The key in `meta` for the first parameter through which one of the model's functions got the node's value."""

UNPACKED = "unpacked"
"""The key in `meta` of a `getitem` that comes from `a, b = pair`. It has the number of targets."""

RESULT_OF = "result_of"
"""The key in `meta` for the calls of modules that return the node's value.

It maps the key of each in `nn_module_stack` to the value's position among that call's results.
"""

_LAST_FRAME = re.compile(
    r'File "(?P<file>[^\n]*)", line (?P<line>\d+), in (?P<function>[^\n]*)\n(?P<text>[^\n]*)[\s~^]*\Z'
)


def calls(node: fx.Node, *functions: object) -> bool:
    """Whether the node calls one of these. A target may be any of the user's objects, so `==` is no safe test."""
    return any(node.target is function for function in functions)


def calls_operator(node: fx.Node) -> bool:
    """Whether the node calls a function of Python's `operator` module."""
    return getattr(node.target, "__module__", None) == operator.add.__module__


def is_hashable(target: object) -> bool:
    """Whether the target can be looked up in a table. A callable object of the user's may be unhashable."""
    return type(target).__hash__ is not None


def row_for(node: fx.Node, table: Mapping[Any, T]) -> T | None:
    """What the table has for the node's target, if anything."""
    return table.get(node.target) if is_hashable(node.target) else None


def first_argument(node: fx.Node) -> Argument:
    """The call's first argument, whether it is given by position or by keyword, or None if it has none."""
    return node.args[0] if node.args else next(iter(node.kwargs.values()), None)


def leaves_in(*arguments: Argument) -> list[Any]:
    """All that stands in these tuples, lists, dicts and slices, in order."""
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return found


def nodes_in(*arguments: Argument) -> tuple[fx.Node, ...]:
    """The nodes in these arguments, each as often as it occurs."""
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)
    return tuple(found)


def replace_by_value(node: fx.Node, value: Argument) -> None:
    """Erase the node, and give its users a literal in its place."""
    for user in list(node.users):
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda each: value if each is node else each)
    node.graph.erase_node(node)


def last_frame(node: fx.Node) -> re.Match[str] | None:
    """The `file`, `line` and `text` of the user's source that a node came from."""
    trace = node.meta.get("stack_trace") or ""
    return _LAST_FRAME.search(trace, max(trace.rfind('File "'), 0))


class ModuleCall(NamedTuple):
    key: str  # tells two calls of one module apart
    path: str
    class_name: str


def module_calls(node: fx.Node) -> list[ModuleCall]:
    """The calls of the model's modules around the node, outermost first. A leaf's own call is the node itself."""
    stack = node.meta.get("nn_module_stack") or {}
    found = [ModuleCall(key, path, str(getattr(cls, "__name__", cls))) for key, (path, cls) in stack.items() if path]
    called = node.target if node.op == "call_module" else node.meta.get("module")
    return found[:-1] if found and found[-1].path == called else found


def describe(node: fx.Node) -> str:
    """How a message names the node to the user."""
    frame = last_frame(node)
    return f"`{node.name}`" + (f" ({frame['file']}:{frame['line']}: {frame['text'].strip()})" if frame else "")
