"""Keeps a trial run of a model from reaching the process around it: its settings, its output and the other ranks.

`verify` makes such runs, and so does the tracer when it needs the example's values.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TextIO

import torch

from astfx import interrupts
from astfx.torch_private import threads
from astfx.value import Value

_Accessors = tuple[Callable[[], Value], Callable[[Value], object]]


class CannotRun(BaseException):
    """The call must not go on. It is no `Exception`, so the model's own handlers let it pass."""


def _of(read: Callable[..., Value], write: Callable[..., object], *subject: object) -> _Accessors:
    return functools.partial(read, *subject), functools.partial(write, *subject)


def _autocast_depth() -> int:
    """torch tells it only when it changes. `map` makes both calls from C, so no interrupt can come between them."""
    steps = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    return min(map(operator.methodcaller("__call__"), steps))


def _set_autocast_depth(depth: int) -> None:
    torch.clear_autocast_cache()
    while (now := _autocast_depth()) != depth:
        torch.autocast_increment_nesting() if now < depth else torch.autocast_decrement_nesting()


_DEVICES = {"cpu": "the CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}
# The getter and the setter of each setting.
_SETTINGS: dict[str, _Accessors] = {
    "the grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    **{
        f"autocast on {name}": _of(torch.is_autocast_enabled, torch.set_autocast_enabled, device)
        for device, name in _DEVICES.items()
    },
    **{
        f"autocast's dtype on {name}": _of(torch.get_autocast_dtype, torch.set_autocast_dtype, device)
        for device, name in _DEVICES.items()
    },
    "autocast's cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    "the number of open autocast blocks": (_autocast_depth, _set_autocast_depth),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the precision of matrix products": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "the use of deterministic algorithms": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "the number of threads": (torch.get_num_threads, torch.set_num_threads),
    **{
        f"cudnn.{name}": _of(getattr, setattr, torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic")
    },
}


def settings() -> dict[str, Value]:
    """torch's global settings, by the names that reports give them."""
    found = {"inference mode": torch.is_inference_mode_enabled()}
    for name, (read, _) in _SETTINGS.items():
        with contextlib.suppress(RuntimeError):  # torch refuses to name one precision once backends have their own
            found[name] = read()
    return found


def apply_settings(wanted: dict[str, Value]) -> None:
    """Set those of the given settings that are different now."""
    now = settings()
    for name, (_, write) in _SETTINGS.items():
        if name in wanted and now.get(name) != wanted[name]:
            write(wanted[name])


def settings_restored() -> interrupts.undoing:
    return interrupts.undoing(functools.partial(apply_settings, settings()))


@contextlib.contextmanager
def intercepted(interceptor: threads.Interceptor) -> Iterator[None]:
    """Have the function run each of this thread's operations in the block."""
    with interrupts.undoing(threads.Stacks().restore):
        threads.intercept(interceptor)
        yield


def _unless_collective(operator: threads.Operator, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    name = operator.__name__.partition(".")[0]
    if "c10d" in operator.namespace or name == "shard_dim_alltoall":
        raise CannotRun(f"it would send the collective {name.rstrip('_')} to other ranks")
    return operator(*args, **kwargs)


def no_collectives() -> contextlib.AbstractContextManager[None]:
    """The other ranks are not making the same calls, so a collective would hang, or be taken for one of theirs."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return intercepted(_unless_collective) if has_ranks else contextlib.nullcontext()


def has_no_copy(value: object) -> bool:
    """Whether a deep copy fails, as for a lock or a file. A weak proxy would be copied into a second object."""
    if type(value) in weakref.ProxyTypes:
        return True
    try:
        copy.deepcopy(value)
    except Exception:
        return True
    return False


class _ThreadOutput:
    """Stands in for a stream. It keeps what one thread writes, and passes on what the others write."""

    def __init__(self, stream: TextIO, kept: io.StringIO) -> None:
        self._stream, self._kept, self._thread = stream, kept, threading.get_ident()

    def write(self, text: str) -> int:
        is_kept = threading.get_ident() == self._thread and not self._kept.closed
        return (self._kept if is_kept else self._stream).write(text)

    def __getattr__(self, name: str) -> Value:
        return getattr(self._stream, name)


@contextlib.contextmanager
def captured_output() -> Iterator[io.StringIO]:
    """What this thread prints in the block. What it writes to standard error, such as fx's listings, is dropped."""
    kept = {"stdout": io.StringIO(), "stderr": io.StringIO()}

    def remove() -> None:
        """Another thread's stand-in may lie over ours. Whichever thread ends last takes both away."""
        for name, buffer in kept.items():
            buffer.close()
            while type(stream := getattr(sys, name)) is _ThreadOutput and stream._kept.closed:
                setattr(sys, name, stream._stream)

    with interrupts.undoing(remove):
        for name, buffer in kept.items():
            setattr(sys, name, _ThreadOutput(getattr(sys, name), buffer))
        yield kept["stdout"]
