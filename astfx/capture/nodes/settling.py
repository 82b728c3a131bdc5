"""Turning a graph value into a plain one, where a fact, a guard or the example allows it."""

from __future__ import annotations

import operator
import os
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from astfx.capture.basics import objects
from astfx.capture.basics.limits import Retrace, RunTimeError
from astfx.capture.basics.values import Choice, GraphValue
from astfx.capture.inference import kinds
from astfx.capture.inference.facts import Fact
from astfx.capture.nodes import lifting
from astfx.capture.nodes.trace import Trace
from astfx.ir import checks, ops

ARGUMENT = ""
"""In `Facts.settleable`, marks an argument, whose guard stands at the start of the graph."""

_SPECIALIZED = "a value specialized to the example"
_SCALAR_FUNCTIONS = frozenset(
    {*kinds.ARITHMETIC, *kinds.COMPARISONS, operator.not_, operator.is_, operator.is_not, operator.contains}
    | {operator.getitem, operator.index, getattr, len, bool, int, float, str, min, max, abs, round, tuple, isinstance}
    | {ops.text, ops.choose, torch.finfo, torch.iinfo, torch.device, torch.promote_types}
)
_DTYPE_READS = frozenset({"dtype", "is_floating_point", "is_complex", "element_size"})
_SIZE_READS = frozenset({"shape", "size", "numel", "nelement", "len"})
_DEVICE_TESTS = {
    "is_cuda": "cuda",
    "is_cpu": "cpu",
    "is_meta": "meta",
    "is_mps": "mps",
    "is_xpu": "xpu",
    "is_xla": "xla",
}
_ORDINARY = {"is_sparse": False, "is_nested": False, "is_quantized": False, "is_mkldnn": False, "layout": torch.strided}


class _Open(Exception):
    """The value depends on something that only a call supplies."""


def fact_of(trace: Trace, value: Any) -> Fact | None:
    """The fact of a graph value, unless the value may be None on this path."""
    fact = trace.facts.of(value.node)
    return None if fact is None or (fact.optional and trace.knowledge.get(("none", value.node)) is not False) else fact


def type_of(trace: Trace, value: GraphValue) -> type | None:
    kind = trace.kinds.sure(value.node)
    if kind is None:
        fact = fact_of(trace, value)
        if fact is None or (fact.doubtful and not isinstance(fact.sample, (Tensor, tuple))):
            return None
        kind = kinds.kind_of_object(fact.sample)
    trace.facts.rely(value.node, "type")
    return kind


def is_none(trace: Trace, value: GraphValue) -> bool | None:
    known = trace.knowledge.get(("none", value.node))
    if known is not None:
        return known
    kind = trace.kinds.of(value.node) or type_of(trace, value)
    if kind is not None and (
        value.node.op == "placeholder" or value.node in trace.facts.assumptions or value.node in trace.results
    ):
        trace.facts.rely(value.node, "type")
    if value.node.target is getattr and value.node in trace.kinds.presumed:  # its owner may be no tensor after all
        what = f"whether the attribute {value.node.args[1]!r} is None"
        _guard(trace, trace.compute(operator.is_, value.node, None).node, False, what, "guarded", f"{what}: it is not")
        trace.learn(("none", value.node), False)
    return None if kind is None else kind is type(None)


def rank_of(trace: Trace, value: GraphValue) -> int | None:
    fact = fact_of(trace, value)
    if fact is None or fact.doubtful or not isinstance(fact.sample, Tensor):
        return None
    trace.facts.rely(value.node, "type", "rank", "length")
    return fact.sample.ndim


def length_of(trace: Trace, value: GraphValue) -> int | None:
    """The length of a tuple, where no input can change it."""
    if trace.kinds.of(value.node) in (Tensor, list, dict, set, str, range):
        return None
    fact = fact_of(trace, value)
    if fact is None or fact.open_ended or not isinstance(fact.sample, tuple):
        return None
    trace.facts.rely(value.node, "type", "rank", "length")
    return len(fact.sample)


