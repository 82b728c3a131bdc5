"""Recognises the While regions that count through a range, so that they can be printed as `for`."""

from __future__ import annotations

import operator
from typing import NamedTuple

from torch import fx
from torch.fx.node import Argument, Target

from astfx.analysis.sizes import is_int, is_size
from astfx.ir import ops
from astfx.ir.nodes import calls, nodes_in
from astfx.ir.regions import While, result_position, results_of


class CountedLoop(NamedTuple):
    position: int  # of the counter, among the carried values
    start: int
    stop: Argument
    bookkeeping: list[fx.Node]  # the nodes of the body that `for` makes needless
    going: fx.Node | None = None  # false after an iteration that ends in `break`


def _operands(value: Argument, *operators: Target) -> tuple[Argument, ...] | None:
    """The two operands, if the value is the result of one of these operators."""
    return value.args if isinstance(value, fx.Node) and calls(value, *operators) and len(value.args) == 2 else None


def counted_loop(call: fx.Node, region: While, may_break: bool = False) -> CountedLoop | None:
    """The range that the loop counts through, or None if it cannot be written as a `for`.

    The loop must be `i = start; while i < stop: ...; i = i + 1`, with a `stop` that the body does not change.
    With `may_break`, the test may also be `i < stop if going else False`.
    """
    body = region.graphs()["body"].graph
    inner = list(body.find_nodes(op="placeholder"))
    test, *results = results_of(body)
    going, exit_test = None, []
    if may_break and isinstance(test, fx.Node) and calls(test, ops.choose) and test.args[2] is False:
        flag, more, _ = test.args
        if not isinstance(flag, fx.Node) or flag in (*inner, more) or len(test.users) > 1 or test in nodes_in(results):
            return None
        going, exit_test, test = flag, [test], more
    if not (compared := _operands(test, operator.lt)) or len(test.users) > 1:
        return None
    step, limit = compared
    if not (added := _operands(step, operator.add, operator.iadd)):
        return None
    counter, stride = added
    if counter not in inner[: region.carried] or type(stride) is not int or stride != 1:
        return None
    if isinstance(limit, fx.Node) and limit not in inner[region.carried :]:
        return None

    first_test, *passed = call.args
    position = inner.index(counter)
    start = passed[position]
    stop = passed[inner.index(limit)] if isinstance(limit, fx.Node) else limit
    if type(start) is not int or not (is_int(stop) or is_size(stop)) or results[position] is not step:
        return None
    if _operands(first_test, operator.lt) != (start, stop) and _operands(first_test, operator.gt) != (stop, start):
        return None

    returned = nodes_in(results)
    # After a `for`, the counter is one less than after the `while`.
    counter_is_read = any(
        (read := result_position(user)) is None or (read == position and user.users) for user in call.users
    )
    if counter_is_read or test in returned:
        return None
    step_is_read = len(step.users) > 2 or returned.count(step) > 1  # by more than the test and the next iteration
    return CountedLoop(position, start, stop, [*exit_test, test, *([] if step_is_read else [step])], going)
