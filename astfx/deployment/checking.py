"""`check=True`: an exported model is held against eager before it is handed over."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from astfx.capture.state.call_stack import level_of_caller
from astfx.errors import TraceWarning
from astfx.ir.regions import LoweringError
from astfx.verification.calls import example_call
from astfx.verification.exports import ROUNDING, compare_export
from astfx.verification.report import Report


def check(
    run: Callable[..., Any],
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    graph: Callable[..., Any],
    target: str,
    fresh: bool = False,
) -> Report:
    """Raise LoweringError if `run` fails on the example, or gives other numbers than the model on any call.

    `run` and `graph`, which is the traced graph, take the model's arguments. `fresh` says that `run` forgets its state
    after each call, so that the model has to as well. A difference that rounding explains gives only a warning.
    """
    report = compare_export(run, model, example_call(args, kwargs), graph, fresh)
    if found := report.difference:
        raise LoweringError(
            f"the export to {target} fails its check: on {found.label} {found.call}, "
            f"{found.what} differs from eager: {found.detail}\n"
            "Fix: if the model never gets such a call, rule it out with dynamic_shapes or pass check=False; "
            "otherwise report this as a bug in astfx"
        )
    if not report.ok:
        message = f"the export to {target} could not be checked, because {report.obstacle}"
        warnings.warn(message, TraceWarning, stacklevel=level_of_caller())
    elif tie := next((each for each in report.skipped if each.reason == ROUNDING), None):
        message = (
            f"the export to {target} gives another result than eager on {tie.call}. There {ROUNDING}, "
            "as when two scores are nearly equal. The check's other calls agree"
        )
        warnings.warn(message, TraceWarning, stacklevel=level_of_caller())
    return report
