"""The objects that a graph changes and that belong to the program rather than to the model.

After `LOG.append(x)` in `forward`, the graph holds the global list `LOG` as a constant. A copy of the model would
append to that same list, so a copy of the graph has to as well.
"""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.provenance import global_names
from astfx.capture.state.trace import Trace
from astfx.ir.graph import GlobalName


def shared_globals(trace: Trace, constants: Mapping[str, object]) -> dict[str, GlobalName | None]:
    """What `SHARED_GLOBALS` holds."""
    plan = trace.plan
    changed = {id(value): name for name, value in constants.items() if id(value) in (*plan.shared, *plan.state_names)}
    if not changed:
        return {}
    for each in structures.walk([item for module in trace.model.modules.values() for item in vars(module).values()]):
        changed.pop(id(each), None)  # a copy of the model has its own
    variables = list(_variables(trace))
    inside = {changed[id(each)] for each in structures.walk([value for value, _ in variables]) if id(each) in changed}
    named = {changed[id(value)]: place for value, place in variables if id(value) in changed and place}
    return {name: named.get(name) for name in sorted(inside)}


def _variables(trace: Trace) -> Iterator[tuple[object, GlobalName | None]]:
    """The values of the globals, closure variables and class attributes that the traced code may have read."""
    for function in dict.fromkeys(trace.provenance.entered):
        scope = function.__globals__
        yield from ((value, None) for value in objects.closed_over(function))
        for name in global_names(function):
            yield scope[name], (str(scope.get("__name__")), name)
            if type(scope[name]) is types.ModuleType:
                inner = vars(scope[name])
                spelled = inner.keys() & function.__code__.co_names
                yield from ((inner[each], (inner["__name__"], each)) for each in spelled)
    for cls in {base for module in trace.model.modules.values() for base in type(module).__mro__}:
        yield from ((value, (cls.__module__, f"{cls.__qualname__}.{name}")) for name, value in vars(cls).items())
