"""Python code that the graph calls as a whole: a wrapped function, an `autograd.Function` or a leaf of the user's.

Running it on fake tensors would show one path, and make its side effects happen. So it is traced, and its graph is
analysed in place of the call. That graph has the present values of the globals and attributes that the code reads.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Hashable
from typing import Any

from torch import fx, nn
from torch.autograd.function import Function, FunctionCtx

from astfx.analysis.effects.rules import has_hooks, is_stock_layer
from astfx.analysis.operators import NO_ROW, row_of, row_of_function
from astfx.analysis.shapes.values import UNKNOWN, Abstract, Held, Record, is_known
from astfx.ir import ops
from astfx.ir.nodes import calls
from astfx.ir.regions import Region, all_graphs
from astfx.torch_private import modules

Arguments = tuple[Abstract, ...]


class Callees:
    def __init__(self) -> None:
        self._graphs: dict[Hashable, fx.GraphModule | None] = {}

    def entered(
        self, node: fx.Node, args: Arguments, kwargs: dict[str, Abstract]
    ) -> tuple[fx.GraphModule, list[Abstract]] | None:
        """The graph of what the node calls and the values of its placeholders, if it can be traced."""
        if (found := _callee(node, args)) is None:
            return None
        callee, args = found
        if callee not in self._graphs:
            self._graphs[callee] = _traced(callee)
        if (graph := self._graphs[callee]) is None:
            return None
        try:
            bound = inspect.signature(graph.forward).bind(*args, **kwargs)
        except TypeError:
            return None
        for name, parameter in bound.signature.parameters.items():
            if parameter.default is not parameter.empty and name not in bound.arguments:
                bound.arguments[name] = parameter.default if is_known(parameter.default) else UNKNOWN
        bound.apply_defaults()
        return graph, list(bound.arguments.values())


def _callee(node: fx.Node, args: Arguments) -> tuple[Hashable, Arguments] | None:
    held: Any = args[0].value if args and type(args[0]) is Held else None
    if node.op == "call_module" or node.target is ops.call_module:
        is_users = isinstance(held, nn.Module) and not is_stock_layer(held) and not isinstance(held, Region)
        return (held, args[1:]) if is_users and not has_hooks(held) and not modules.has_global_hooks() else None
    if node.target is ops.call:
        if isinstance(method := inspect.getattr_static(type(held), "__call__", None), types.FunctionType):
            return None if isinstance(held, nn.Module) else (method, args)
        return (held, args[1:]) if isinstance(held, types.FunctionType) and row_of_function(held) is NO_ROW else None
    if node.op == "call_method":
        is_apply = node.target == "apply" and isinstance(held, type) and issubclass(held, Function)
        if not is_apply or any("apply" in vars(base) for base in held.__mro__[: held.__mro__.index(Function)]):
            return None
        takes_context = held.setup_context is Function.setup_context
        return held.forward, (*[Record(FunctionCtx, None, {})] * takes_context, *args[1:])
    is_users = isinstance(node.target, types.FunctionType) and not str(node.target.__module__).startswith("astfx.")
    return (node.target, args) if is_users and row_of(node) is NO_ROW else None


def _traced(callee: Hashable) -> fx.GraphModule | None:
    import astfx.api

    if isinstance(callee, types.FunctionType):  # the tracer would keep a wrapped function itself as one call
        keyword_defaults, parts = callee.__kwdefaults__, (callee.__name__, callee.__defaults__, callee.__closure__)
        callee = types.FunctionType(callee.__code__, callee.__globals__, *parts)
        callee.__kwdefaults__ = keyword_defaults
    try:
        graph = astfx.api.symbolic_trace(callee, strict=True)  # type: ignore[arg-type]
    except Exception:  # a refusal, or the code's own error if it raises on every path
        return None
    # A graph keeps the attributes that it writes, so the caller's reads of the real ones would not see the change.
    writes = [
        node
        for part in all_graphs(graph)
        for node in part.graph.nodes
        if calls(node, ops.write_state, ops.delete_state)
    ]
    return graph if all(node.graph is graph.graph and node.args[0].op == "placeholder" for node in writes) else None  # type: ignore[union-attr]
