"""Whether a call whose guard fails can start again, which it can while it has done nothing that lasts."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Iterable
from typing import NamedTuple

from torch import fx

from astfx.analysis.effects import Effects
from astfx.errors import GuardError
from astfx.ir import checks, modes
from astfx.ir.guards import is_guard
from astfx.ir.regions import While, all_graphs, region_of
from astfx.torch_private.entry_points import node_position


def failed_before_any_effect(module: fx.GraphModule, error: GuardError) -> bool:
    """Whether the call of `module` that raised this error left no trace."""
    code = module.forward.__code__
    line = next((line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code), None)
    position = None if line is None else node_position(module, line)
    if position is None:
        return False
    so_far = _summary(itertools.islice(module.graph.nodes, position + 1), Effects(module))
    # A region may have effects after its guards. Any other code that raised may have had them before.
    return not so_far.has_effect or (not so_far.has_late_guard and _is_from_own_guard(module, error))


def _is_from_own_guard(module: fx.GraphModule, error: GuardError) -> bool:
    own = {body.forward.__code__ for body in all_graphs(module)}
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(code for code in reversed(codes) if code.co_filename != checks.__file__) in own


def has_guard_after_effect(module: fx.GraphModule) -> bool:
    """Whether some guard of this graph could fail too late for the call to start again."""
    return _summary(module.graph.nodes, Effects(module)).has_late_guard


class _Summary(NamedTuple):
    """Of a run of nodes, with those of its regions."""

    has_effect: bool = False
    has_guard: bool = False
    has_late_guard: bool = False

    def then(self, later: _Summary) -> _Summary:
        return _Summary(
            self.has_effect or later.has_effect,
            self.has_guard or later.has_guard,
            self.has_late_guard or later.has_late_guard or (self.has_effect and later.has_guard),
        )


def _summary(nodes: Iterable[fx.Node], effects: Effects) -> _Summary:
    total = _Summary()
    for node in nodes:
        region = region_of(node, node.graph.owning_module)
        if region is None:
            total = total.then(_Summary(_lasts(node, effects), is_guard(node)))
            continue
        effects.enter(node, region)
        inner = _summary((each for body in region.graphs().values() for each in body.graph.nodes), effects)
        total = total.then(inner.then(inner) if isinstance(region, While) else inner)  # a loop's start follows its end
    return total


def _lasts(node: fx.Node, effects: Effects) -> bool:
    only_raises = getattr(node.target, "__module__", None) == checks.__name__
    if only_raises or node.target in (modes.enter_mode, modes.exit_mode):  # a graph unwinds its modes
        return False
    effect = effects.of(node)
    return bool(effect._replace(writes=())) or not all(_is_own(written, effects) for written in effect.writes)


def _is_own(node: fx.Node, effects: Effects) -> bool:
    """Whether only this call can see the value. An in-place operation gives back what it wrote to."""
    while not effects.is_fresh(node):
        written = effects.of(node).writes
        if len(written) != 1 or (node.op == "call_method" and not str(node.target).endswith("_")):
            return False
        node = written[0]
    return True
