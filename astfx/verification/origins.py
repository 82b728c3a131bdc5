"""Whose code something is: the model's, or that of torch, NumPy, Python or astfx."""

from __future__ import annotations

import dis
import functools
import os
import sys
import traceback
from types import FrameType

from astfx.errors import Location
from astfx.installed import is_installed_file
from astfx.torch_private import tracing

_RAISE = dis.opmap["RAISE_VARARGS"]
_TORCH_CHECKS = {check.__code__ for check in (*tracing.ASSERTS, *tracing.CHECKS, tracing.check_with)}


@functools.cache
def is_foreign(module_name: str | None) -> bool:
    """Whether this is a module whose loggers, registries and caches are no part of a model."""
    package = (module_name or "").partition(".")[0]
    if package in sys.stdlib_module_names:  # the user's own file may be called `code.py` or `select.py`
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith((sys.base_prefix, os.path.dirname(os.__file__)))
    return package in ("torch", "numpy", "astfx")


def is_installed(module_name: str | None) -> bool:
    """Whether the module belongs to an installed library, and not to the user's own project."""
    file = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    return is_foreign(module_name) or is_installed_file(file)


def is_models(frame: FrameType) -> bool:
    return not is_foreign(frame.f_globals.get("__name__"))


def location_of(frame: FrameType, line: int | None = None) -> Location:
    return Location(frame.f_code.co_filename, line or frame.f_lineno, frame.f_code.co_name)


def is_deliberate(error: BaseException) -> bool:
    """Whether the model's code raised this with `raise`, `assert` or one of torch's check functions.

    Any other error comes from an operation that cannot take its operands, such as a product of the wrong shapes.
    """
    entry, entries = error.__traceback__, []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    own = [each for each in entries if each.tb_frame.f_code not in _TORCH_CHECKS]
    if not own or not is_models(own[-1].tb_frame):
        return False
    return entries[-1].tb_frame.f_code.co_code[entries[-1].tb_lasti] == _RAISE


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames that an error passed, with their lines, innermost first."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def brief(error: BaseException) -> str:
    """An error on one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")
