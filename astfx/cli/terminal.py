"""What the commands show to a person: errors and colour."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import TextIO

_COLOURS = {
    "error": "1;31",
    "refused": "1;31",
    "raises": "31",
    "warning": "33",
    "specialized": "33",
    "opaque": "33",
    "differs": "33",
    "staged": "32",
    "checked": "36",
    "guarded": "36",
    "shape": "34",
    "place": "1",
}
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class CommandError(Exception):
    """Ends a command with a message and no traceback. Status 2 is a mistake in the call, and 1 any other failure."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


def wants_colour(stream: TextIO) -> bool:
    """Only a terminal does, and not if the user has switched colour off."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def painter(stream: TextIO) -> Callable[[str, str], str]:
    """Colours a text by its role if the stream is a terminal that wants colour."""
    wanted = wants_colour(stream)
    return lambda role, text: f"\x1b[{_COLOURS[role]}m{text}\x1b[0m" if wanted and role in _COLOURS else text


def one_line(error: BaseException) -> str:
    """An error of the user's code, with the last place in that code that it passed."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, "<")) and not _is_plumbing(frame.filename)
    ]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    return f"{place}{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


def _is_plumbing(file: str) -> bool:
    return f"{os.sep}torch{os.sep}" in file or f"{os.sep}importlib{os.sep}" in file