class _Evaluation:
    """Computes a plain expression of modes, dtypes, devices, weights' sizes and `bool` or `str` arguments."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._depth = 0
        self.unguarded: list[str] = []
        self.arguments: list[fx.Node] = []

    def run(self, argument: Any) -> tuple[Any, Hashable]:
        """The value, and a key that is equal for the same expression."""
        if isinstance(argument, (tuple, list)):
            pairs = [self.run(item) for item in argument]
            values = [value for value, _ in pairs]
            return (tuple(values) if isinstance(argument, tuple) else values), tuple(key for _, key in pairs)
        if not isinstance(argument, fx.Node):
            if isinstance(argument, dict) or (
                isinstance(argument, slice) and objects.holds_dynamic(argument, kinds=fx.Node)
            ):
                raise _Open
            return argument, repr(argument)
        self._depth += 1
        if self._depth > 64:
            raise _Open
        return self._node(argument)

    def _node(self, node: fx.Node) -> tuple[Any, Hashable]:
        trace = self._trace
        if node in trace.knowledge:
            return trace.knowledge[node], node
        if node in trace.facts.settleable:
            described = trace.facts.settleable[node]
            if described is ARGUMENT:
                self.arguments.append(node)
            else:
                self.unguarded.append(described)
            return trace.facts.objects[node], node
        if node.op == "get_attr" and node.target in trace.model.additions:
            constant = trace.model.additions[node.target]
            if objects.is_atom(constant) or isinstance(constant, type):
                return constant, node
        if node.op not in ("call_function", "call_method") or node in trace.results or not node.args:
            raise _Open
        first, target = node.args[0], node.target
        name: Any = target if node.op == "call_method" else getattr(target, "__name__", "")
        if target is getattr:
            name = node.args[1]
        if isinstance(first, fx.Node) and isinstance(name, str):
            found = self._of_tensor(node, first, name)
            if found is not None:
                return found
        if node.kwargs or not (
            node.op == "call_method" or target in _SCALAR_FUNCTIONS or objects.package_of(target) == "math"
        ):
            raise _Open
        args, key = self.run(node.args)
        if node.op == "call_method" and not isinstance(args[0], (str, torch.Size)):
            raise _Open
        try:
            return (getattr(args[0], name)(*args[1:]) if node.op == "call_method" else target(*args)), (target, key)  # type: ignore
        except Exception:
            raise _Open from None

    def _of_tensor(self, node: fx.Node, tensor: fx.Node, name: str) -> tuple[Any, Hashable] | None:
        trace, facts = self._trace, self._trace.facts
        if name in _SIZE_READS and tensor.op == "get_attr" and len(node.all_input_nodes) == 1:
            if trace.plan.ranks_change:
                raise _Open
            what, fact = f"the size of {tensor.target}", facts.of(node)
        elif (
            name in _DTYPE_READS
            and trace.kinds.of(tensor) is not torch.dtype
            and (tensor in facts.objects or not trace.tensors.uses_autocast)
        ):
            whole = None if trace.tensors.dtypes_change else facts.of(tensor)
            if whole is None or whole.doubtful or not isinstance(whole.sample, Tensor):
                return None
            what, fact = "a dtype", facts.of(node)
        elif name in _ORDINARY and facts.of(tensor) is not None:
            what, fact = "a tensor's layout", Fact(_ORDINARY[name])
        elif name == "device" or name in _DEVICE_TESTS:
            device = self._device(tensor)
            what, fact = "a device", Fact(device if name == "device" else device.type == _DEVICE_TESTS[name])
        else:
            return None
        if fact is None:
            raise _Open
        self.unguarded.append(what)
        trace.tensors.are_guarded = True
        return fact.sample, (name, tensor, repr(node.args[1:]))

    def _device(self, tensor: fx.Node) -> torch.device:
        """Follow first operands back to a real tensor or to an operation that names its device."""
        trace, trail = self._trace, []
        while tensor not in trace.facts.devices:
            trail.append(tensor)
            named = tensor.kwargs.get("device") or {"cpu": "cpu", "cuda": "cuda:0"}.get(tensor.target)  # type: ignore
            if tensor.target == "to" and tensor.args[1:] and trace.kinds.of(tensor.args[1]) in (str, torch.device):
                named = tensor.args[1]
            sources = trace.facts.alternatives(tensor) if tensor in trace.results else tensor.all_input_nodes
            sources = [*sources, trace.facts.like.get(tensor)]
            sources = [
                each for each in sources if isinstance(each, fx.Node) and trace.kinds.of(each) not in kinds.PLAIN
            ]
            if isinstance(trace.facts.objects.get(tensor), Tensor):
                with trace.paused():
                    trace.facts.devices[tensor] = trace.facts.objects[tensor].device
            elif named is not None:
                trace.facts.devices[tensor] = torch.device(_Evaluation(trace).run(named)[0])
            elif sources:
                tensor = sources[0]
            elif tensor.op == "call_function" and trace.kinds.sure(tensor) is Tensor:
                trace.facts.devices[tensor] = torch.get_default_device()
            else:
                raise _Open
        trace.facts.devices.update(dict.fromkeys(trail, trace.facts.devices[tensor]))
        return trace.facts.devices[tensor]


def _guard(trace: Trace, node: Any, expected: Any, what: str, kind: str, detail: str) -> None:
    site = trace.site()
    where = f" at {os.path.basename(site.file)}:{site.line}" if site else ""
    guard = trace.keep(trace.compute(checks.guard, node, lifting.operand(trace, expected), what + where))
    trace.note(kind, detail, guard.node)  # no handler of the model's sees its error


def settle(trace: Trace, value: Any) -> Any:
    """The plain value, if it follows from facts that a guard can hold fixed; else the graph value."""
    value = trace.resolve(value)
    if type(value) is Choice:
        selector = settle(trace, value.selector)
        return value if isinstance(selector, GraphValue) else settle(trace, value.options[selector])
    if type(value) is not GraphValue:
        return value
    node, evaluation = value.node, _Evaluation(trace)
    if trace.kinds.of(node) is Tensor:
        return value
    try:
        plain, key = evaluation.run(node)
    except _Open:
        return value
    if isinstance(plain, (list, torch.finfo, torch.iinfo)) or callable(plain):
        return value
    for argument in evaluation.arguments:
        trace.facts.assumptions[argument].used.add("value")
    if evaluation.unguarded and ("guarded", key) not in trace.knowledge:
        subject = " and ".join(dict.fromkeys(evaluation.unguarded))
        what = subject if node in trace.facts.settleable else f"a value that depends on {subject}"
        _guard(trace, node, plain, what, "guarded", f"{what} is {plain!r}")
        trace.learn(("guarded", key), True)
        trace.learn(node, plain)
    return plain


def needs_guard(trace: Trace, value: Any) -> bool:
    """Whether this is a mode that has not been tested on this path yet."""
    return (
        type(value) is GraphValue and bool(trace.facts.settleable.get(value.node)) and value.node not in trace.knowledge
    )


def is_specialized(trace: Trace) -> bool:
    """Whether the running line takes its values from the example. It never gets to a handler that is only tried out."""
    return bool(trace.plan.specialized) and not trace.errors.trials and trace.site() in trace.plan.specialized


def decide(trace: Trace, value: Any) -> Any:
    """Like `settle`, but on a line that is to be specialized, take the value from the example."""
    value = settle(trace, value)
    if not isinstance(value, GraphValue) or not is_specialized(trace):
        return value
    if type(value) is Choice:
        selector = decide(trace, value.selector)
        return value if isinstance(selector, GraphValue) else decide(trace, value.options[selector])
    reason = trace.plan.specialized[trace.site()]  # type: ignore[index]
    plain = _in_example(trace, value, reason)
    if not all(objects.is_atom(leaf) for leaf in objects.leaves(plain)):
        return value
    _guard(trace, value.node, plain, _SPECIALIZED, "specialized", reason or f"the example gives {plain!r}")
    if not isinstance(plain, (list, dict)):
        trace.learn(value.node, plain)
    return plain


def _in_example(trace: Trace, value: GraphValue, reason: str) -> Any:
    if trace.block.path_from(trace.root_block) is None:  # the example may never get here, so its path comes first
        around = [site for site in trace.open_sites if site and site not in trace.plan.specialized]
        if not around:
            trace.limit(reason or "this cannot be specialized inside a region", value)
        trace.plan.specialized.update(dict.fromkeys(around, reason))
        trace.signal(Retrace())
    try:
        return trace.concrete.value_of(value.node)
    except Exception as error:
        if trace.block is trace.root_block and not trace.errors.protections:
            trace.limit(
                f"{reason or 'this line cannot be specialized'}, and the example fails before it: {error!r}",
                value,
                "give an example that the model runs on",
            )
    # A handler may take the example's error, and then the rest of the body is a path that the example does not take.
    _guard(trace, True, False, "whether a call gets to this line", "specialized", "the example raises before this line")
    raise RunTimeError(None)


def require(trace: Trace, value: Any, purpose: str) -> Any:
    """The plain value, which `purpose` cannot do without."""
    value = decide(trace, value)
    if isinstance(value, (GraphValue, Tensor)):
        trace.limit(f"{purpose} must be known while tracing", value, sites=[trace.site()])
    return value


def plain_if_rank(trace: Trace, value: Any) -> Any:
    """Code that is memoized by a rank builds a plan for it, which no graph expresses well. So guard the likely rank."""
    node = value.node if type(value) is GraphValue else None
    if node is None or not (
        node.target == "dim" or node.args[1:] == ("ndim",) or (node.target is len and kinds.is_shape(node.args[0]))
    ):
        return value
    fact = trace.facts.of(node)
    if fact is None:
        return require(trace, value, "a rank that is the key of a cache")
    _guard(trace, node, fact.sample, "a rank", "guarded", f"a rank is {fact.sample}")
    return fact.sample


def learn_truth(trace: Trace, node: fx.Node, holds: bool) -> None:
    """Note what a test's outcome says about this path. A tensor's truth may change in place, so it says nothing."""
    kind = trace.kinds.of(node)
    if kind is bool:
        trace.learn(node, holds)
    elif kind in kinds.PLAIN:
        trace.learn(("truth", node), holds)
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], fx.Node):
        return
    if node.target is operator.not_ or node.target is bool:
        learn_truth(trace, node.args[0], holds == (node.target is bool))
    elif (node.target is operator.is_ or node.target is operator.is_not) and node.args[1] is None:
        trace.learn(("none", node.args[0]), holds == (node.target is operator.is_))


def truth_of_graph_value(trace: Trace, value: GraphValue) -> Any:
    """True, False, or a graph value that a branch can test."""
    node = value.node
    if ("truth", node) in trace.knowledge:
        return trace.knowledge["truth", node]
    if trace.knowledge.get(("none", node)):
        return False
    settled = settle(trace, value)
    if not isinstance(settled, GraphValue):
        return bool(settled)
    if trace.kinds.of(node) in (tuple, torch.Size) and (length := length_of(trace, value)) is not None:
        return length > 0
    if is_specialized(trace):
        return decide(trace, value if trace.kinds.of(node) is bool else trace.compute(bool, node))
    return value
