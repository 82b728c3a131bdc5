"""What an `lru_cache` function returns for a graph value, when the model goes on to change it in place.

    counts = zeros_for(x.shape[0])      # the function is entered, so the graph computes a new tensor on each call
    counts += 1                         # but in the model, this changes the tensor in the cache

Such a function has to stay an opaque call, which uses the real cache.
"""

from __future__ import annotations

import types
from collections.abc import Iterable

from torch import fx

from astfx import structures
from astfx.analysis.abstract import PLAIN
from astfx.analysis.effects import Effects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue
from astfx.value import Value


def note(trace: Trace, code: types.CodeType, result: Value, computed: Iterable[fx.Node]) -> None:
    """Call when the function has returned. `computed` has the nodes that its body has added."""
    own = set(computed)
    for each in structures.walk(result):
        if type(each) is GraphValue and each.node in own:
            trace.python.cached_nodes[each.node] = code
        elif structures.is_container(each) and not trace.provenance.is_outside(each):
            trace.python.cached_containers[id(each)] = code, each


def note_change(trace: Trace, container: object) -> None:
    """Call when the model changes a container while it is still plain."""
    if id(container) in trace.python.cached_containers:
        _keep_opaque(trace, trace.python.cached_containers[id(container)][0])


def plan_changed(trace: Trace) -> None:
    """Call at the end of an attempt, for the changes that nodes make."""
    results = dict(trace.python.cached_nodes)
    for key, (code, _) in trace.python.cached_containers.items():
        if type(home := trace.homes.get(key)) is GraphValue:
            results[home.node] = code
    for node, code in results.items():
        if _is_written(trace, node):
            _keep_opaque(trace, code)


def _keep_opaque(trace: Trace, code: types.CodeType) -> None:
    if code not in trace.plan.opaque:
        trace.plan.opaque[code] = "the model changes its result in place, which its cache then keeps"
        trace.is_outdated = True


def _is_written(trace: Trace, node: fx.Node) -> bool:
    """Whether a node writes to this one's value, or to a view of it."""
    effects, views = Effects(trace.model.root), [node]
    with trace.paused():
        for view in views:
            for user in view.users if trace.values.peek_type(view) not in PLAIN else ():
                if view in effects.of(user).writes:
                    return True
                if user.args and user.args[0] is view and not effects.is_fresh(user):
                    views.append(user)
    return False
