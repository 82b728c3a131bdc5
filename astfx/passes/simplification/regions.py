"""What can be done to a region's call before and after its graphs are simplified."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx.node import Argument

from astfx.analysis.abstract import common_type
from astfx.ir import ops
from astfx.ir.regions import If, Region, Switch, Try, While, result_position, results_of
from astfx.ir.tree import MISSING
from astfx.passes.simplification.editing import Editor
from astfx.passes.simplification.facts import IMMUTABLE, LITERALS, Facts
from astfx.passes.simplification.rules import are_same


def _is_empty(body: fx.GraphModule) -> bool:
    return all(node.op in ("placeholder", "output") for node in body.graph.nodes)


def flatten(call: Any, region: Region, facts: Facts, editor: Editor) -> bool:
    """Put in the call's place the nodes that it runs, if they are known. Returns whether the call is gone."""
    bodies, operands = region.graphs(), call.args[region.leading :]
    outcome = facts.truth(call.args[0]) if isinstance(region, (If, While)) else None
    results: Sequence[Argument]
    if isinstance(region, If) and outcome is not None:
        results = editor.inline(call, bodies["then" if outcome else "orelse"], operands)
    elif isinstance(region, Switch) and (case := f"case_{facts.constant(call.args[0])}") in bodies:
        results = editor.inline(call, bodies[case], operands)
    elif isinstance(region, While) and outcome is False:
        results = operands[: region.carried]
    elif isinstance(region, Try) and _is_empty(bodies["body"]):
        results = (None, *editor.inline(call, bodies["body"], operands))
    elif isinstance(region, If) and facts.type_of(call.args[0]) in IMMUTABLE and all(map(_is_empty, bodies.values())):
        return _as_choices(call, [editor.inline(call, body, operands) for body in bodies.values()], editor)
    else:
        return False
    editor.finish_call(call, results)
    return True


def _as_choices(call: fx.Node, arms: list[Sequence[Argument]], editor: Editor) -> bool:
    results = []
    for if_true, if_false in zip(*arms):
        if type(if_true) is bool and if_false is (not if_true):
            results.append(editor.call_before(call, bool if if_true else operator.not_, call.args[0]))
        else:
            results.append(editor.call_before(call, ops.choose, call.args[0], if_true, if_false))
    for user in call.users:
        if (position := result_position(user)) is not None:
            results[position].meta.update(user.meta)
    editor.finish_call(call, results)
    return True


def learn_arm(call: fx.Node, region: Region, name: str, facts: Facts) -> None:
    """Note what holds in the graph of this name, since the call has got there."""
    if isinstance(region, If):
        facts.learn_truth(call.args[0], name == "then")


def forward_results(call: Any, region: Region, bodies: list[fx.GraphModule], facts: Facts, editor: Editor) -> None:
    """Bypass the region for each result that is one operand or literal on all paths. Note the types of the others."""
    if not isinstance(region, (If, Switch, While)):
        return
    operands = call.args[region.leading :]
    places = {node: at for body in bodies for at, node in enumerate(body.graph.find_nodes(op="placeholder"))}

    def outside(result: Argument) -> Argument:
        if isinstance(result, fx.Node):
            return operands[places[result]] if result in places else MISSING
        return result if type(result) in LITERALS else MISSING

    for user in list(call.users):
        if (position := result_position(user)) is None:
            continue
        if isinstance(region, While):
            result = results_of(bodies[0].graph)[position + 1]
            is_same = isinstance(result, fx.Node) and places.get(result) == position
            first, others = operands[position] if is_same else MISSING, []
        else:
            results = [results_of(body.graph)[position] for body in bodies]
            facts.types[user] = common_type([facts.types.of(each) for each in results], ())
            first, *others = map(outside, results)
        if first is not MISSING and all(are_same(first, other) for other in others):
            editor.replace(user, first)
