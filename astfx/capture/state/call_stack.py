"""Which frames of Python's stack are the model's, and which are the tracer's."""

from __future__ import annotations

import contextlib
import os
import sys
import types
from collections.abc import Iterator

import torch
from torch import fx

import astfx
from astfx.errors import Location
from astfx.rewriting import is_rewritten

PACKAGE = os.path.dirname(astfx.__file__) + os.sep
ATTEMPT_FRAME = "_run_attempt"  # the function of driver/retry.py at which searches of the stack stop
_PLUMBING = (os.path.dirname(fx.__file__) + os.sep, contextlib.__file__, torch.overrides.__file__)


def is_models(code: types.CodeType) -> bool:
    """The tracer's own work also passes through fx and contextlib. Where the model calls those, they are rewritten."""
    file = code.co_filename
    return not file.startswith(PACKAGE) and (not file.startswith(_PLUMBING) or is_rewritten(code))


def user_frames(frame: types.FrameType | None = None) -> Iterator[types.FrameType]:
    """The frames of the model's own code, innermost first, up to where the trace began."""
    frame = frame or sys._getframe(1)
    while frame is not None and frame.f_code.co_name != ATTEMPT_FRAME:
        if is_models(frame.f_code):
            yield frame
        frame = frame.f_back


def location_of(frame: types.FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno, frame.f_code.co_name)


def traceback_frames(error: BaseException) -> list[tuple[types.FrameType, int]]:
    """The frames that the error has come through so far, outermost first, each with its line."""
    frames, entry = [], error.__traceback__
    while entry is not None:
        frames.append((entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    return frames


def level_of_caller() -> int:
    """The `stacklevel` with which a warning names the line that called astfx."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        level, frame = level + 1, frame.f_back
    return level
