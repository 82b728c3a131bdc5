"""`check=True`: a trace whose graph is held against eager before it is handed over."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from astfx.capture.driver.tracer import ConcreteArgs, Traceable, capture
from astfx.capture.state.call_stack import level_of_caller
from astfx.capture.state.options import Options
from astfx.capture.state.signals import TraceError
from astfx.errors import TraceWarning
from astfx.integrations.declaring import with_declared_sizes
from astfx.verification.graphs import verify
from astfx.verification.report import Report


class Checked(NamedTuple):
    module: fx.GraphModule
    report: Report | None  # None if no check was wanted


def require_example(check: bool, options: Options) -> None:
    if check and not options.has_example:
        raise ValueError("check=True runs the graph beside the model, so it needs example_args or example_kwargs")


def capture_and_verify(root: Any, concrete_args: ConcreteArgs, options: Options, check: bool) -> Checked:
    def traced(options: Options) -> fx.GraphModule:
        return with_declared_sizes(capture(root, concrete_args, options=options).module, options)

    require_example(check, options)
    return trace_and_verify(traced, root, options) if check else Checked(traced(options), None)


def trace_and_verify(traced: Callable[[Options], fx.GraphModule], root: Traceable, options: Options) -> Checked:
    """A library that sees that it is being traced may take a path of its own, and that path may have a fault.

    So after a difference the model is traced again on the eager path. If that does not help, the first result stands.
    """
    first = _checked(traced, root, options)
    if first[1].difference and options.library_path != "eager":
        with contextlib.suppress(TraceError):
            second = _checked(traced, root, dataclasses.replace(options, library_path="eager"))
            if second[1].ok:
                return Checked(*second)
    return Checked(*first)


def _checked(
    traced: Callable[[Options], fx.GraphModule], root: Traceable, options: Options
) -> tuple[fx.GraphModule, Report]:
    module = traced(options)
    module.meta["library_path"] = options.library_path
    return module, verify(module, root, options.example_args or (), options.example_kwargs)


def accepted(checked: Checked) -> fx.GraphModule:
    """The graph, unless it differs from eager."""
    module, report = checked
    if report is not None and (found := report.difference):
        inside = f", in the module {found.module}" if found.module else ""
        raise TraceError(
            f"the graph fails its check: {found.what} differs from eager{inside}",
            found.location,
            cause=f"on {found.label} {found.call}, {found.detail}",
            fix="keep that code as one call with leaf_modules or astfx.wrap, and report this as a bug in astfx",
        )
    if report is not None and not report.ok:
        message = f"the graph could not be checked, because {report.obstacle}"
        warnings.warn(message, TraceWarning, stacklevel=level_of_caller())
    return module
