"""The passes in their order. After a refusal they run again, if some region has another form to try."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from astfx import isolation
from astfx.analysis.shapes.declaration import Declaration
from astfx.errors import GuardError
from astfx.ir.nodes import describe
from astfx.ir.regions import LoweringError
from astfx.lowering.normalizing import aliasing, assembly, growth, liveness, writes
from astfx.lowering.normalizing.results import Normalized, Options, State, StateMode
from astfx.lowering.normalizing.specializing.plan import Plan
from astfx.lowering.normalizing.specializing.state import specialize
from astfx.lowering.normalizing.specializing.values import Raises
from astfx.lowering.normalizing.state import place_state
from astfx.lowering.refusing import Refusal
from astfx.quiet import warnings_ignored
from astfx.torch_private import symbolic
from astfx.value import Value

_MOST_ATTEMPTS = 16


def normalize(
    gm: fx.GraphModule,
    args: Sequence[Value],
    kwargs: Mapping[str, Value] | None,
    declaration: Declaration,
    *,
    carries_may_grow: bool = False,
    max_rounds: int | None = None,
    state: StateMode = "buffers",
    target: str = "torch.export",
    keeps_gradients: bool = False,
) -> Normalized:
    """The graph in normal form. Raises LoweringError, which names `target`, for what has no such form.

    The graph's inputs are flat, as `lowering.inputs` makes them. It is not changed, but the result shares its tensors.
    Where gradients are off, a graph that may turn them on does without them, unless `keeps_gradients`.
    """
    if max_rounds is not None and (type(max_rounds) is not int or max_rounds < 1):
        raise ValueError(f"max_rounds must be a positive integer, not {max_rounds!r}")
    bound = inspect.signature(gm.forward).bind(*args, **(kwargs or {}))
    bound.apply_defaults()
    is_for_inference = not (keeps_gradients or torch.is_grad_enabled())
    plan, options = Plan(), Options(carries_may_grow, max_rounds, state, is_for_inference)
    refusals: list[Refusal] = []
    with isolation.settings_restored(), warnings_ignored(), symbolic.failures_unlogged():
        while not refusals or (len(refusals) < _MOST_ATTEMPTS and plan.extend(refusals[-1])):
            try:
                return _attempt(gm, bound.arguments, declaration, plan, options)
            except Refusal as refusal:
                refusal.node = refusal.node or min(refusal.regions, key=str, default=None)
                refusals.append(refusal)
            except Raises as failure:
                if not refusals:
                    raise _always_raises(failure, target) from None
                break
    raise refusals[-1].for_target(target) from None


def _always_raises(failure: Raises, target: str) -> Exception:
    if issubclass(failure.error, GuardError):
        return GuardError(failure.message)
    place = "" if failure.node is None else f": node {describe(failure.node)}"
    return LoweringError(
        f"{target} cannot express a model that raises on every call like the example{place}\n"
        f"Cause: {failure.error.__name__}: {failure.message}\nFix: give an example on which the model runs"
    )


def _attempt(
    gm: fx.GraphModule, args: dict[str, Value], declaration: Declaration, plan: Plan, options: Options
) -> Normalized:
    program = specialize(gm, args, declaration, plan, options)
    liveness.prune(program, keeps_writes=True)
    reads_values = any(node.target == "item" for node in program.nodes())
    aliasing.require_no_lost_writes(program)
    places = place_state(program, options.state)
    writes.localize_writes(program, program.root)
    if any(loop.growth for loop in program.loops()):
        growth.measure(program, program.root)
        liveness.prune(program)
        growth.into_buffers(program, program.root)
    assembly.tidy(program)
    liveness.prune(program)
    names = {place.node: re.sub(r"\W+", "_", place.name).strip("_") for place in places}
    built = assembly.Assembly(program, gm, names if options.state == "buffers" else {}, names)
    state = tuple(State(each.name, built.targets[each.node], each.value, each.axes) for each in places)
    return Normalized(built.module, state, tuple(dict.fromkeys(program.reset)), tuple(program.notes), reads_values)
