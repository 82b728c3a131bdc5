"""Whether a call whose guard fails can start again, which it can while it has done nothing that lasts."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Iterable, Iterator

from torch import fx

from astfx.errors import GuardError
from astfx.ir import checks, modes
from astfx.ir.effects import Effects
from astfx.ir.regions import While, region_of
from astfx.torch_private.entry_points import node_position

_GUARDS = (checks.guard, checks.guard_argument)


def failed_before_any_effect(module: fx.GraphModule, error: GuardError) -> bool:
    """Whether the call of `module` that raised this error left no trace."""
    code = module.forward.__code__
    line = next((line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code), None)
    position = None if line is None else node_position(module, line)
    if position is None:
        return False
    effects = Effects(module)
    ran = _in_order(itertools.islice(module.graph.nodes, position + 1), effects)
    return not any(_lasts(node, effects) for node in ran)


def has_guard_after_effect(module: fx.GraphModule) -> bool:
    """Whether some guard of this graph could fail too late for the call to start again."""
    effects = Effects(module)
    late = itertools.dropwhile(lambda node: not _lasts(node, effects), _in_order(module.graph.nodes, effects))
    return any(node.target in _GUARDS for node in late)


def _in_order(nodes: Iterable[fx.Node], effects: Effects) -> Iterator[fx.Node]:
    """The nodes with each region's in its place. A loop's come twice, as its end runs before its start."""
    for node in nodes:
        region = region_of(node, node.graph.owning_module)
        if region is None:
            yield node
            continue
        effects.enter(node, region)
        inner = [each for body in region.graphs().values() for each in _in_order(body.graph.nodes, effects)]
        yield from dict.fromkeys(inner) if not isinstance(region, While) else [*dict.fromkeys(inner)] * 2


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
        if len(written) != 1 or node.op == "call_method" and not str(node.target).endswith("_"):
            return False
        node = written[0]
    return True
