"""`no_grad`, `autocast` and profiler ranges as pairs of enter and exit nodes."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention

MODES: dict[str, Callable[..., Any]] = {
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "set_grad_enabled": torch.set_grad_enabled,
    "inference_mode": torch.inference_mode,
    "autocast": torch.autocast,
    "record_function": torch.profiler.record_function,
    "sdpa_kernel": torch.nn.attention.sdpa_kernel,
    "fork_rng": torch.random.fork_rng,
    "device": torch.device,
    "cuda_device": torch.cuda.device,
    "cudnn_flags": torch.backends.cudnn.flags,
}


class _Open(threading.local):
    def __init__(self) -> None:
        self.modes: list[Any] = []


_open = _Open()


def enter_mode(kind: str, /, *args: Any, **kwargs: Any) -> Any:
    """Enter the context `MODES[kind](*args, **kwargs)`. The result is for `exit_mode`."""
    mode = MODES[kind](*args, **kwargs)
    mode.__enter__()
    _open.modes.append(mode)
    return mode


def exit_mode(mode: Any) -> None:
    if _open.modes and _open.modes[-1] is mode:
        _open.modes.pop()
    mode.__exit__(None, None, None)


def unwinding(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function leave the modes that it entered when it raises."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        depth = len(_open.modes)
        try:
            return forward(*args, **kwargs)
        except BaseException:
            while len(_open.modes) > depth:
                exit_mode(_open.modes[-1])
            raise

    return run
