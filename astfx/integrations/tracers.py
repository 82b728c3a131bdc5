"""One call of a foreign tracer's `trace` inside `fallback()`: its own way first, and then through astfx."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from astfx import isolation
from astfx.capture.driver.tracer import ConcreteArgs, Traceable, trace_with
from astfx.capture.state.call_stack import level_of_caller
from astfx.capture.state.options import Options
from astfx.capture.state.signals import TraceError
from astfx.errors import TraceWarning
from astfx.integrations import checking, declaring, features, forgetting, proxy
from astfx.integrations.undoing import Undo
from astfx.verification.graphs import verify
from astfx.verification.origins import brief


@dataclasses.dataclass
class Request:
    tracer: fx.Tracer
    root: Traceable
    concrete_args: ConcreteArgs

    def undo(self) -> Undo:
        return Undo(self.root, self.concrete_args, vars(self.tracer), vars(self.tracer.scope))

    def module_of(self, graph: fx.Graph) -> fx.GraphModule:
        """The graph itself has to stay without an owner."""
        return fx.GraphModule(self.tracer.root, copy.deepcopy(graph))


def options_for(root: Traceable, options: Options) -> Options:
    """Without the example unless it is one for this root. A tool may also trace a part of the model, or a pattern."""
    if not options.has_example or (error := _error_on_example(root, options)) is None:
        return options
    if isinstance(root, nn.Module):
        name = type(root).__name__
        message = f"this {name} is traced without the example of fallback(), on which it fails with {brief(error)}"
        warnings.warn(message, TraceWarning, stacklevel=level_of_caller())
    return _without_example(options)


def _without_example(options: Options) -> Options:
    return dataclasses.replace(options, example_args=None, example_kwargs=None, dynamic_shapes=None)


def _error_on_example(root: Traceable, options: Options) -> Exception | None:
    """It runs in eval mode, since a tool may have switched to training, which needs targets or a larger batch."""
    args, kwargs = options.example_args or (), options.example_kwargs or {}
    parts = list(root.modules()) if isinstance(root, nn.Module) else []
    tensors = (each for part in parts for each in itertools.chain(part.parameters(False), part.buffers(False)))
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in tensors):
        return None
    undo = Undo(root, args, kwargs)
    try:
        with undo.journal, isolation.captured_output(), isolation.no_collectives():
            for part in parts:
                part.training = False
            root(*args, **kwargs)
    except Exception as error:
        return error
    finally:
        undo()
    return None


def own_graph(request: Request, trace: Callable[[], fx.Graph], options: Options) -> fx.Graph | None:
    """What the tracer itself gives. None, with all undone, if it fails or differs from eager on the example."""
    if options.dynamic_shapes is not None:
        return None
    undo = request.undo()
    try:
        with undo.journal, proxy.with_leaves(request.tracer, options):
            graph = trace()
        if not options.has_example:
            return graph
        module = request.module_of(graph)
    except BaseException as error:
        undo()
        if not isinstance(error, Exception):
            raise
        return None
    undo()  # the check needs the model as it was, and the tool needs the tracer as the trace leaves it
    agrees = verify(module, request.root, options.example_args or (), options.example_kwargs).ok
    return own_graph(request, trace, _without_example(options)) if agrees else None


def astfx_graph(request: Request, options: Options, check: bool) -> fx.Graph:
    """The graph that astfx traces through the tracer's hooks."""
    undo = request.undo()
    if check and options.has_example:

        def traced(options: Options) -> fx.GraphModule:
            try:
                return request.module_of(astfx_graph(request, options, False))
            finally:
                undo()

        checked = checking.accepted(checking.trace_and_verify(traced, request.root, options))
        options = dataclasses.replace(options, library_path=checked.meta["library_path"])
    *first, last = _ways(request, options)
    for way in first:
        try:
            return _traced(*way)
        except TraceError:
            raise
        except Exception:  # the model's own error
            undo()
    return _traced(*last)


def _ways(request: Request, options: Options) -> Iterator[tuple[Request, Options]]:
    """A model in training may raise on an example for inference. The arguments that it lacks then become inputs."""
    yield request, options
    root, fixed = request.root, request.concrete_args or {}
    if options.has_example and isinstance(root, nn.Module) and root.training and isinstance(fixed, dict):
        signature = inspect.signature(root.forward)
        given = signature.bind_partial(*options.example_args or (), **options.example_kwargs or {}).arguments
        lacking = [name for name, each in signature.parameters.items() if each.default is None and name not in given]
        yield dataclasses.replace(request, concrete_args={**dict.fromkeys(lacking, fx.PH), **fixed}), options


def _traced(request: Request, options: Options) -> fx.Graph:
    tracer: Any = request.tracer
    extracts_features = features.is_its_tracer(tracer)
    with features.unnamed(tracer) if extracts_features else contextlib.nullcontext():
        traced = trace_with(tracer, request.root, request.concrete_args, options)
    graph = tracer.graph = declaring.graph_with_declared_sizes(tracer.root, traced, options)
    forgetting.keep_only(tracer, traced, graph)
    if extracts_features:
        features.adapt(tracer, graph, graph.nodes)
    return graph
