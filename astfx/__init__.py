"""Turn any PyTorch model into a torch.fx.GraphModule by rewriting its source."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from astfx.api import Tracer, symbolic_trace
    from astfx.capture.state.signals import TraceError
    from astfx.capture.state.wrapping import wrap
    from astfx.decorator import graph_of, trace
    from astfx.deployment.onnx import export_onnx
    from astfx.deployment.program import export
    from astfx.errors import GuardError, TraceWarning
    from astfx.explanation import explain
    from astfx.integrations import fallback, trace_with_fallback
    from astfx.lowering.to_source import to_source
    from astfx.passes import (
        apply_pass,
        eliminate_dead_code,
        load_piece,
        mark_pure,
        propagate_shapes,
        simplify,
        split_at_modules,
        split_module,
    )
    from astfx.rewriting import rewrite
    from astfx.verification.graphs import verify

# Names load on first use, so that `astfx rewrite` never imports torch and a saved graph never imports the tracer.
_HOMES = {
    "api": "Tracer symbolic_trace",
    "capture.state.signals": "TraceError",
    "capture.state.wrapping": "wrap",
    "decorator": "graph_of trace",
    "deployment.onnx": "export_onnx",
    "deployment.program": "export",
    "errors": "GuardError TraceWarning",
    "explanation": "explain",
    "integrations": "fallback trace_with_fallback",
    "passes": """apply_pass eliminate_dead_code load_piece mark_pure propagate_shapes simplify split_at_modules
        split_module""",
    "lowering.to_source": "to_source",
    "rewriting": "rewrite",
    "verification.graphs": "verify",
}

__all__ = [
    "GuardError",
    "TraceError",
    "TraceWarning",
    "Tracer",
    "apply_pass",
    "eliminate_dead_code",
    "explain",
    "export",
    "export_onnx",
    "fallback",
    "graph_of",
    "load_piece",
    "mark_pure",
    "propagate_shapes",
    "rewrite",
    "simplify",
    "split_at_modules",
    "split_module",
    "symbolic_trace",
    "to_source",
    "trace",
    "trace_with_fallback",
    "verify",
    "wrap",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            value = globals()[name] = getattr(importlib.import_module(f"astfx.{home}"), name)
            return value
    raise AttributeError(f"module 'astfx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
