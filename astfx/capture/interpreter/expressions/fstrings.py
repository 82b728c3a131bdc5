"""f-strings. One with a graph value in it becomes a node that formats."""

from __future__ import annotations

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.interpreter.control import forks
from astfx.capture.state import native, objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import Choice
from astfx.ir import ops
from astfx.runtime import plain
from astfx.structures import LITERALS
from astfx.value import Value


class Field:
    """One `{...}` of an f-string that only the graph can fill in."""

    def __init__(self, template: str, *values: Value) -> None:
        self.template, self.values = template, values


def field(trace: Trace, value: Value, conversion: str, spec: Value) -> Value:
    value = trace.resolve(value)
    if not trace.depends_on_graph((value, spec)):
        if type(value) in LITERALS:
            return native.run(format, plain.CONVERSIONS[conversion](value), spec)
        with trace.paused():
            return native.run(format, native.run(plain.CONVERSIONS[conversion], value), spec)
    start = "{!" + conversion if conversion else "{"
    return Field(start + "}", value) if type(spec) is str and not spec else Field(start + ":{}}", value, spec)


def join(trace: Trace, parts: tuple[Value, ...]) -> Value:
    fields = [part for part in parts if type(part) is Field]
    if not fields:
        return "".join(parts)
    values = [value for part in fields for value in part.values]
    choice = next(
        (each for each in values if type(each) is Choice and all(map(structures.is_atom, each.options))), None
    )
    if choice is not None:  # the text may be a key or a name next
        return forks.over_options(trace, choice, lambda option: join(trace, _with(parts, choice, option)))
    template = "".join(
        part.template if type(part) is Field else part.replace("{", "{{").replace("}", "}}") for part in parts
    )
    return lifting.removable_call(trace, ops.text, template, *values)


def _with(parts: tuple[Value, ...], choice: Choice, option: Value) -> tuple[Value, ...]:
    def filled(part: Field) -> Value:
        values = [option if value is choice else value for value in part.values]
        return Field(part.template, *values) if objects.holds_dynamic(values) else part.template.format(*values)

    return tuple(filled(part) if type(part) is Field else part for part in parts)
