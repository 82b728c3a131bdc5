"""Whose fault an exception is, which decides what becomes of it.

The model's own error becomes a node that raises. Code that could not cope with a graph value is unsupported,
and the next attempt works around it. Anything else that comes out of astfx's own code is a bug in astfx.

The traceback tells them apart. Going outwards from where it was raised, the first frame that is astfx's or rewritten
decides. `table["missing"]` in a model raises KeyError under `native.run`, so it is the model's. The same KeyError
straight from one of the tracer's tables is a bug. A message that names `GraphValue`, as that of `struct.pack("f", x)`
may, makes it unsupported wherever it came from.
"""

from __future__ import annotations

import functools
import os
import re

from torch import fx

from astfx import structures
from astfx.capture.state import native, values
from astfx.capture.state.call_stack import PACKAGE, traceback_frames
from astfx.capture.state.signals import RunTimeError
from astfx.capture.state.values import GraphValue
from astfx.errors import Location
from astfx.rewriting import is_rewritten

_RUNTIME = os.path.join(PACKAGE, "runtime", "")


@functools.cache
def _stand_in_pattern() -> re.Pattern[str]:
    """How messages name a class of the tracer's. Code in C leaves no other sign of which object it rejected."""
    classes: list[type] = [GraphValue, structures.Internal]
    for cls in classes:
        classes += cls.__subclasses__()
    names = "|".join(cls.__name__ for cls in (*classes, fx.Proxy))
    return re.compile(rf"{GraphValue.__name__}|['.]({names})'|\b(not|got) \(?({names})\b")


def is_models_own(error: BaseException) -> bool:
    """Whether the model would raise this without a tracer too."""
    if isinstance(error, RunTimeError):
        return True
    return isinstance(error, Exception) and not _is_about_tracing(error) and _raiser_in_astfx(error) is None


def is_bug(error: BaseException) -> bool:
    """Whether astfx's own code has failed."""
    return isinstance(error, Exception) and not _is_about_tracing(error) and _raiser_in_astfx(error) is not None


def _is_about_tracing(error: Exception) -> bool:
    if isinstance(error, (RecursionError, fx.proxy.TraceError)):  # rewritten code takes more frames than plain code
        return True
    if isinstance(error, AttributeError) and error.obj is not None:  # a user's class may be named like one of ours
        if not issubclass(type(error.obj), (fx.Proxy, structures.Internal, type)) and type(error.name) is str:
            return False
    if any(isinstance(text, str) and _stand_in_pattern().search(text) for text in error.args):
        return True
    place = _raiser_in_astfx(error)
    return place is not None and place.file == values.__file__  # a graph value has turned down a protocol


def _raiser_in_astfx(error: BaseException) -> Location | None:
    """The line of astfx that raised the error or called the library that did. None if it ran for the model."""
    for frame, line in reversed(traceback_frames(error)):
        code = frame.f_code
        if code.co_filename == native.__file__ or code.co_filename.startswith(_RUNTIME) or is_rewritten(code):
            return None
        if code.co_filename.startswith(PACKAGE):
            return Location(code.co_filename, line, code.co_name)
    return None


class InternalError(RuntimeError):
    """A bug in astfx, when the environment variable ASTFX_FATAL_BUGS asks that none be worked around."""


def describe_bug(error: BaseException) -> str:
    """What to tell the user about a bug. Raises InternalError instead where bugs are fatal, as in astfx's tests."""
    place = _raiser_in_astfx(error)
    where = f" at astfx/{place.file.removeprefix(PACKAGE)}:{place.line}" if place else ""
    text = f"a bug in astfx, not a limit of the model ({type(error).__name__}{where}: {error})"
    if os.environ.get("ASTFX_FATAL_BUGS"):
        raise InternalError(text) from error
    return text
