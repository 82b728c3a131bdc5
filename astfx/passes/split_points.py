"""`split_at_modules`: finds where the modules that a user names begin to run, and cuts there."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator

from torch import fx, nn

from astfx.errors import SplitError
from astfx.ir.containers import original_class
from astfx.ir.regions import Region, region_of
from astfx.ir.tree import fetch, prefixes
from astfx.passes.partitions import is_reference
from astfx.passes.split import Splitter

Selector = str | re.Pattern[str] | type[nn.Module]


def split_at_modules(
    module: fx.GraphModule, names: Selector | Iterable[Selector], *, tensors_only: bool = False
) -> fx.GraphModule:
    """Split so that a new piece begins where each of the named modules first runs. The first is called as the model is.

    Args:
        module: the graph, which is left as it is.
        names: qualified names, patterns such as `"model.layers.*"`, compiled regular expressions, or classes. A module
            that runs inside a branch or a loop begins its piece before that region.
        tensors_only: make pieces that can run in separate processes. Each takes the tuple of tensors that the one
            before it returns, holds its weights under the model's own names, and shares no state that changes.
    """
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"split_at_modules takes a GraphModule, not {type(module).__name__}")
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output") and not is_reference(node)]
    starts: dict[str, fx.Node] = {}
    classes: dict[str, type | str] = {}
    for node in nodes:
        for path, cls in _calls_in(node, module, module):
            classes.setdefault(path, cls)
            for prefix in prefixes(path):  # a ModuleList is never called, but it runs while one of its items does
                starts.setdefault(prefix, node)
    running = {path: classes.get(path) or _class_at(module, path) for path in starts}
    selectors = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    cuts = {starts[path] for selector in selectors for path in _selected(selector, running, module)}
    partition_of: dict[fx.Node, int] = {}
    partition = 0
    for node in nodes:
        partition += bool(partition_of) and node in cuts
        partition_of[node] = partition
    return Splitter(module, partition_of.__getitem__, tensors_only).split("submod_", first_as_model=True)


def _calls_in(node: fx.Node, owner: fx.GraphModule, root: fx.GraphModule) -> Iterator[tuple[str, type | str]]:
    """The name and class of each module that runs during the node. A plain graph's containers have lost the classes."""
    if region := region_of(node, owner):
        for body in region.graphs().values():
            for inner in body.graph.nodes:
                if inner.op not in ("placeholder", "output"):
                    yield from _calls_in(inner, body, root)
    yield from ((path, cls) for path, cls in node.meta.get("nn_module_stack", {}).values() if path)
    if called := str(node.target) if node.op == "call_module" and owner is root else node.meta.get("module"):
        yield called, _class_at(root, called)


def _class_at(root: fx.GraphModule, path: str) -> type | str:
    held = fetch(root, path)
    return original_class(held) if isinstance(held, nn.Module) else type(held)


def _selected(selector: Selector, running: dict[str, type | str], module: fx.GraphModule) -> list[str]:
    if isinstance(selector, str) and selector in running:
        return [selector]
    candidates = [path for path, cls in running.items() if not (isinstance(cls, type) and issubclass(cls, Region))]
    if isinstance(selector, str):
        found = [path for path in candidates if _matches(path, selector)]
    elif isinstance(selector, re.Pattern):
        found = list(filter(selector.fullmatch, candidates))
    elif isinstance(selector, type):
        found = [path for path in candidates if _is_a(running[path], selector)]
    else:
        raise SplitError(f"cannot split at {selector!r}: give a module's name, a pattern or a class")
    if not found:
        shown = selector.__name__ if isinstance(selector, type) else repr(selector)
        raise SplitError(f"cannot split at {shown}: {_why_not(selector, module)}")
    return found


def _matches(path: str, pattern: str) -> bool:
    """As in a shell, a wildcard stays within one part, so that `layers.*` means the layers and not all inside them."""
    parts, wanted = path.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))


def _is_a(cls: type | str, wanted: type) -> bool:
    """torch.export's graphs have each class by its name."""
    if isinstance(cls, str):
        return cls in (f"{wanted.__module__}.{wanted.__name__}", f"{wanted.__module__}.{wanted.__qualname__}")
    return issubclass(cls, wanted)


def _why_not(selector: Selector, module: fx.GraphModule) -> str:
    if not isinstance(selector, str) or any(sign in selector for sign in "*?["):
        return "no module that runs matches it"
    if not isinstance(fetch(module, selector), nn.Module):
        return "there is no such module"
    leaves = {node.target for node in module.graph.find_nodes(op="call_module")}
    if leaf := next((path for path in prefixes(selector) if path in leaves), None):
        return f"it lies inside {leaf!r}, whose call is one node; name that module"
    return "it never runs"
