"""Checks that the graph which a pass gave still has each effect, and that no node has moved across one."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch import fx

from astfx.analysis.effects import Effect, Effects
from astfx.analysis.effects.present import PresentEffects
from astfx.ir import modes, ops
from astfx.ir.nodes import describe, leaves_in
from astfx.ir.tree import fetch
from astfx.passes.binding import ORIGIN, Sealed
from astfx.passes.constraints import Constraints, is_unseen_write

_FIX = "If the pass is meant to do that, call apply_pass with check=False."


class PassError(RuntimeError):
    """A pass has changed what a graph does."""


def audit(result: fx.GraphModule, constraints: Constraints, held_before: Collection[str]) -> None:
    """Raise PassError, which names the node. `held_before` are the paths that the graph named before the pass."""
    calls = dict(_calls_in_order(result, held_before))
    position = {node: number for number, node in enumerate(calls)}
    found: dict[fx.Node, fx.Node] = {}
    new: list[fx.Node] = []
    for node in calls:
        if isinstance(seal := calls[node].called_module(node), Sealed):  # it stands for its region and nothing else
            call = constraints.nodes.get(seal.origin, node)
            if call is not node and (node.kwargs or len(node.args) + len(seal.bound) != len(call.args)):
                raise PassError(
                    f"the pass has changed the number of arguments of {describe(call)}. That node is a branch or a "
                    "loop and no layer, so have the pass skip it; the pass runs on the graphs inside it by themselves."
                )
            found.setdefault(call, node)
            continue
        original = constraints.nodes.get(node.meta.get(ORIGIN, ""))
        if original is None or original in found or not _is_same_call(original, node):
            new.append(node)
        elif _may_differ(original, node, constraints) and not _covers(calls[node].of(node), original, constraints):
            raise PassError(f"after the pass, {describe(original)} has lost its effect. {_FIX}")
        else:
            found[original] = node
            if original not in constraints.effects and calls[node].of(node):  # it may have been fused with one
                new.append(node)
    for original in constraints.position:
        earlier = [each for each in constraints.earlier[original] if each in found]
        last = max(earlier, key=lambda each: position[found[each]], default=None)
        limit = -1 if last is None else position[found[last]]
        if original in constraints.effects and original not in found:
            # A pass may spell an effect in another way, as when it fuses a batch norm into its convolution.
            fitting = [node for node in new if _covers(calls[node].of(node), original, constraints)]
            if not fitting:
                raise PassError(f"the pass has removed {describe(original)}, which has an effect. {_FIX}")
            found[original] = min(fitting, key=lambda node: (position[node] < limit, node.target != original.target))
            new.remove(found[original])
        if original in constraints.shared_writes and is_unseen_write(found[original], calls[found[original]]):
            raise PassError(f"after the pass, {describe(original)} writes to a copy that nothing else sees. {_FIX}")
        if original in constraints.own_writes and original in found and found[original].graph is result.graph:
            if _reaches_older_tensor(found[original], calls[found[original]], position):
                raise PassError(f"after the pass, {describe(original)} changes a tensor that others see. {_FIX}")
        if last is not None and original in found and position[found[original]] < limit:
            raise PassError(f"the pass has {_move(last, original)}. {_FIX}")


def _calls_in_order(module: fx.GraphModule, held_before: Collection[str]) -> Iterator[tuple[fx.Node, Effects]]:
    """Also those that the pass moved into graphs of their own, as a partitioner does."""
    effects = PresentEffects(module)
    for node in module.graph.nodes:
        called = fetch(module, str(node.target)) if node.op == "call_module" else None
        if isinstance(called, fx.GraphModule) and node.target not in held_before:
            yield from _calls_in_order(called, held_before)
        elif node.op not in ("placeholder", "output") and node.target is not ops.after:
            yield node, effects


def _is_same_call(original: fx.Node, node: fx.Node) -> bool:
    """Passes copy `meta` to nodes of their own, so the name alone is no proof."""
    if node.op == "call_module":
        return original.op == "call_module" or original.target is ops.call_module
    return node.op == original.op and (node.target == original.target or node.op == "get_attr")


def _may_differ(original: fx.Node, node: fx.Node, constraints: Constraints) -> bool:
    """Whether the pass may have switched an effect off, by swapping the layer or by changing a literal."""
    before, after = (
        [repr(leaf) for leaf in leaves_in(each.args, each.kwargs) if not isinstance(leaf, fx.Node)]
        for each in (original, node)
    )
    return original in constraints.effects and (node.op == "call_module" or before != after)


def _covers(effect: Effect, original: fx.Node, constraints: Constraints) -> bool:
    """Whether a node with this effect can stand for the original."""
    wanted = constraints.effects[original]
    if effect.unknown or wanted.unknown:
        # Whoever replaces an opaque call for its result knows more about that call than astfx does.
        return effect.unknown or bool(original.users)
    return all(has or not needs for has, needs in zip(effect, wanted))


def _reaches_older_tensor(write: fx.Node, effects: Effects, position: dict[fx.Node, int]) -> bool:
    """Whether the node writes to an input, to the model's state, or to a tensor that is read again later."""
    for value in effects.of(write).writes:
        while value.target is ops.after and isinstance(value.args[0], fx.Node):
            value = value.args[0]
        is_read_again = any(user.op == "output" or position.get(user, -1) > position[write] for user in value.users)
        if is_read_again or not value.op.startswith("call"):
            return True
    return False


def _move(earlier: fx.Node, later: fx.Node) -> str:
    if later.target in (modes.enter_mode, modes.exit_mode):
        return f"moved {describe(earlier)} across {describe(later)}, so it runs in another mode"
    if earlier.target in (modes.enter_mode, modes.exit_mode):
        return f"moved {describe(later)} across {describe(earlier)}, so it runs in another mode"
    return f"put {describe(later)} before {describe(earlier)}, though their order matters because of an effect"
