"""The `stack_trace` of nodes."""

from __future__ import annotations

import linecache
import sys
import types

from astfx.capture.state.call_stack import PACKAGE, is_models


class StackTraces:
    def __init__(self) -> None:
        self.callers: tuple[types.FrameType | None, str] = (None, "")
        """A frame on the stack, and the stack trace of all outside it."""
        self._lines: dict[tuple[int, int], tuple[str, types.CodeType]] = {}

    def current(self) -> str:
        """The lines of the model's code that are running, outermost first."""
        (stop, outer), text, lines = self.callers, "", self._lines
        frame: types.FrameType | None = sys._getframe(2)
        while frame is not stop and frame is not None:
            code = frame.f_code
            if not code.co_filename.startswith(PACKAGE) and is_models(code):  # the first test saves most calls
                key = (id(code), frame.f_lasti)
                if key not in lines:
                    file, line = code.co_filename, frame.f_lineno or code.co_firstlineno
                    source = linecache.getline(file, line).strip()
                    lines[key] = (f'  File "{file}", line {line}, in {code.co_name}\n    {source}\n', code)
                text = lines[key][0] + text
            frame = frame.f_back
        return outer + text
