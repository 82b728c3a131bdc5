"""What can be done with a call. `policy` chooses, and `dispatch` carries it out."""

from __future__ import annotations

import enum
from typing import NamedTuple

from astfx.value import Value


class Decision(enum.Enum):
    AS_IS = "call it from the caller's own frame"
    REDIRECT = "call something else in its place"
    UNBIND = "call the method's function, with its owner first"
    ENTER = "rewrite it and trace its body"
    ENTER_IF_NEEDED = "run it on plain values, and enter it on any others"
    CONSTRUCT = "make an instance and trace its constructor"
    ALLOCATE = "make an instance"
    MODULE = "trace its hooks and its forward, or record it as a leaf"
    BY_RULE = "follow the rule that is registered for it"

    RECORD = "one node, whatever the arguments"
    RECORD_METHOD = "one node that calls a method of a tensor"
    RECORD_APPLY = "one node that keeps a custom backward"
    RECORD_DRAW = "one node that draws anew on each call"
    RECORD_OUTPUT = "one node that writes on each call"
    READ_SETTING = "one node, which a test may fold under a guard"
    CHANGE_SETTING = "one node, after which the settings are known only when the graph runs"
    COLLECTIVE = "one node, and the lists that it fills live in the graph"
    RECORD_ON_OBJECT = "one node that calls a method of this very object"
    UNSUPPORTED = "give up on the function that calls it"
    UNSEEN = "one node for Python that is not traced"
    CALL_VALUE = "call whatever the value is when the graph runs"

    BY_ARGUMENTS = "run it on plain values, and record it on any others"
    AT_TRACE_TIME = "run it now, whatever the arguments"
    REPORT = "log it now, or not at all"
    HOLD = "run it: it only keeps its arguments"
    MEMOIZED = "use its cache for plain values, and enter its function for any others"
    PARTIAL = "call its function, with its arguments added"
    GETTER = "read the items or attributes that it names"
    CONTEXT_VARIABLE = "read or set a copy of the variable"
    C_METHOD = "do what the method does, with the change journaled or recorded"


class Ruling(NamedTuple):
    decision: Decision
    reason: str
    operands: tuple[Value, ...] = ()
    """What the decision is about, where that is not the callee itself."""
