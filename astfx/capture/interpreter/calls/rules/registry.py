"""The table of rules. A rule takes the trace, then the arguments of the function that it stands for."""

from __future__ import annotations

from collections.abc import Callable

from astfx.capture.interpreter.control import forks
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import Choice
from astfx.value import Value

Rule = Callable[..., Value]
RULES: dict[object, Rule] = {}


def rule(*functions: object, distribute: bool = False, takes_optional_keys: bool = False) -> Callable[[Rule], Rule]:
    """Register a rule. With `distribute`, its first argument arrives resolved, and never as a Choice.

    A dict with optional keys has then moved into the graph, unless the rule says that it takes one.
    """

    def register(apply: Rule) -> Rule:
        def distributed(trace: Trace, /, *args: Value, **kwargs: Value) -> Value:
            first = trace.resolve(args[0], takes_optional_keys) if args else None
            if type(first) is Choice:
                return forks.over_options(trace, first, lambda option: distributed(trace, option, *args[1:], **kwargs))
            return apply(trace, first, *args[1:], **kwargs) if args else apply(trace, **kwargs)

        RULES.update(dict.fromkeys(functions, distributed if distribute else apply))
        return apply

    return register
