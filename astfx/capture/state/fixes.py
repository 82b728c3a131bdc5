"""The fixes that many refusals share. Each is worded for the trace at hand, so that following it gets further.

The place that meets something unsupported says how to change the code. Whether other options would do instead is only
known once the attempts have run out, and `driver/recovery.py` adds that.
"""

from __future__ import annotations

from collections.abc import Sequence

from astfx.capture.state.options import Options
from astfx.errors import Location
from astfx.installed import is_installed_file


def wrap(site: Location | None, others: Sequence[Location | None] = (), what: str = "this") -> str:
    """Advice to keep the code at `site` out of the trace.

    `others` are the branches and loops that take part. If a loop cannot carry an object, it is no use to wrap only the
    line that reads the object, since the wrapped function would have to be given it.
    """
    if site is not None and is_installed_file(site.file):
        return "call the library from a function of your own, and mark that with @astfx.wrap"
    if first := next((each for each in others if each is not None and each != site), None):
        place = f"line {first.line}" if site is not None and first.file == site.file else str(first)
        what = f"{what}, together with the whole statement at {place},"
    elif site is not None and site in others:
        what = "this whole statement"
    return f"move {what} into a function and mark that with @astfx.wrap"


def example_or(options: Options, otherwise: str) -> str:
    """For trouble that an example may spare, such as not knowing the type or the length of an argument."""
    return otherwise if options.has_example else f"give an example, or {otherwise}"
