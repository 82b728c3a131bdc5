"""What the parts of torch that are no tensor operations do while tracing."""

from __future__ import annotations

import inspect
import sys
import types
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.fx.annotate import annotate

from astfx import structures
from astfx.capture.builder import folding, lifting
from astfx.capture.interpreter.calls import module_calls, opaque, recording
from astfx.capture.interpreter.calls.rules.registry import RULES, rule
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.contexts import Mode
from astfx.capture.interpreter.expressions import prelude
from astfx.capture.state import native, objects
from astfx.capture.state.blocks import Block, StagedRegion
from astfx.capture.state.trace import GRAD, Trace
from astfx.capture.state.values import UNBOUND, GraphValue
from astfx.ir import modes, replay
from astfx.torch_private import modules, tracing
from astfx.value import Value

_CHECKPOINT_OPTIONS = frozenset(
    "use_reentrant preserve_rng_state context_fn determinism_check debug early_stop".split()
)

for _kind, _factory in modes.MODES.items():
    if _factory is not torch.device:
        RULES[_factory] = lambda trace, /, *args, _kind=_kind, **kwargs: _mode(trace, _kind, args, kwargs)


def _old_autocast(cls: type, device: str) -> None:
    """The class for one device has defaults of its own, whatever block lies around it."""

    @rule(cls)
    def make(trace: Trace, *args: Any, **kwargs: Any) -> Mode:
        given = native.run(inspect.signature(cls.__init__).bind, None, *args, **kwargs)  # type: ignore[misc]
        given.apply_defaults()
        return Mode(trace, "autocast", (device,), {name: given.arguments[name] for name in list(given.arguments)[1:]})


for _device in ("cpu", "cuda"):
    _old_autocast(getattr(torch, _device).amp.autocast, _device)


def _mode(trace: Trace, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and callable(args[0]) and not isinstance(args[0], GraphValue):  # a decorator without parentheses
        return Mode(trace, kind, (), {})(args[0])
    return Mode(trace, kind, args, kwargs)


@rule(*tracing.MODE_ENTRIES)
def _enter_foreign_mode(trace: Trace, *args: Any, **kwargs: Any) -> None:
    """Such a mode would see the tracer's own operations now, and the graph's guards later."""
    trace.unsupported("the model enters a TorchFunctionMode or a TorchDispatchMode")


@rule(annotate)
def _annotate(trace: Trace, val: Any, type: Any) -> Any:
    if isinstance(val, GraphValue):
        if val.node.type is not None:
            trace.refuse(f"annotate() is given a value that has the type {val.node.type} already", "annotate it once")
        val.node.type = type
    return val


@rule(torch.cond, tracing.cond_operator)
def _cond(trace: Trace, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return trace.call(prelude.cond, pred, true_fn, false_fn, operands)


@rule(torch.while_loop)
def _while_loop(trace: Trace, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    return trace.call(prelude.while_loop, cond_fn, body_fn, carried_inputs)


@rule(*tracing.TORCH_FUNCTION_TESTS)
def _has_torch_function(trace: Trace, *operands: Any) -> bool | GraphValue:
    """torch's own functions then hand themselves over whole, and its layers keep off their fused paths.

    Under a mask, the fused path of an attention layer gives other values, such as zeros at padded positions. So there
    the graph takes the path that the model takes. With gradients that is hardly ever the fused one, and the layer's
    next test guards this. Without them the graph asks when it runs, so that `torch.export` still gets the plain path.
    """
    caller = sys._getframe(1)
    if not modules.is_masked_attention(caller):
        return str(caller.f_globals.get("__name__")).startswith("torch.")
    return not torch.is_grad_enabled() and lifting.removable_call(trace, torch.overrides.has_torch_function, *operands)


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
            first = lifting.operand(trace, argument)
            staged.initial.append(first)
            with trace.inside(Block()):
                parameter = trace.compute(_argument, name="argument")
            body.parameters.append(parameter.node)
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
    is_reentrant = options.get("use_reentrant") is not False
    if is_reentrant:  # that runs the body without gradients first, and with them later
        trace.remember(GRAD, None)
    result = _region_body(trace, staged, function, args, kwargs)
    if is_reentrant:
        staged.differentiable = {each.node for each in structures.walk(result) if type(each) is GraphValue}
    trace.remember(GRAD, outer)
    _note_variables(trace, function)
    return result


def _note_variables(trace: Trace, function: Value) -> None:
    """The backward pass runs the function with what its variables hold by then, which `outputs` compares with this."""
    for each in structures.walk(function, objects.closed_over):
        if type(each) is types.FunctionType:
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or ()):
                trace.python.recomputed += [(cell, held, name, trace.site()) for held in objects.cell_contents(cell)]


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
