"""Whether a loop's first iteration is better traced by itself, before the region.

    past = None
    for _ in range(steps):
        token, past = model(token, past)

No template covers both None and a tuple of tuples, so `past` would be a value of the graph whose structure is unknown.
After one iteration it has the structure that it keeps. So the loop is traced as

    if steps > 0:
        token, past = model(token, None)
        for _ in range(1, steps): ...       # a region that carries each tensor of `past`

That costs a second copy of the body, so it is done only where a structure is at stake. A variable that starts as None
or 0 and then holds a tensor is just carried, and a list that is only appended to never settles.
"""

from __future__ import annotations

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.entries import Place
from astfx.capture.state.journal import Attribute, Change, Contents, Escaped, Variable
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue, MaybeUnbound
from astfx.value import Value


def settles_structure(trace: Trace, change: Change) -> bool:
    """Whether this change of the first iteration fills something that was left empty for it."""
    slot, before, after = change
    if isinstance(slot, Variable):
        return _takes_shape(trace, before, after)
    if not isinstance(slot, (Attribute, Contents)) or not trace.is_own(slot.owner):
        return False
    if isinstance(slot, Attribute):
        return _is_filled(trace, before, after)
    if isinstance(before, Escaped) or isinstance(after, Escaped):
        return False
    if isinstance(slot.owner, dict):
        known = dict(before)
        return any(
            _is_filled(trace, known[key], value) if key in known else type(value) is not MaybeUnbound
            for key, value in after
            if type(key) is not Place
        )
    if isinstance(slot.owner, list) and len(before) == len(after):
        return any(_is_filled(trace, *pair) for pair in zip(before, after))
    return isinstance(slot.owner, list) and not before and id(slot.owner) in trace.python.measured


def _is_filled(trace: Trace, before: Value, after: Value) -> bool:
    is_value = type(after) is GraphValue and trace.values.peek_type(after.node) is not None
    return (before is None and is_value) or _takes_shape(trace, before, after)


def _takes_shape(trace: Trace, before: Value, after: Value) -> bool:
    before, after = trace.home_of(before), trace.home_of(after)
    if type(before) in (tuple, list) and type(after) in (tuple, list) and len(before) == len(after):
        return any(_is_filled(trace, *pair) for pair in zip(before, after))
    is_structure = objects.is_plain_tuple(after) or structures.is_record(after)
    return before is None and is_structure and objects.holds_dynamic(after)
