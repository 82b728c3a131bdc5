"""The exceptions that end an attempt at tracing, and the refusal that the user gets if no retry helps."""

from __future__ import annotations

import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from torch import fx

from astfx.errors import Location
from astfx.rewriting import original_code
from astfx.value import Value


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

    def __reduce__(self) -> tuple[object, ...]:
        return TraceError, (self.reason, self.location, self.cause, self.fix)


class Signal(BaseException):
    """Ends an attempt. It is no `Exception`, so the model's own handlers let it pass."""


@dataclass(eq=False)
class Retrace(Signal):
    """The plan has changed, and the trace starts again. `sites` are the lines that it now specializes."""

    reason: str = "it found something that changes what came before"
    sites: Sequence[Location] = ()


class Callee(NamedTuple):
    """A function that was running when an attempt ended: its code before rewriting, and its top-level package."""

    code: types.CodeType
    package: str

    @classmethod
    def running_in(cls, frame: types.FrameType) -> Callee:
        return cls(original_code(frame.f_code), str(frame.f_globals.get("__name__")).partition(".")[0])


@dataclass(eq=False)
class Unsupported(Signal):
    """The tracer cannot express something. The next attempt specializes `sites`, or keeps one of `callees` opaque."""

    error: TraceError
    sites: Sequence[Location] = ()
    callees: Sequence[Callee] = ()


class RunTimeError(BaseException):
    """The model raises an exception that is a graph value; None if a node has raised it already."""

    def __init__(self, value: Value) -> None:
        self.value = value


class Stopped(RuntimeError):
    """Carries the model's StopIteration out of a generator of the tracer's, which would take it for its own end."""

    def __init__(self, error: StopIteration) -> None:
        super().__init__("StopIteration is raised inside a comprehension")
        self.error = error


def raise_in_generator(error: BaseException) -> NoReturn:
    raise Stopped(error) if isinstance(error, StopIteration) else error
