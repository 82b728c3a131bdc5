"""What the parts of torch that are no tensor operations do while tracing."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from astfx import structures
from astfx.capture.builder import folding, lifting
from astfx.capture.interpreter.calls import module_calls, opaque, recording
from astfx.capture.interpreter.calls.rules.registry import RULES, rule
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.contexts import Mode
from astfx.capture.state import native, objects
from astfx.capture.state.blocks import Block, StagedRegion
from astfx.capture.state.trace import AUTOCAST, GRAD, Trace
from astfx.capture.state.values import UNBOUND, GraphValue
from astfx.ir import modes, replay
from astfx.torch_private import tracing

_CHECKPOINT_OPTIONS = frozenset(
    "use_reentrant preserve_rng_state context_fn determinism_check debug early_stop".split()
)

for _kind, _factory in modes.MODES.items():
    if _factory is not torch.device:
        RULES[_factory] = lambda trace, /, *args, _kind=_kind, **kwargs: _mode(trace, _kind, args, kwargs)
for _device in ("cpu", "cuda"):
    RULES[getattr(torch, _device).amp.autocast] = lambda trace, /, *args, _device=_device, **kwargs: Mode(
        trace, "autocast", (_device,), {**dict(zip(("enabled", "dtype", "cache_enabled"), args)), **kwargs}
    )


def _mode(trace: Trace, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and callable(args[0]) and not isinstance(args[0], GraphValue):  # a decorator without parentheses
        return Mode(trace, kind, (), {})(args[0])
    return Mode(trace, kind, args, kwargs)


def _ambient(query: Callable[..., Any], changed_by: str = "") -> None:
    """A setting of the thread stays live as a value, and is guarded where it is tested."""

    @rule(query)
    def read(trace: Trace, *args: Any, **kwargs: Any) -> Any:
        result = lifting.call(trace, query, *args, **kwargs)
        trace.removable.add(result.node)
        inner = trace.last_stores.get(changed_by, UNBOUND)
        if query is torch.is_grad_enabled and type(inner) is bool:
            return inner
        plain = [folding.fold(trace, argument) for argument in args]
        if (
            inner is UNBOUND
            and not (query is torch.get_default_dtype and trace.tensors.dtypes_change)
            and not objects.holds_dynamic((plain, kwargs))
        ):
            with trace.paused():
                value = native.run(query, *plain, **kwargs)
            trace.make_foldable(result.node, value, f"`torch.{query.__name__}()`")
            if trace.reads is not None:
                trace.reads.settings.append((functools.partial(query, *plain, **kwargs), value))
        return result


_query: Any
_ambient(torch.is_grad_enabled, GRAD)
_ambient(torch.is_inference_mode_enabled, GRAD)
for _query in (
    torch.is_autocast_enabled,
    torch.get_autocast_dtype,
    torch.is_autocast_cache_enabled,
    *tracing.AUTOCAST_QUERIES,
):
    _ambient(_query, AUTOCAST)
for _query in (torch.get_default_dtype, torch.get_default_device, torch.are_deterministic_algorithms_enabled):
    _ambient(_query)


@rule(*tracing.TORCH_FUNCTION_TESTS)
def _has_torch_function(trace: Trace, *_: Any) -> bool:
    """torch's own functions then hand themselves over whole, and its layers keep off their fused paths."""
    return str(sys._getframe(1).f_globals.get("__name__")).startswith("torch.")


