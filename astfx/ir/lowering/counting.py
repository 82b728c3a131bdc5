"""Recognises the While regions that count through a range, so that they can be printed as `for`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from torch import fx

from astfx.ir.regions import While, result_position, results_of


class CountedLoop(NamedTuple):
    position: int  # of the counter, among the carried values
    start: int
    stop: Any
    bookkeeping: list[fx.Node]  # the nodes of the body that `for` makes needless


def _is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and any(node.target is target for target in targets) and len(node.args) == 2


def _is_int(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return type(value) is int
    return value.target is len or value.target is operator.index or (value.target == "size" and len(value.args) == 2)


def counted_loop(call: fx.Node, region: While) -> CountedLoop | None:
    """The loop must be `i = start; while i < stop: ...; i = i + 1`, with a `stop` that the body does not change."""
    body = region.graphs()["body"].graph
    inner = list(body.find_nodes(op="placeholder"))
    test, *results = results_of(body)
    if not _is_call(test, operator.lt) or not _is_call(step := test.args[0], operator.add, operator.iadd):
        return None
    (counter, stride), limit = step.args, test.args[1]
    if counter not in inner[: region.carried] or type(stride) is not int or stride != 1 or len(test.users) > 1:
        return None
    if isinstance(limit, fx.Node) and limit not in inner[region.carried :]:
        return None
    position = inner.index(counter)
    start, stop = call.args[1 + position], call.args[1 + inner.index(limit)] if isinstance(limit, fx.Node) else limit
    if type(start) is not int or not _is_int(stop) or results[position] is not step:
        return None
    first = call.args[0]
    starts_alike = (_is_call(first, operator.lt) and first.args == (start, stop)) or (  # type: ignore[union-attr]
        _is_call(first, operator.gt) and first.args == (stop, start)  # type: ignore[union-attr]
    )
    returned: list[fx.Node] = []
    fx.node.map_arg(results, returned.append)
    if (
        not starts_alike
        or test in returned
        or any(result_position(user) in (None, position) for user in call.users if user.users)
    ):
        return None
    step_is_read = len(step.users) > 2 or returned.count(step) > 1
    return CountedLoop(position, start, stop, [test] if step_is_read else [test, step])
