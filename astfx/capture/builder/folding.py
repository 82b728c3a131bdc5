"""Turning a graph value into a plain one, in three degrees.

    if self.training and x.dim() == 2:
        name = "relu" + "_" * int(x.sum() > 0)
        x = getattr(x, name)()

`fold` computes what needs no data. `self.training` folds to its present value under a guard, and `x.dim() == 2` from
the abstract value of `x`. `x.sum() > 0` does not fold, so the caller gets the graph value back and records or stages
it.

`decide` also takes the example's value, but only on a line that the plan says to specialize. It adds a guard that each
call gives the same value there.

`require` is for a caller that cannot go on without a plain value, as `getattr` cannot without the name. It ends the
attempt, so that the next one finds the line in the plan and `decide` succeeds.

Whatever a guard holds fixed is noted as a path fact, so that the same test later on this path needs no second guard.
"""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx

from astfx import structures
from astfx.analysis.abstract import PLAIN
from astfx.analysis.operators import Metadata, row_of
from astfx.analysis.sizes import is_shape
from astfx.capture.builder import guards, queries
from astfx.capture.builder.constant_evaluation import ConstantEvaluator, NotConstant
from astfx.capture.builder.example_run import Unavailable
from astfx.capture.state import fixes
from astfx.capture.state.signals import Retrace, RunTimeError
from astfx.capture.state.trace import Known, Trace
from astfx.capture.state.values import Choice, GraphValue
from astfx.value import Value

_SPECIALIZED = "a value specialized to the example"


def fold(trace: Trace, value: Value) -> Value:
    """The plain value, if it follows from what a guard can hold fixed; else the graph value."""
    value = trace.resolve(value)
    if type(value) is Choice:
        selector = fold(trace, value.selector)
        return value if isinstance(selector, GraphValue) else fold(trace, value.options[selector])
    if type(value) is not GraphValue:
        return value
    node, evaluation = value.node, ConstantEvaluator(trace)
    if trace.values.peek_type(node) is Tensor:
        return value
    if node.target is operator.not_ and isinstance(flag := node.args[0], fx.Node) and trace.foldable.get(flag):
        # The guard of `not self.training` goes on the flag itself, so that its message has the flag's own value.
        if not isinstance(found := fold(trace, trace.value_of(flag)), GraphValue):
            return not found
    try:
        plain, key = evaluation.run(node)
    except NotConstant:
        return value
    if isinstance(plain, (list, torch.finfo, torch.iinfo)) or callable(plain):
        return value
    for argument in evaluation.arguments:
        trace.values.assumptions[argument].used.add("value")
    if evaluation.unguarded and (Known.GUARDED, key) not in trace.path_facts:
        subject = " and ".join(dict.fromkeys(evaluation.unguarded))
        what = subject if node in trace.foldable else f"a value that depends on {subject}"
        found = " and ".join(dict.fromkeys(evaluation.findings))
        is_direct = node in trace.foldable or row_of(node).reads is not None
        guards.add(trace, node, plain, what, "guarded", found if is_direct else f"{found}, or the result is the same")
        trace.learn((Known.GUARDED, key), True)
        trace.learn(node, plain)
    return plain


def needs_guard(trace: Trace, value: Value) -> bool:
    """Whether this is a mode that has not been tested on this path yet."""
    return type(value) is GraphValue and bool(trace.foldable.get(value.node)) and value.node not in trace.path_facts


def is_specialized(trace: Trace) -> bool:
    """Whether the running line takes its values from the example. It never gets to a handler that is only tried out."""
    return bool(trace.plan.specialized) and not trace.errors.trials and trace.site() in trace.plan.specialized


def decide(trace: Trace, value: Value) -> Value:
    """Like `fold`, but on a line that is to be specialized, take the value from the example."""
    value = fold(trace, value)
    if not isinstance(value, GraphValue) or not is_specialized(trace):
        return value
    if type(value) is Choice:
        selector = decide(trace, value.selector)
        return value if isinstance(selector, GraphValue) else decide(trace, value.options[selector])
    reason = trace.plan.specialized[trace.site()]  # type: ignore[index]
    plain = _in_example(trace, value, reason)
    if not all(structures.is_atom(leaf) for leaf in structures.leaves(plain)):
        return value
    guards.add(trace, value.node, plain, _SPECIALIZED, "specialized", reason or f"the example gives {plain!r}")
    if not isinstance(plain, (list, dict)):
        trace.learn(value.node, plain)
    return plain


