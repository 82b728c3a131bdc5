"""Whose fault an exception is."""

from __future__ import annotations

import functools
import os
import re

from torch import fx

from astfx.capture.state import native, objects
from astfx.capture.state.call_stack import PACKAGE, traceback_frames
from astfx.capture.state.signals import RunTimeError
from astfx.capture.state.values import GraphValue
from astfx.rewriting import is_rewritten

_RUNTIME = os.path.join(PACKAGE, "runtime", "")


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
