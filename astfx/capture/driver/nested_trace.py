"""Tracing one function with astfx in the middle of a stock torch.fx trace, into that trace's graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from torch import fx
from torch.fx.node import Argument

from astfx import structures
from astfx.capture.driver.retry import RetryLoop, traced_call
from astfx.capture.driver.tracer import additions
from astfx.capture.state import objects
from astfx.capture.state.options import Options
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue
from astfx.ir.codegen import CodeGen
from astfx.torch_private import graphs
from astfx.value import Value


def _proxies(value: Value) -> list[fx.Proxy]:
    return [leaf for leaf in structures.leaves(value) if isinstance(leaf, fx.Proxy)]


def call_under_stock_tracer(function: Callable[..., Value], args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """What `function(*args, **kwargs)` gives, as proxies of the tracer that made those among the arguments."""
    proxies = _proxies((args, kwargs))
    tracer = cast(fx.Tracer, proxies[0].tracer)
    nodes = {id(proxy): proxy.node for proxy in proxies}  # reading it makes the node of a lazy attribute
    changed: list[tuple[Value, Value]] = []

    def body(trace: Trace) -> Argument:
        changed.clear()

        def adopted(value: Value) -> Value:
            if isinstance(value, fx.Proxy):
                return GraphValue(nodes[id(value)], tracer)
            if not isinstance(value, (tuple, list, dict)) or not _proxies(value):
                trace.provenance.add_root(value)
                return value
            if isinstance(value, tuple):
                return structures.like(value, map(adopted, value))
            twin = (
                type(value)({key: adopted(item) for key, item in value.items()})
                if isinstance(value, dict)
                else list(map(adopted, value))
            )
            changed.append((twin, structures.contents(twin)))
            return twin

        given = [adopted(value) for value in args], {name: adopted(value) for name, value in kwargs.items()}

        def call() -> Value:
            result = trace.call(function, *given[0], **given[1])
            if any(
                trace.resolve(twin) is not twin or not objects.same(structures.contents(twin), first)
                for twin, first in changed
            ):
                trace.refuse(
                    "a function changes a container that stock tracing passed to it", "trace the whole model with astfx"
                )
            return result

        return traced_call(trace, call)

    attempts = RetryLoop(tracer, tracer.root, Options(), function, body)
    attempts.plan.hooks_stay = True
    trace, assembly = attempts.run()
    vars(tracer.root).update(additions(trace))
    if graphs.has_plain_codegen(tracer.graph):
        tracer.graph.set_codegen(CodeGen())
    return structures.map_leaves(
        assembly.result, lambda leaf: tracer.proxy(leaf) if isinstance(leaf, fx.Node) else leaf
    )
