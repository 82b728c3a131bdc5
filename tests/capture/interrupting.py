"""Raises KeyboardInterrupt at one line after another of a trace, and says what each interrupt left changed.

`python -m tests.capture.interrupting 500` tries that many lines for each model.
"""

import collections
import contextlib
import gc
import random
import signal
import sys
import warnings
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import astfx
from astfx.runtime.active import ACTIVE

X = torch.ones(3, 4)
CALLS = 0


@astfx.wrap
def noisy(x):
    return x + random.random() + np.random.rand() + torch.rand(())


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.history, self.scale = 0, [1], 1

    def forward(self, x):
        global CALLS
        CALLS += 1
        self.count += 1
        self.history.append(2)
        return x * self.count if x.sum() > 0 else -x


class Modes(Stateful):
    def forward(self, x):
        with torch.autocast("cpu"), torch.no_grad():
            x = noisy(x) + torch.rand(4)
            return x if x.sum() > 0 else -x


class Cleaning(Stateful):
    @contextlib.contextmanager
    def scaled(self):
        self.scale *= 2
        try:
            yield
        finally:
            self.scale //= 2

    def forward(self, x):
        self.history.append(3)
        try:
            with self.scaled():
                if x.sum() > 0:
                    x = x * self.scale
        finally:
            self.history.pop()
        return x


MODELS = {
    "state": (Stateful, "keep"),
    "specialized state": (Stateful, "specialize"),
    "specialized modes": (Modes, "specialize"),
    "try and finally": (Cleaning, "keep"),
}


def world(model):
    depth = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
    return {
        "model": repr([model.count, model.history, model.scale, CALLS, list(vars(model))]),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), depth),
        "function modes": (torch._C._len_torch_function_stack(), torch._C._get_torch_function_state()),
        "dispatch modes": _get_current_dispatch_mode_stack(),
        "collector": gc.isenabled(),
        "generators": (
            random.getstate(),
            np.random.get_state()[2],
            torch.default_generator.get_state().numpy().tobytes(),
        ),
        "warning filters": list(warnings.filters),
        "hooks": (sys.getprofile(), sys.stdout, sys.stderr, signal.getsignal(signal.SIGINT), ACTIVE.get()),
    }


def trace_until(model, control_flow, stop):
    """The class of what the trace raised, if anything. `stop` is called at each line with its number and its frame."""
    lines, previous = 0, sys.gettrace()

    def on_line(frame, event, _):
        nonlocal lines
        if event == "line":
            lines += 1
            if stop(lines, frame):
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, _):
        home = frame.f_globals.get("__name__", "")
        is_watched = home.startswith(
            ("astfx", "contextlib", "torch.amp", "torch.overrides", "torch.autograd", __name__)
        )
        return on_line if is_watched else None

    sys.settrace(on_call)
    try:
        # An interrupt on an `except` line can leave Python handling that exception for ever. A generator has a state of
        # its own for that, so later tests do not inherit it.
        next(astfx.symbolic_trace(each, example_args=(X,), control_flow=control_flow) for each in [model])
    except BaseException as error:
        return type(error)
    finally:
        sys.settrace(previous)
    return None


def moments(name, count):
    """Lines to stop at: each line of source at its first run and at its last, thinned out to this many."""
    cls, control_flow = MODELS[name]
    first, last = {}, {}

    def note(number, frame):
        place = frame.f_code.co_filename, frame.f_lineno
        first.setdefault(place, number)
        last[place] = number

    trace_until(cls(), control_flow, lambda *_: False)  # which fills the caches
    assert trace_until(cls(), control_flow, note) is None
    found = sorted({*first.values(), *last.values()})
    return found[:: max(1, len(found) // count)]


def harm(name, moment):
    """What an interrupt at this line leaves changed, and where it struck."""
    cls, control_flow = MODELS[name]
    model, struck = cls(), []
    before = world(model)

    def stop(number, frame):
        if number == moment:
            struck.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return number == moment

    # Python drops what a finalizer raises. A real Ctrl-C still comes through then, since astfx notes the signal.
    dropped = []
    with mock.patch.object(sys, "unraisablehook", lambda event: dropped.append(event.exc_type)):
        outcome = trace_until(model, control_flow, stop)
    try:
        found = [what for what, now in world(model).items() if now != before[what]]
    except BaseException:  # a mode that is left on the stack can break every operation
        found = ["function modes"]
    if struck and KeyboardInterrupt not in (outcome, *dropped):
        found.append(f"the interrupt became {outcome}")
    return found, struck


def _repair(filters):
    """So that one interrupt's harm does not count against the next."""
    global CALLS
    CALLS, warnings.filters[:] = 0, filters
    gc.collect()
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    torch._C._set_torch_function_state(torch._C._TorchFunctionState.ENABLED)
    ACTIVE.set(None)
    gc.enable()
    torch.set_grad_enabled(True)
    torch.set_autocast_enabled("cpu", False)


if __name__ == "__main__":
    for each in MODELS:
        tried, harmful, kinds = moments(each, int(sys.argv[1])), 0, collections.Counter()
        filters = list(warnings.filters)
        for number in tried:
            changed, place = harm(each, number)
            if changed:
                print("  ", *place, changed)
                harmful += 1
                kinds.update(changed)
                _repair(filters)
        print(f"{each}: {harmful} of {len(tried)} interrupts did harm", dict(kinds))
