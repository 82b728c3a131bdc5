"""`with` blocks. torch's modes become pairs of nodes; other managers are traced like any code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.builder.node_effects import Catchable
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.activations import Activation, Construct
from astfx.capture.interpreter.control.handlers import Protection
from astfx.capture.state import native, objects
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.signals import RunTimeError, Stopped
from astfx.capture.state.trace import AUTOCAST, GRAD, SETTINGS, Trace
from astfx.capture.state.values import UNBOUND, Choice, GraphValue
from astfx.ir import modes
from astfx.torch_private import tracing
from astfx.value import Value


class Mode(structures.Internal):
    """What `torch.no_grad()` and its kin give while tracing."""

    def __init__(self, trace: Trace, kind: str, args: tuple[Value, ...], kwargs: dict[str, Value]) -> None:
        self._trace, self._kind, self._args, self._kwargs = trace, kind, args, kwargs
        self._entered: list[GraphValue] = []
        self._call = None
        if kind == "set_grad_enabled":  # it takes effect at once, with or without a `with`
            self._call = lifting.call(trace, torch.set_grad_enabled, *args, **kwargs)
            self._previous = self._take_effect()

    def _take_effect(self) -> dict[str, object]:
        """Note what is known of the modes from here on. Gives what was known before."""
        trace, given = self._trace, (*self._args, *self._kwargs.values(), True)[0]
        grad = {"no_grad": False, "enable_grad": True, "set_grad_enabled": given, "inference_mode": None}
        now = {GRAD: grad[self._kind]} if self._kind in grad else {}
        trace.values.devices.defaults_change |= self._kind in ("device", "cuda_device")
        if self._kind not in (*grad, "autocast", "record_function", "fork_rng"):
            now[SETTINGS] = None
        if self._kind == "autocast":
            now[AUTOCAST] = None
            trace.tensors.uses_autocast |= self._kwargs.get("enabled", (*self._args, True, True, True)[2]) is not False
        previous = {key: trace.last_stores.get(key, UNBOUND) for key in now}
        for key, value in now.items():
            trace.remember(key, value)
        return previous

    def __enter__(self) -> Value:
        trace = self._trace
        if self._call is not None:
            entered, self._call = self._call, None
            entered.node.target, entered.node.args = modes.enter_mode, (self._kind, *entered.node.args)
        else:
            entered = lifting.call(trace, modes.enter_mode, self._kind, *self._args, **self._kwargs)
            self._previous = self._take_effect()
        trace.values.declare_unknown(entered.node)
        self._entered.append(entered)
        return self._args[0] if self._kind == "device" else None

    def __exit__(self, *_: object) -> None:
        lifting.call(
            self._trace, modes.exit_mode, self._entered[-1] if len(self._entered) == 1 else self._entered.pop()
        )
        for key, value in self._previous.items():
            self._trace.remember(key, value)

    def __call__(self, function: Callable[..., Value]) -> Callable[..., Value]:
        if self._call is not None:  # as a decorator, it takes its switch back
            self.__enter__()
            self.__exit__()

        def inside(*args: Value, **kwargs: Value) -> Value:
            with Mode(self._trace, self._kind, self._args, self._kwargs):
                return self._trace.call(function, *args, **kwargs)

        return inside


def as_mode(trace: Trace, manager: Value) -> Mode | None:
    """The Mode for one of torch's managers that was made before the trace, as a decorator's is."""
    if isinstance(manager, Mode):
        return manager
    if (
        trace.values.is_a(manager.node, torch.device, presume=True)
        if type(manager) is GraphValue
        else type(manager) is torch.device
    ):
        return Mode(trace, "device", (manager,), {})
    described = tracing.describe_mode(manager)
    return None if described is None else Mode(trace, *described)


def reacts_to(manager: Value) -> Catchable:
    """The errors of nodes that its `__exit__` has to see. For contextlib's, a generator's own `try` answers."""
    cls = type(manager)
    if cls is contextlib.suppress:
        return vars(manager)["_exceptions"]
    return () if cls in (Mode, Choice) or objects.is_standard(objects.package_of(cls)) else Exception


class Managed(Construct):
    """Stands in for one item of a `with`."""

    def __init__(self, activation: Activation, manager: Value) -> None:
        self._activation, trace = activation, activation.trace
        manager = trace.resolve(manager)
        if type(manager) is not Choice:
            manager = as_mode(trace, manager) or manager
        else:
            manager = Choice(
                manager.selector, [as_mode(trace, each) or each for each in manager.options], manager.sites
            )
        if type(manager) is GraphValue:
            trace.unsupported("a context manager that depends on the inputs cannot be entered", manager)
        self._manager = manager
        self._protection: Protection | None = None

    def _call(self, name: str, *args: Value) -> Value:
        def call(manager: Value) -> Value:
            method = objects.class_attribute(type(manager), name)
            if method is UNBOUND:
                native.throw(
                    TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol")
                )
            return self._activation.trace.call(method, manager, *args)

        manager = self._manager
        return forks.over_options(self._activation.trace, manager, call) if type(manager) is Choice else call(manager)

    def __enter__(self) -> Value:
        entered, activation, cls = self._call("__enter__"), self._activation, type(self._manager)
        if errors := reacts_to(self._manager):
            self._protect(errors)
        if cls is Choice and any(type(option) is Mode for option in self._manager.options):
            activation.trace.remember(GRAD, None)  # it differs by path, so a test of it is staged
        activation.open.append(self)
        self._depth = len(activation.open)
        return entered

    def _protect(self, errors: Catchable) -> None:
        self._protection = Protection(self._activation, False, errors)
        self._passes = self._protection.passes()
        next(self._passes)

    def __exit__(self, cls: object, raised: BaseException | None, traceback: object) -> bool:
        activation = self._activation
        if raised is not None and not is_models_own(raised):
            self._call("__exit__", cls, raised, traceback)  # the manager may hold something real, such as a lock
            return False
        error = activation.join_deferred(activation.unwind(raised, self._depth))
        activation.open.pop()
        error = self._finish(error)
        if error is not None and error is not raised:
            raise error
        return error is None

    def _finish(self, error: BaseException | None) -> BaseException | None:
        """Leave the manager on every path. Takes and gives the exception that is in flight."""
        protection = self._protection
        if protection is None:
            return self._leave(error)
        protection.always_runs = protection.may_swallow = True
        return self._with_error_paths(protection, self._leave(protection.end_body(error)))

    def _leave(self, error: BaseException | None) -> BaseException | None:
        """Call `__exit__`, and give the exception that is in flight afterwards."""
        trace = self._activation.trace
        details: tuple[Value, ...] = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        if self._protection is not None and error is self._protection.probe and isinstance(error, RunTimeError):
            details = (trace.compute(type, error.value.node), error.value, None)
        try:
            suppresses = self._call("__exit__", *details)
            if error is not None:
                forks.branch(trace, suppresses, self._activation.assume_running, lambda: native.throw(error))
        except BaseException as raised:
            if not is_models_own(raised):
                raise
            return raised
        return None

    def _with_error_paths(self, protection: Protection, error: BaseException | None) -> BaseException | None:
        if error is not None and not protection.takes(error):
            next(self._passes, None)
            return error
        try:
            for _ in self._passes:
                try:
                    outcome = self._leave(protection.probe)
                except BaseException as fault:
                    if not protection.takes_fault(fault):
                        raise
                else:
                    if outcome is not None:
                        protection.takes(outcome)
        except Stopped as stopped:
            return stopped.error
        except BaseException as raised:
            if not is_models_own(raised):
                raise
            return raised
        return None
