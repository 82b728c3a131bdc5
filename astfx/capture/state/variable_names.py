"""Notes in a node's `meta` what the model calls its value, so that `to_source` can use the same words."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from astfx.capture.state.values import GraphValue
from astfx.ir.nodes import LATER_VARIABLES, UNPACKED, VARIABLE
from astfx.runtime.protocol import Shape, Targets
from astfx.value import Value


def note(key: str, targets: Targets, value: Value) -> None:
    """The first name stays: after `y = f(x)` and `residual = y`, the value is still known as `y`."""
    if type(targets) is str:
        if type(value) is GraphValue and (meta := value.node.meta).setdefault(key, targets) != targets:
            if key == VARIABLE and targets not in (later := meta.get(LATER_VARIABLES, ())):
                meta[LATER_VARIABLES] = (*later, targets)
    elif targets and type(value) in (tuple, list) and len(value) == len(targets):
        for target, item in zip(targets, value):
            note(key, target, item)


def note_unpacked(whole: Value, shape: Shape, items: Sequence[Value]) -> None:
    """The graph has `a, b = pair` as `pair[0]` and `pair[1]`, which do not tell that there is no third item."""
    if type(whole) is not GraphValue or "*" in shape or type(items) not in (tuple, list) or len(items) != len(shape):
        return
    for item in items:
        if type(item) is GraphValue and item.node.target is operator.getitem and item.node.args[0] is whole.node:
            item.node.meta[UNPACKED] = len(shape)
