"""What a call can do to the process: draw random numbers, change torch's settings, and print."""

from __future__ import annotations

import contextlib
import functools
import io
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch


def _flag(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _autocast(device: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(torch.is_autocast_enabled, device), functools.partial(torch.set_autocast_enabled, device)


# The getter and the setter of each setting.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "the grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "autocast on the CPU": _autocast("cpu"),
    "autocast on CUDA": _autocast("cuda"),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the precision of matrix products": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "the use of deterministic algorithms": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "the number of threads": (torch.get_num_threads, torch.set_num_threads),
    **{f"cudnn.{name}": _flag(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
}


def settings() -> dict[str, Any]:
    """torch's global settings, by the names that reports give them."""
    found = {"inference mode": torch.is_inference_mode_enabled()}
    for name, (read, _) in _SETTINGS.items():
        with contextlib.suppress(RuntimeError):  # torch refuses to name one precision once backends have their own
            found[name] = read()
    return found


@contextlib.contextmanager
def settings_restored() -> Iterator[None]:
    before = settings()
    try:
        yield
    finally:
        now = settings()
        for name, (_, write) in _SETTINGS.items():
            if name in before and now.get(name) != before[name]:
                write(before[name])


def seed(number: int) -> None:
    """Unlike `torch.manual_seed`, this leaves no seed waiting for a device that has not been used yet."""
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(number)


def next_draws() -> dict[str, Any]:
    """A number from each global generator, which tells how far it has come."""
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.is_initialized() and torch.cuda.device_count()))]
    return {
        "the next draw of Python's generator": random.getrandbits(32),
        "the next draw of NumPy's generator": int(np.random.randint(2**31)),
        **{f"the next draw of torch's generator on {each}": _next_draw_on(each) for each in devices},
    }


def _next_draw_on(device: str) -> int:
    if device == "cpu":
        return int(torch.randint(2**31, (), device=device))
    return hash(tuple(torch.cuda.get_rng_state(device).tolist()))  # a real draw would claim memory on every GPU


class _ThreadOutput:
    """Stands in for a stream. It keeps what one thread writes, and passes on what the others write."""

    def __init__(self, stream: Any, kept: io.StringIO) -> None:
        self._stream, self._kept, self._thread = stream, kept, threading.get_ident()

    def write(self, text: str) -> int:
        is_kept = threading.get_ident() == self._thread and not self._kept.closed
        return (self._kept if is_kept else self._stream).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def captured_output() -> Iterator[io.StringIO]:
    """What this thread prints in the block. What it writes to standard error, such as fx's listings, is dropped."""
    with io.StringIO() as printed, io.StringIO() as dropped:
        output, errors = _ThreadOutput(sys.stdout, printed), _ThreadOutput(sys.stderr, dropped)
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):  # type: ignore[type-var]
            yield printed
