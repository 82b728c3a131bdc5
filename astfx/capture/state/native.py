"""Running Python on the model's behalf.

An exception that comes out of this module is the model's own. One from anywhere else in astfx is a
fault of the tracer, and must never become a node that raises.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from astfx.value import Value


def run(function: Callable[..., Value], /, *args: Value, **kwargs: Value) -> Value:
    return function(*args, **kwargs)


def throw(error: BaseException) -> NoReturn:
    raise error
