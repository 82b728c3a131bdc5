"""`no_grad`, `autocast` and profiler ranges as pairs of enter and exit nodes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.attention
from torch import fx
from torch.fx.node import has_side_effect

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
    "cuda_stream": torch.cuda.stream,
    "cudnn_flags": torch.backends.cudnn.flags,
    "mkldnn_flags": torch.backends.mkldnn.flags,
    "nnpack_flags": torch.backends.nnpack.flags,
    "sdp_kernel": torch.backends.cuda.sdp_kernel,
    "detect_anomaly": torch.autograd.detect_anomaly,
}

LEAVES_MODE_OPEN = "leaves_mode_open"
"""The key in `meta` of a call that returns with a mode still entered, which its caller has to unwind on an error."""


class _Open(threading.local):
    def __init__(self) -> None:
        self.modes: list[Any] = []


_open = _Open()


@has_side_effect
def enter_mode(kind: str, /, *args: Any, **kwargs: Any) -> Any:
    """Enter the context `MODES[kind](*args, **kwargs)`. The result is for `exit_mode`."""
    mode = MODES[kind](*args, **kwargs)
    mode.__enter__()
    _open.modes.append(mode)
    return mode


@has_side_effect
def exit_mode(mode: Any) -> None:
    # Not always the last: a piece of a split graph leaves its own modes, and `fork_rng` stays open for the next.
    _open.modes = [other for other in _open.modes if other is not mode]
    mode.__exit__(None, None, None)


def depth() -> int:
    """How many modes graphs have entered on this thread and not left."""
    return len(_open.modes)


def unwind(to_depth: int) -> None:
    """Leave the modes that a call entered before it raised."""
    while len(_open.modes) > to_depth:
        exit_mode(_open.modes[-1])


def is_paired(node: fx.Node) -> bool:
    """Whether the node enters or leaves a mode that is entered and left once, in this graph."""
    enter = node.args[0] if node.target is exit_mode else node
    if not isinstance(enter, fx.Node) or enter.target is not enter_mode or not isinstance(enter.args[0], str):
        return False
    return [user.target for user in enter.users] == [exit_mode]


def are_nested(nodes: Iterable[fx.Node], limit: int) -> bool:
    """Whether all modes among the nodes can be spelled as `with` blocks, at most `limit` deep."""
    entered: list[fx.Node] = []
    for node in nodes:
        if node.target is enter_mode:
            entered.append(node)
            if not is_paired(node) or next(iter(node.users)).users or len(entered) > limit:
                return False
        elif node.target is exit_mode and (not entered or entered.pop() is not node.args[0]):
            return False
        elif node.meta.get(LEAVES_MODE_OPEN):
            return False
    return True
