"""What happens when the tracer cannot go on: the signals, the plan for the next attempt, and the refusal."""

from __future__ import annotations

import functools
import os
import re
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from torch import fx

import astfx
from astfx.capture.basics import native, objects
from astfx.capture.basics.values import GraphValue
from astfx.errors import Location
from astfx.rewriting import is_rewritten, original_code

PACKAGE = os.path.dirname(astfx.__file__) + os.sep
ATTEMPT_FRAME = "_run_attempt"  # the function of attempts.py at which walks over the stack stop
_RUNTIME = os.path.join(PACKAGE, "runtime", "")


class TraceError(fx.proxy.TraceError):
    """astfx cannot make a graph that is sure to compute what the model computes."""

    __module__ = "astfx"

    def __init__(self, reason: str, location: Location | None = None, cause: str = "", fix: str = "") -> None:
        super().__init__(reason)
        self.reason, self.location, self.cause, self.fix = reason, location, cause, fix

    def __str__(self) -> str:
        lines = [f"{self.location}: {self.reason}" if self.location else self.reason]
        if self.location and self.location.text:
            lines.append(f"    {self.location.text}")
        lines += [f"{label}: {text}" for label, text in (("Why", self.cause), ("Fix", self.fix)) if text]
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return TraceError, (self.reason, self.location, self.cause, self.fix)


class Signal(BaseException):
    """Ends an attempt. It is no `Exception`, so the model's own handlers let it pass."""


class Retrace(Signal):
    """The plan has changed, and the trace starts again."""


class Callee(NamedTuple):
    code: types.CodeType
    package: str

    @classmethod
    def running_in(cls, frame: types.FrameType) -> Callee:
        return cls(original_code(frame.f_code), str(frame.f_globals.get("__name__")).partition(".")[0])


@dataclass(eq=False)
class Limit(Signal):
    """The tracer cannot express something. The next attempt specializes `sites`, or keeps one of `callees` opaque."""

    error: TraceError
    sites: Sequence[Location] = ()
    callees: Sequence[Callee] = ()


class RunTimeError(BaseException):
    """The model raises an exception that is a graph value; None if a node has raised it already."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Stopped(RuntimeError):
    """Carries the model's StopIteration out of a generator of the tracer's, which would take it for its own end."""

    def __init__(self, error: StopIteration) -> None:
        super().__init__("StopIteration is raised inside a comprehension")
        self.error = error


def raise_in_generator(error: BaseException) -> NoReturn:
    raise Stopped(error) if isinstance(error, StopIteration) else error


class Note(NamedTuple):
    """A decision that `explain` reports. The kinds are staged, checked, raises, guarded, specialized and opaque."""

    kind: str
    location: Location | None
    detail: str

    def to_dict(self) -> dict[str, Any]:
        file, line, function = self.location or ("", 0, "")
        source = self.location.text if self.location else ""
        return {
            "kind": self.kind,
            "file": file,
            "line": line,
            "function": function,
            "source": source,
            "detail": self.detail,
        }


@dataclass
class Plan:
    """What earlier attempts found out. It only grows, so the attempts end."""

    state: dict[tuple[int, str], Any] = field(default_factory=dict)
    """Attributes that outlive a call, by their owner's id and their name; the value is the owner."""
    state_names: dict[int, set[str]] = field(default_factory=dict)
    """The names in `state` for each owner's id, since that is asked for every layer and object."""
    shared: dict[int, Any] = field(default_factory=dict)
    """Containers that outlive a call and that the graph changes."""
    specialized: dict[Location, str] = field(default_factory=dict)
    opaque: dict[types.CodeType, str] = field(default_factory=dict)
    variables: dict[Any, Any] = field(default_factory=dict)
    """The slots of global and closure variables that outlive a call."""
    watched: set[Location | None] = field(default_factory=set)
    """The `with` and `try` statements that cannot be run again by themselves, and whose handlers show."""
    objects_watched: set[Location | None] = field(default_factory=set)
    """Those whose handlers read containers or objects that the body assigns, which therefore move into the graph."""
    tensor_attributes: set[str] = field(default_factory=set)
    """The names of the attributes that the model gives to tensors."""
    cached: dict[tuple[int, str], Any] = field(default_factory=dict)
    """The containers that cached properties would have kept, by their owner's id and their name."""
    set_up: Any = None
    """The hooks that the model installs at its first call."""
    hooks_stay: bool = False
    no_extra_arguments: bool = False
    observes_facts: bool = False
    """Whether facts that stand-ins cannot give are taken from a run of the example."""
    ranks_change: bool = False
    """Whether the model changes a tensor's rank or sizes in place, or its `data`."""


def user_frames(frame: types.FrameType | None = None) -> Iterator[types.FrameType]:
    """The frames of the model's own code, innermost first, up to where the trace began."""
    frame = frame or sys._getframe(1)
    while frame is not None and frame.f_code.co_name != ATTEMPT_FRAME:
        if not frame.f_code.co_filename.startswith(PACKAGE):
            yield frame
        frame = frame.f_back


def location_of(frame: types.FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno, frame.f_code.co_name)


def traceback_frames(error: BaseException) -> list[tuple[types.FrameType, int]]:
    frames, entry = [], error.__traceback__
    while entry is not None:
        frames.append((entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    return frames


@functools.cache
def _stand_in_pattern() -> re.Pattern[str]:
    """How messages name a class of the tracer's. Code in C leaves no other sign of which object it rejected."""
    classes: list[type] = [GraphValue, objects.Internal]
    for cls in classes:
        classes += cls.__subclasses__()
    names = "|".join(cls.__name__ for cls in (*classes, fx.Proxy))
    return re.compile(rf"{GraphValue.__name__}|['.]({names})'|\b(not|got) \(?({names})\b")


def is_models_own(error: BaseException) -> bool:
    """Whether the model would raise this without a tracer too."""
    if isinstance(error, RunTimeError):
        return True
    if not isinstance(error, Exception) or isinstance(error, (RecursionError, fx.proxy.TraceError)):
        return False
    if any(isinstance(text, str) and _stand_in_pattern().search(text) for text in error.args):
        return False
    for frame, _ in reversed(traceback_frames(error)):
        code = frame.f_code
        if code.co_filename == native.__file__ or code.co_filename.startswith(_RUNTIME) or is_rewritten(code):
            return True
        if code.co_filename.startswith(PACKAGE):
            return False
    return True


def level_of_caller() -> int:
    """The `stacklevel` with which a warning names the line that called astfx."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        level, frame = level + 1, frame.f_back
    return level
