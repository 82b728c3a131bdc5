"""NumPy's arithmetic on constants, as in `int(np.ceil(32 / 7))`. Models use it on sizes."""

from __future__ import annotations

import numpy as np
from torch import fx

from astfx.analysis.execution import run_node
from astfx.analysis.operators import row_of
from astfx.ir.nodes import calls
from astfx.ir.tree import MISSING
from astfx.passes.simplification.facts import LITERALS, Facts, constant_of
from astfx.value import Value

_FUNCTIONS = (np.array, np.asarray, np.prod, np.sum, np.any, np.all, np.max, np.min, np.round)
_METHODS = ("any", "all", "sum", "prod", "max", "min", "item")
_MOST_ITEMS = 64


def evaluate(node: fx.Node, facts: Facts) -> Value:
    """The node's value if it computes with NumPy on constants and does not raise, or MISSING.

    An array can be written to, so it is known only until the next write to anything.
    """
    if node.op == "get_attr":
        value = facts.effects.attribute(node) if str(node.target).startswith("_constant") else None
        return _noted(node, value, facts) if isinstance(value, (np.number, np.bool_)) else MISSING
    is_numpy = isinstance(node.target, np.ufunc) or calls(node, *_FUNCTIONS)
    if not is_numpy and not any(value_of(each, facts) is not MISSING for each in node.all_input_nodes):
        return MISSING
    is_known = is_numpy or row_of(node).is_foldable or (node.op == "call_method" and node.target in _METHODS)
    if not is_known or node.kwargs or facts.effects.of(node):
        return MISSING

    def operand(each: fx.Node) -> Value:
        return facts.constant(each) if (value := value_of(each, facts)) is MISSING else value

    if (operands := constant_of(node.args, operand)) is MISSING:
        return MISSING
    try:
        with np.errstate(all="raise"):
            result = run_node(node, operands, {})
    except Exception:  # the graph raises it or warns of it, when it gets there
        return MISSING
    if isinstance(result, (np.ndarray, np.generic)) and result.size <= _MOST_ITEMS:
        return _noted(node, result, facts)
    return result if type(result) in LITERALS else MISSING


def _noted(node: fx.Node, value: Value, facts: Facts) -> Value:
    facts.put((value, facts.contents if isinstance(value, np.ndarray) else None), "numpy", facts.number(node))
    if isinstance(value, np.bool_):
        facts.learn_truth(node, bool(value))
    return value


def value_of(node: fx.Node, facts: Facts) -> Value:
    found = facts.get("numpy", facts.number(node))
    return found[0] if found is not MISSING and found[1] in (None, facts.contents) else MISSING
