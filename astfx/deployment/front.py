"""What the exports to all targets start with: the model's graph, with one input for each tensor of the example."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from astfx import isolation, structures
from astfx.api import symbolic_trace
from astfx.ir.graph import GraphModule
from astfx.lowering.inputs import Flat, Input
from astfx.lowering.layouts import split
from astfx.quiet import warnings_ignored
from astfx.randomness import generators_restored
from astfx.value import Value
from astfx.verification.calls import Call
from astfx.verification.sandbox import Sandbox

Model = nn.Module | Callable[..., Value]


def example_of(model: Model, args: Sequence[Value], kwargs: Mapping[str, Value] | None) -> Call:
    """The example call. Raises TypeError for the mistakes that are common in making one."""
    if not callable(model) or isinstance(model, type):
        hint = "; make an instance of it first" if isinstance(model, type) else ""
        raise TypeError(f"astfx exports a module, a function or a traced graph, not {model!r}{hint}")
    if type(args) not in (tuple, list):
        raise TypeError(f"args must be a tuple of arguments, not a {type(args).__name__}; for one argument write (x,)")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    return Call(tuple(args), dict(kwargs or {}))


@contextlib.contextmanager
def for_inference() -> Iterator[None]:
    """Export is for inference, whatever the caller's mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def trace(model: Model, example: Call) -> fx.GraphModule:
    """Trace the model, unless it is a graph of astfx's already."""
    if isinstance(model, GraphModule):
        return model
    # A copy has no object in two places, so the graph does not rest on two arguments being one.
    layout, leaves = split(example)
    args, kwargs = layout.build(leaf.detach() for leaf in leaves)
    return symbolic_trace(model, example_args=args, example_kwargs=kwargs)


def widened(flat: Flat) -> Flat:
    """The same graph with an example in which the sizes that are 1, and may be more, are 2.

    At size 1 torch's kernels take shortcuts that hold for that size only. But only the model knows which of these sizes
    is a batch, and which is its one channel or is there to be broadcast. So it is tried on larger inputs.
    """
    groups: dict[int, set[str]] = {}
    for each in flat.inputs:
        for position, axis in enumerate(each.axes):
            can_be_two = axis.scale == 1 and axis.offset == 0 and axis.high != 1
            if axis.example == 1 and axis.symbol and can_be_two and isinstance(each.example, Tensor):
                groups.setdefault(position, set()).add(axis.symbol)
    if not groups:
        return flat
    chosen: set[str] = set()
    with contextlib.suppress(isolation.CannotRun), warnings_ignored(), isolation.no_collectives():
        ranks_for = _trial_runs(flat)
        wanted = ranks_for(flat.inputs)
        # Sizes at one position, such as those of a batch, can mostly change only together.
        for symbols in (groups[position] for position in sorted(groups)) if wanted is not None else ():
            for tried in (symbols, *({each} for each in sorted(symbols) if len(symbols) > 1)):
                # One larger size alone might fit by chance, as it does in `x.expand(2, -1)`.
                trials = ([_widen(each, chosen | tried, size) for each in flat.inputs] for size in (2, 3))
                if not tried <= chosen and all(ranks_for(each) == wanted for each in trials):
                    chosen |= tried
    return dataclasses.replace(flat, inputs=tuple(_widen(each, chosen, 2) for each in flat.inputs))


def _trial_runs(flat: Flat) -> Callable[[Sequence[Input]], list[int] | None]:
    """A function that gives the ranks of the graph's results for some inputs, or None if it raises for them."""
    sandbox = Sandbox(flat.module, flat.module, [])

    def ranks_for(inputs: Sequence[Input]) -> list[int] | None:
        twin = sandbox.copy(flat.module)
        try:
            with generators_restored(), isolation.settings_restored(), isolation.captured_output():
                result = twin(*sandbox.copy([each.example for each in inputs]))
        except Exception:
            return None
        finally:
            sandbox.world.restore()
        return [each.dim() for each in structures.walk(result) if isinstance(each, Tensor)]

    return ranks_for


def _widen(given: Input, symbols: set[str], size: int) -> Input:
    repeats = [size if axis.symbol in symbols and axis.example == 1 else 1 for axis in given.axes]
    if not isinstance(given.example, Tensor) or size not in repeats:
        return given
    axes = tuple(dataclasses.replace(axis, example=axis.example * count) for axis, count in zip(given.axes, repeats))
    return Input(given.name, given.example.repeat(repeats), axes)
