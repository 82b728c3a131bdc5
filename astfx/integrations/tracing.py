"""`trace_with_fallback`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from astfx.capture.state.options import Options
from astfx.integrations import checking, declaring, patching, proxy


def trace_with_fallback(
    root: Callable[..., Any], concrete_args: dict[str, Any] | None = None, *, check: bool = False, **options: Any
) -> fx.GraphModule:
    """Trace with torch.fx, or with astfx if that fails or its graph differs from eager on the example.

    It takes the options of `symbolic_trace`. `meta["tracer"]` of the result is "fx" or "astfx", and
    `meta["tracer_reason"]` says why. Without an example, a graph from torch.fx keeps torch.fx's silent errors.
    With one it is always checked, so `check` only decides about a graph from astfx.
    """
    settings = Options(**options)
    checking.require_example(check, settings)
    with patching.suspended():
        attempt = proxy.attempt(root, concrete_args, settings)
    module = attempt.module and declaring.with_declared_sizes(attempt.module, settings)
    if module is None:
        module = checking.accepted(checking.capture_and_verify(root, concrete_args, settings, check))
    module.meta.update(tracer="astfx" if attempt.module is None else "fx", tracer_reason=attempt.reason)
    return module
