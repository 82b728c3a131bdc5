"""torch's settings while tracing. A setter is a node, and a getter is a node too, which a test may fold under a guard.

No setting is ever really changed by a trace. Contexts need no rule of their own: those in `ir.modes` become a pair of
nodes, and any other is entered like the model's code, down to the getters and setters that it calls.
"""

from __future__ import annotations

import enum
import functools
import inspect
import re
import types
from collections.abc import Callable

import torch

from astfx import structures
from astfx.analysis.operators import Does, row_of_function
from astfx.analysis.operators.settings import DEVICE_MODULES
from astfx.capture.builder import folding, lifting
from astfx.capture.interpreter.calls import recording
from astfx.capture.interpreter.calls.decisions import Decision, Ruling
from astfx.capture.state import native, objects
from astfx.capture.state.trace import AUTOCAST, GRAD, SETTINGS, Trace
from astfx.capture.state.values import UNBOUND
from astfx.value import Value

# What a machine can do is taken as it is while tracing.
_CAPABILITY = re.compile(r"_|is_|can_|get_(?!rng_state)|device_count|version|current_accelerator|custom_[bf]wd")


def ruling(function: types.FunctionType | types.BuiltinFunctionType, module: str) -> Ruling | None:
    """For a function of torch's. None if it has nothing to do with settings or devices."""
    row = row_of_function(function)
    if row.reads_setting:
        return Ruling(Decision.READ_SETTING, "it reads a setting of torch's")
    if row.does is Does.SWITCH_MODE:
        return Ruling(Decision.CHANGE_SETTING, "it changes a setting of torch's")
    is_of_device = module.startswith(DEVICE_MODULES)
    if not is_of_device and not module.startswith("torch.backends"):
        return None
    if inspect.isgeneratorfunction(function) or (inspect.isfunction(function) and "." in function.__qualname__):
        return Ruling(Decision.ENTER, "it is a context or a method that reads or changes settings")
    if _CAPABILITY.match(function.__name__):
        return None
    return Ruling(Decision.RECORD, "it acts on a device, or reads its state")


def _key_of(function: Callable[..., Value]) -> str:
    """The modes that `with` blocks switch all the time are tracked by themselves, and all other settings together."""
    name = function.__name__
    return GRAD if "grad_enabled" in name or "inference_mode" in name else AUTOCAST if "autocast" in name else SETTINGS


def read(trace: Trace, query: Callable[..., Value], /, *args: Value, **kwargs: Value) -> Value:
    """A call of a getter. Unless the model has changed the setting on this path, a test takes the present value."""
    stored = trace.last_stores.get(_key_of(query), UNBOUND)
    if query is torch.is_grad_enabled and type(stored) is bool:
        return stored
    plain = [folding.fold(trace, argument) for argument in args]
    present = UNBOUND
    if not objects.holds_dynamic((plain, kwargs)):
        with trace.paused():
            present = native.run(query, *plain, **kwargs)
        if present is None or not (type(present) in structures.LITERALS or isinstance(present, enum.Enum)):
            return present  # an object of torch's own, such as a registered operator, and no setting
    result = lifting.call(trace, query, *args, **kwargs)
    trace.removable.add(result.node)
    if (
        present is not UNBOUND
        and stored is UNBOUND
        and not (query is torch.get_default_dtype and trace.tensors.dtypes_change)
    ):
        trace.make_foldable(result.node, present, f"`{query.__module__.removesuffix('._C')}.{query.__name__}()`")
        if trace.reads is not None:
            trace.reads.settings.append((functools.partial(query, *plain, **kwargs), present))
    return result


def change(trace: Trace, setter: Callable[..., Value], /, *args: Value, **kwargs: Value) -> Value:
    """A call of a setter. From here on, the getters are known only when the graph runs."""
    key = _key_of(setter)
    trace.remember(key, None)
    trace.tensors.uses_autocast |= key == AUTOCAST
    trace.tensors.dtypes_change |= setter.__name__.lstrip("_").startswith(("set_default_dtype", "set_default_tensor"))
    trace.values.devices.defaults_change |= "device" in setter.__name__.lower() or "tensor_type" in setter.__name__
    return recording.function(trace, setter, args, kwargs)
