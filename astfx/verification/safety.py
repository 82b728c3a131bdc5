"""Keeps a call from doing what no copy can take back: running forever, filling the memory or breaking the GPU."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from astfx import structures
from astfx.isolation import CannotRun
from astfx.torch_private.entry_points import OperatorWatch
from astfx.verification import origins
from astfx.verification.calls import Call

# The work that these do once is not the model's, and to stop it half-way would damage the process.
_ONE_OFF = ("importlib", "torch._dynamo.convert_frame", "torch._inductor", "astfx.decorator.")
_MOST_BYTES = 2**30  # of one result, in a call that is much larger than the example
# On a GPU these kernels answer a bad index or probability with an assertion, after which CUDA is of no more use.
_ASSERTING = frozenset(
    """embedding _embedding_bag _embedding_bag_forward_only index _unsafe_index index_select index_put _index_put_impl
    index_add index_copy index_fill index_reduce gather take put scatter scatter_add scatter_reduce masked_scatter
    nll_loss_forward nll_loss2d_forward binary_cross_entropy multi_margin_loss multilabel_margin_loss_forward
    multinomial bernoulli poisson repeat_interleave max_unpool2d max_unpool3d _assert_async""".split()
)


class Runaway(CannotRun):
    """The call has run more lines than it was allowed."""


class TooLarge(CannotRun):
    """The call would need more memory than a made-up one may take."""


class LineBudget:
    """Counts the lines of the model's code that this thread runs, and stops a call that runs too many.

    A loop such as `while x.sum() < 100: x = x * 2` ends for the example, and never for its negative.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.lines, self._limit = 0, limit

    def __enter__(self) -> None:
        self._previous = sys.gettrace()
        sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._previous)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if origins.is_models(frame) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.lines += 1
        if self.lines > self._limit:
            if not _is_one_off(frame):
                raise Runaway(f"it is still running after {self.lines:,} lines, at {origins.location_of(frame)}")
            self.lines = 0
        return self._on_line


def _is_one_off(frame: FrameType | None) -> bool:
    """Whether the frame, or one between it and the comparison, belongs to an import, a compiler or a tracer."""
    while frame is not None and not (home := str(frame.f_globals.get("__name__"))).startswith(str(__package__)):
        if home.startswith(_ONE_OFF):
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def no_device_assertions() -> Iterator[None]:
    """Runs each operation that could assert on a GPU on the CPU first, where it raises an ordinary error."""

    def rehearse(namespace: str, name: str, operator: Any, args: Any, kwargs: Any) -> None:
        if name.rstrip("_") in _ASSERTING and any(map(_is_on_gpu, structures.leaves(args))):
            args, kwargs = structures.map_leaves((args, kwargs), _on_cpu)
            with torch.random.fork_rng(devices=[]):
                operator(*args, **kwargs)

    with OperatorWatch(rehearse) if torch.cuda.is_initialized() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def no_huge_results(call: Call, example: Call) -> Iterator[None]:
    """Stops a call that is much larger than the example before an operation whose result would be huge.

    Attention's memory grows with the square of the length, so a length that the graph tests for can be too much.
    """

    def rehearse(namespace: str, name: str, operator: Any, args: Any, kwargs: Any) -> None:
        has_device = "device" in kwargs or any(map(torch.is_tensor, structures.leaves(args)))
        if namespace == "aten" and has_device and not operator.is_view:
            with contextlib.suppress(Exception):  # a result whose size depends on data cannot be foreseen
                args, kwargs = structures.map_leaves((args, kwargs), _on_meta)
                results = filter(torch.is_tensor, structures.leaves(operator(*args, **kwargs)))
                if (size := sum(each.nbytes for each in results)) > _MOST_BYTES:
                    raise TooLarge(f"{name} would take {size / 2**30:.1f} GiB")

    own, usual = (sum(map(torch.numel, each.tensors())) for each in (call, example))
    with OperatorWatch(rehearse) if own > 3 * usual else contextlib.nullcontext():
        yield


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_like(value, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return torch.Generator()
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