@rule(torch.overrides.handle_torch_function)
def _handed_over(trace: Trace, function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    return trace.stager.torch_function(function, args, kwargs)


@rule(*tracing.ASSERTS)
def _assert(trace: Trace, condition: Any, message: Any) -> Any:
    condition = trace.resolve(condition)
    if isinstance(condition, structures.DYNAMIC):
        return lifting.call(trace, tracing.ASSERTS[0], condition, message)
    trace.stager.holds(condition, lambda: message)


def _check(trace: Trace, error: type[Exception], cond: Any, message: Any = None) -> None:
    def fail() -> None:
        text = "Expected cond to be True, but got False" if message is None else message
        text = trace.call(text) if callable(text) else text
        native.throw(trace.stager.exception(error(text)))

    forks.branch(trace, cond, lambda: None, fail)


for _checker, _error in tracing.CHECKS.items():
    RULES[_checker] = lambda trace, /, *args, _error=_error, **kwargs: _check(trace, _error, *args, **kwargs)
RULES[tracing.check_with] = _check


def _region_body(trace: Trace, staged: StagedRegion, function: Any, args: Any, kwargs: Any) -> Any:
    """Trace `function` into the region's block, with each tensor or graph value among `args` as a parameter."""
    body, inner = staged.blocks[0], []
    for argument in map(trace.resolve, args):
        if type(argument) is GraphValue or isinstance(argument, Tensor) or staged.kind == "transform":
            staged.initial.append(lifting.operand(trace, argument))
            with trace.inside(Block()):
                parameter = trace.compute(_argument, name="argument")
            body.parameters.append(parameter.node)
            first = staged.initial[-1]
            # A transform such as `vmap` hands its body tensors of another rank.
            trace.values.declare_carried(
                parameter.node, trace.values.peek_inferred_type(first), first, staged.kind != "transform"
            )
            argument = parameter if objects.holds_dynamic(argument) else argument
        inner.append(argument)
    try:
        with trace.inside(body):
            result = trace.call(function, *inner, **kwargs)
            return lifting.operand(trace, result) if staged.kind == "transform" else result
    finally:
        if trace.failure is None:
            trace.add_region(staged)


def _argument() -> None:
    """The target of a region's parameter until assembly."""


@rule(torch.utils.checkpoint.checkpoint)
def _checkpoint(trace: Trace, function: Any, *args: Any, **kwargs: Any) -> Any:
    options = {name: folding.fold(trace, kwargs.pop(name)) for name in _CHECKPOINT_OPTIONS & kwargs.keys()}
    if objects.holds_dynamic(options):
        trace.unsupported("the options of checkpoint() depend on the inputs")
    staged, outer = (
        StagedRegion("checkpoint", [Block()], trace.site(), settings=(options,)),
        trace.last_stores.get(GRAD, UNBOUND),
    )
    if options.get("use_reentrant") is not False:  # that runs the body without gradients first, and with them later
        trace.remember(GRAD, None)
    result = _region_body(trace, staged, function, args, kwargs)
    trace.remember(GRAD, outer)
    return result


class _Transformed(structures.Internal):
    def __init__(self, trace: Trace, name: str, function: Any, /, *settings: Any, **options: Any) -> None:
        if objects.holds_dynamic((settings, options)):
            trace.unsupported(f"the options of {name}() depend on the inputs")
        self._trace, self._function, self._settings = trace, function, (name, settings, options)

    def holds(self) -> Any:
        return (self._function,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace = self._trace
        if recording.has_varargs(args, kwargs):
            trace.unsupported(f"{self._settings[0]}() is called with an unknown number of arguments")
        staged = StagedRegion("transform", [Block()], trace.site(), settings=self._settings)
        return trace.add_result(staged, [_region_body(trace, staged, self._function, args, kwargs)])


for _name in ("vmap", "grad", "grad_and_value", "jacrev", "jacfwd", "hessian"):
    RULES[getattr(torch.func, _name)] = lambda trace, /, *args, _name=_name, **kwargs: _Transformed(
        trace, _name, *args, **kwargs
    )

for _transform in (torch.func.jvp, torch.func.vjp, torch.func.linearize):
    RULES[_transform] = lambda trace, /, *args, _transform=_transform, **kwargs: opaque.call(
        trace, _transform, args, kwargs, "it transforms a function when the graph runs"
    )


@rule(torch.func.functional_call, distribute=True)
def _functional_call(trace: Trace, module: Any, *args: Any, **kwargs: Any) -> Any:
    """The graph names weights by where they are in the model, so it cannot follow a module into other weights."""
    is_layer = isinstance(module, nn.Module) and module_calls.is_torch_layer(module)
    why = "" if is_layer else "it runs a module on other weights"
    return opaque.call(trace, torch.func.functional_call, (module, *args), kwargs, why)


RULES[replay.wanted] = lambda trace, *arguments: False  # the code of a graph is traced like any other
