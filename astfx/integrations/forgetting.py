"""Takes out of a foreign tracer's tables the nodes that did not end up in its graph.

Its hooks see each node as it is made. Some of those then move into a region, and some turn out not to be needed.
"""

from __future__ import annotations

from torch import fx

from astfx.value import Value


def keep_only(tracer: fx.Tracer, traced: fx.Graph, final: fx.Graph) -> None:
    """`final` is `traced`, or a simplified copy whose nodes then take the places of those with their names."""
    by_name = {node.name: node for node in final.nodes}
    current = {node: by_name[node.name] for node in traced.nodes if node.name in by_name}
    # By identity, which tells a node's name from a module's path that is spelled the same.
    lost_names = {id(name): name for name in tracer.node_name_to_scope if name not in by_name}

    def is_kept(entry: Value) -> bool:
        if type(entry) is tuple:
            return all(map(is_kept, entry))
        node = entry.node if type(entry) is not fx.proxy.Attribute and issubclass(type(entry), fx.Proxy) else entry
        return node in current or node.graph is not traced if type(node) is fx.Node else id(entry) not in lost_names

    def renewed(entry: Value) -> Value:
        if type(entry) is tuple:
            return tuple(map(renewed, entry))
        return current.get(entry, entry) if type(entry) is fx.Node else entry

    for table in vars(tracer).values():
        if isinstance(table, (dict, list, set)):
            entries = list(map(renewed, filter(is_kept, table.items() if isinstance(table, dict) else table)))
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(entries)
    for name in by_name:
        tracer.node_name_to_scope.setdefault(name, ("", type(tracer.root)))
