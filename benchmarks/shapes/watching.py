"""Runs a graph node by node, regions included, and holds each value against the node's note."""

from __future__ import annotations

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch import fx

from astfx import structures
from astfx.analysis.execution import run_node, with_values
from astfx.ir import modes
from astfx.ir.regions import While, region_of
from astfx.ir.tree import fetch


class Watcher:
    """Call it in place of the graph. A symbol takes its value where it first stands alone, and has to keep it."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.false: list[str] = []
        self.missing: list[fx.Node] = []
        """The nodes that gave a tensor and have no note."""
        self._symbols: dict[sympy.Symbol, int] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self.module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        self._symbols, depth = {}, modes.depth()
        try:
            return self._run(self.module, None, *bound.arguments.values())
        finally:
            modes.unwind(depth)

    def _run(self, module: fx.GraphModule, before_loop: dict[sympy.Symbol, int] | None, *operands: Any) -> Any:
        if before_loop is not None:  # the symbols of a loop's body mean something else in each iteration
            self._symbols = dict(before_loop)
        given, values, unread = iter(operands), {}, set()
        for node in module.graph.nodes:
            args, kwargs = with_values((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if region := region_of(node, module):
                known = dict(self._symbols) if isinstance(region, While) else None
                watched: Any = {
                    name: SimpleNamespace(forward=functools.partial(self._run, graph, known))
                    for name, graph in region.graphs().items()
                }
                value = region.with_graphs(watched).forward(*args)
            else:
                attribute = functools.partial(fetch, module)
                value = next(given) if node.op == "placeholder" else run_node(node, args, kwargs, attribute)
            values[node] = value
            # A container may be built of a variable that has no value on this path, and is then not read either.
            may_be_unread = _hands_on(node, module) or not unread.isdisjoint(node.all_input_nodes)
            if may_be_unread and any(leaf is None for leaf in structures.leaves(value)):
                unread.add(node)
            if "val" not in node.meta:
                self.missing += [node] * isinstance(value, torch.Tensor)
            elif not self._fits(node.meta["val"], value, may_be_unread):
                self.false.append(f"{node.format_node()} is noted as {node.meta['val']}, but is {_shown(value)}")

    def _fits(self, note: Any, value: Any, may_be_unread: bool) -> bool:
        if may_be_unread and (value is None or note is None):
            return True
        if isinstance(note, torch.Tensor):
            is_alike = isinstance(value, torch.Tensor) and (note.dtype, note.device) == (value.dtype, value.device)
            return is_alike and self._fits(note.shape, value.shape, False)
        if isinstance(note, (torch.SymInt, torch.SymBool)):
            if not isinstance(value, int) or isinstance(value, bool) != isinstance(note, torch.SymBool):
                return False
            expression = note.node.expr
            if expression.is_Symbol:
                allowed = note.node.shape_env.var_to_range[expression]
                return self._symbols.setdefault(expression, sympy.Integer(value)) == value and value in allowed
            found = expression.xreplace(self._symbols)
            return bool(found.free_symbols) or found == sympy.sympify(value)
        if isinstance(note, torch.SymFloat):
            return isinstance(value, float)
        if isinstance(note, (tuple, list, dict)):
            if type(note) is not type(value) or len(note) != len(value):
                return False
            keys = note.keys() if isinstance(note, dict) else range(len(note))
            return all(self._fits(note[key], value[key], may_be_unread) for key in keys)
        if isinstance(note, (bool, int, float, str, type(None), torch.dtype, torch.device)):
            return type(note) is type(value) and (note == value or note != note)
        return type(note) is type(value)


def _hands_on(node: fx.Node, module: fx.GraphModule) -> bool:
    """A region gives None for a variable that has no value on the path taken, and nothing computes with that."""
    source = node.args[0] if node.op == "call_function" and node.args else node
    is_inner = node.op == "placeholder" and getattr(node.graph._codegen, "in_region", False)
    return is_inner or (isinstance(source, fx.Node) and region_of(source, module) is not None)


def _shown(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return f"{type(value).__name__}({', '.join(map(_shown, value))})"
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