def _in_example(trace: Trace, value: GraphValue, reason: str) -> Value:
    """The value that the example gives here. Ends the attempt, or this path, if the example does not get here."""
    if trace.block.path_from(trace.root_block) is None:  # the example may never get here, so its path comes first
        around = [site for site in trace.open_sites if site and site not in trace.plan.specialized]
        if not around:
            trace.unsupported(reason or "this cannot be specialized inside a region", value)
        trace.plan.specialized.update(dict.fromkeys(around, reason))
        trace.signal(Retrace(f"{trace.site()} is specialized, and so is the control flow around it", around))
    try:
        return trace.example_run.value_of(value.node)
    except Unavailable as error:
        trace.unsupported(
            f"{reason or 'this line cannot be specialized'}, and the example cannot give its value: {error}",
            value,
            fixes.wrap(trace.site()) if reason else 'use control_flow="keep"',  # only that option gives no reason
        )
    except Exception as error:
        if trace.is_outdated and trace.recover is not None:
            trace.signal(Retrace("the example fails on a graph that lacks some of the model's state"))
        may_be_caught = trace.block is not trace.root_block or trace.errors.protections
        if not may_be_caught or isinstance(error, fx.proxy.TraceError):  # untraced code has met a graph value
            trace.unsupported(
                f"{reason or 'this line cannot be specialized'}, and the example fails before it: {error!r}",
                value,
                "give an example that the model runs on",
            )
    # A handler may take the example's error, and then the rest of the body is a path that the example does not take.
    guards.add(
        trace, True, False, "whether a call gets to this line", "specialized", "the example raises before this line"
    )
    raise RunTimeError(None)


def require(trace: Trace, value: Value, purpose: str) -> Value:
    """The plain value, which `purpose` cannot do without."""
    value = decide(trace, value)
    while isinstance(value, (GraphValue, Tensor)):
        trace.specialize_line(f"{purpose} must be known while tracing", value)
        value = decide(trace, value)
    return value


def plain_if_rank(trace: Trace, value: Value) -> Value:
    """Code that is memoized by a rank builds a plan for it, which no graph expresses well. So guard the likely rank."""
    node = value.node if type(value) is GraphValue else None
    if node is None or not (row_of(node).reads is Metadata.RANK or (node.target is len and is_shape(node.args[0]))):
        return value
    known = trace.values.peek(node)
    if known is None:
        return require(trace, value, "a rank that is the key of a cache")
    guards.add(trace, node, known.sample, "a rank", "guarded", f"a rank is {known.sample}")
    return known.sample


def learn_truth(trace: Trace, node: fx.Node, holds: bool) -> None:
    """Note what a test's outcome says about this path. A tensor's truth may change in place, so it says nothing."""
    if trace.values.is_a_without_guard(node, bool):
        trace.learn(node, holds)
    elif trace.values.peek_type(node) in PLAIN:
        trace.learn((Known.TRUTH, node), holds)
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], fx.Node):
        return
    if node.target is operator.not_ or node.target is bool:
        learn_truth(trace, node.args[0], holds == (node.target is bool))
    elif (node.target is operator.is_ or node.target is operator.is_not) and node.args[1] is None:
        trace.learn((Known.IS_NONE, node.args[0]), holds == (node.target is operator.is_))


def truth_of_graph_value(trace: Trace, value: GraphValue) -> Value:
    """True, False, or a graph value that a branch can test."""
    node = value.node
    if (Known.TRUTH, node) in trace.path_facts:
        return trace.path_facts[Known.TRUTH, node]
    if trace.path_facts.get((Known.IS_NONE, node)):
        return False
    folded = fold(trace, value)
    if not isinstance(folded, GraphValue):
        return bool(folded)
    if trace.values.peek_type(node) in (tuple, torch.Size) and (length := queries.length_of(trace, value)) is not None:
        return length > 0
    if is_specialized(trace):
        return decide(trace, value if trace.values.peek_type(node) is bool else trace.compute(bool, node))
    return value
