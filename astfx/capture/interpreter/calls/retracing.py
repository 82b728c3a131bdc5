"""Tracing a GraphModule. Its code is traced like any other, and the new nodes then inherit from the old ones."""

from __future__ import annotations

import re
from collections.abc import Callable

from torch import fx

from astfx.capture.state.trace import Trace
from astfx.ir import scopes
from astfx.torch_private import graphs
from astfx.torch_private.entry_points import node_position
from astfx.value import Value


def with_scopes(trace: Trace, module: fx.GraphModule, call: Callable[[], Value]) -> Value:
    """Make the call, and give each node that it adds the module scopes of the node on whose line it was made."""
    node, depth = graphs.last_node(trace.graph), len(trace.tracer.module_stack)
    result = call()
    path, code = trace.model.paths.get(id(module)), getattr(module.forward, "__code__", None)
    if path is None or code is None:
        return result
    prefix, old = path and f"{path}.", list(module.graph.nodes)
    frame = re.compile(rf'File "{re.escape(code.co_filename)}", line (\d+),')
    while (node := node.next).op != "root":
        line = frame.search(node.meta.get("stack_trace", ""))
        if line and (position := node_position(module, int(line[1]))) is not None:
            stack = list(node.meta.get("nn_module_stack", {}).items())
            if inherited := scopes.scopes_of(old[position], prefix, with_own=False):
                node.meta["nn_module_stack"] = {**dict(stack[:depth]), **inherited, **dict(stack[depth:])}
            if node.op == old[position].op and (node.op == "call_module" or node.target == old[position].target):
                scopes.copy_results(old[position], node, prefix)
    return result
