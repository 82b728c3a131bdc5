"""The one place where `ir` imports upward.

torch and IPython call hooks on the GraphModule itself, such as `__prepare_scriptable__`, and the answers come from
higher layers. Each is imported at its first use, so that loading and running a saved graph needs none of them.
"""

from __future__ import annotations

import os
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import fx, nn

from astfx.torch_private import graphs
from astfx.value import Value


def effects_of(owner: nn.Module | None) -> Callable[[fx.Node], object]:
    """A function whose result is true for those of the owner's nodes that have an effect."""
    from astfx.analysis.effects import Effects

    return Effects(owner).of


def notebook_picture(module: fx.GraphModule) -> dict[str, str]:
    from astfx.passes.drawing.dot import for_notebook

    return for_notebook(module)


def scriptable(module: fx.GraphModule) -> nn.Module:
    from astfx.lowering.scripting import lower_for_script

    return lower_for_script(module)


def write_folder(module: fx.GraphModule, folder: str | os.PathLike[str], module_name: str) -> None:
    from astfx.lowering.folder import write_folder

    write_folder(module, folder, module_name)


def run_for_export(module: fx.GraphModule, arguments: Sequence[Value]) -> Value:
    with graphs.builtins_unpatched():  # tables are keyed by them
        from astfx.lowering.aten.entry import run_for_export

    return run_for_export(module, arguments)


def trace_inside(
    function: Any, fixed: dict[str, Value], args: Sequence[Value], kwargs: dict[str, Value]
) -> fx.GraphModule | None:
    """For export, the graph of a function or a layer that a graph calls as a whole, or None if it cannot be traced."""
    from astfx.api import symbolic_trace
    from astfx.capture.driver.inputs import BadExample

    if isinstance(function, types.FunctionType):  # a copy, which nobody has marked with `wrap`
        own = function
        function = types.FunctionType(own.__code__, own.__globals__, own.__name__, own.__defaults__, own.__closure__)
        function.__kwdefaults__ = own.__kwdefaults__
    try:
        return symbolic_trace(function, fixed, example_args=args, example_kwargs=kwargs, strict=True)
    except (fx.proxy.TraceError, BadExample):
        return None


def dynamo_needs_lowering(module: fx.GraphModule, arguments: Sequence[Value]) -> bool:
    from astfx.lowering.dynamo.entry import is_needed

    return is_needed(module, arguments)


def run_for_dynamo(module: fx.GraphModule, arguments: Sequence[Value]) -> Value:
    from astfx.lowering.dynamo.entry import run

    return run(module, arguments)


def naming_features(tracer: fx.Tracer) -> AbstractContextManager[None]:
    from astfx.integrations.features import replaying

    return replaying(tracer)


def globals_of_source(module: fx.GraphModule) -> dict[str, Any]:
    """The globals that the module's source needs, by the names that the source uses for them."""
    from astfx.lowering.source import SourceWriter

    writer = SourceWriter(module)
    writer.function()
    return writer.globals
