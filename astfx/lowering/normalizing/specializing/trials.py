"""What can be known of an operation whose kernel takes no symbolic sizes, from runs at plain ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import fx

from astfx.analysis.shapes import values
from astfx.analysis.shapes.calls import Calls
from astfx.analysis.shapes.sizes import Size, evaluate, is_size
from astfx.analysis.shapes.state import State
from astfx.analysis.shapes.values import UNKNOWN, Abstract, TensorValue


def result_at_plain_sizes(calls: Calls, node: fx.Node, given: Abstract, state: State) -> Abstract:
    """Its dtypes and ranks, with a new symbol for each size, if all the runs that succeed agree on those."""
    symbols, found = state.facts.symbols, []
    used = {symbol for part in values.walk(given) for symbol in getattr(part, "free_symbols", ())}
    inner = [symbol for symbol in used if not symbols.info[symbol].is_input]
    points: list[dict[Any, int]] = [{}, *(dict.fromkeys(used, size) for size in (1, 64))]
    # The hint of a size that depends on data is arbitrary, and it may have to equal another size.
    points += [dict.fromkeys(inner, symbols.hints[symbol]) for symbol in used if inner]
    for point in points:
        with contextlib.suppress(ArithmeticError):
            args, kwargs = values.map_symbolic(given, functools.partial(_value_at, symbols.hints | point))
            own = state.fork()
            found.append(own.resolved(calls.result(node, args, kwargs, own)))
    found = [each for each in found if each is not UNKNOWN]
    if len({_resized(each, lambda size: 0) for each in found}) != 1:
        return UNKNOWN
    return _resized(found[0], lambda size: symbols.fresh(hint=symbols.hint(size)))


def _value_at(point: dict[Any, int], symbolic: Any) -> int:
    return evaluate(symbolic, point) if is_size(symbolic) else True


def _resized(value: Abstract, size: Callable[[Size], Size]) -> Abstract:
    if type(value) is TensorValue:
        return value.sized(map(size, value.shape))
    return values.rebuilt(value, lambda part: _resized(part, size)) if isinstance(value, tuple) else UNKNOWN
