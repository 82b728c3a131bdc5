"""The graph of one attempt, and the one way to add a node to it."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from torch import fx, nn
from torch.fx.node import Argument, Target

from astfx.analysis.values import Values
from astfx.capture.state.blocks import Block, StagedRegion, as_argument, inputs_of
from astfx.capture.state.model import Model
from astfx.capture.state.plan import Plan
from astfx.capture.state.stack_traces import StackTraces
from astfx.capture.state.values import UNSET, Choice, GraphValue, Marker
from astfx.torch_private import graphs, tracing
from astfx.value import Value

_NO_KEYWORDS: dict[str, Argument] = {}
_RECORDING_HOOKS = ("create_proxy", "create_node", "create_arg", "proxy")


def overrides(tracer: fx.Tracer, hook: str) -> bool:
    """Whether the tracer has a version of this method that is neither torch's nor astfx's."""
    method = getattr(tracer, hook)
    return not getattr(method, "__module__", "").startswith(("torch.fx.proxy", "torch.fx._symbolic_trace", "astfx."))


class Recorder(abc.ABC):
    """It knows nodes and their values, and nothing of the Python that they come from."""

    def __init__(self, tracer: fx.Tracer, root: nn.Module, plan: Plan, max_nodes: int) -> None:
        self.tracer, self.graph, self.model = tracer, tracer.graph, Model(root)
        self.block = self.root_block = Block()
        self.regions: dict[fx.Node, StagedRegion] = {}
        self.results: dict[fx.Node, tuple[StagedRegion, int]] = {}
        self.removable: set[fx.Node] = set()
        """The tracer's own nodes, which stay only if something uses them."""
        self.attached: dict[fx.Node, list[fx.Node]] = {}
        """Removable nodes that stay as long as another does."""
        self.attributes: dict[str, GraphValue] = {}
        self.variable_names: dict[fx.Node, str] = {}
        self.values = Values(plan.ranks_change)
        self.stack_traces = StackTraces()
        self.start = self._last = graphs.last_node(self.graph)
        self._is_direct = not any(overrides(tracer, hook) for hook in _RECORDING_HOOKS)
        self._room = max_nodes

    @abc.abstractmethod
    def prepare_for_error(self) -> None:
        """Record what has to be in place if the next node raises."""

    @abc.abstractmethod
    def _overflow(self) -> NoReturn: ...

    def emit(
        self,
        op: str,
        target: Target,
        args: tuple[Argument, ...] = (),
        kwargs: dict[str, Argument] = _NO_KEYWORDS,
        *,
        name: str | None = None,
        removable: bool = False,
    ) -> GraphValue:
        """Add a node to the current block. Its arguments must be node arguments already.

        A node that is not `removable` may raise, so what the model has changed by now is written out before it.
        """
        if not removable:
            self.prepare_for_error()
        tracer = self.tracer
        if self._is_direct:
            node = graphs.create_node(self.graph, op, target, args, kwargs, name, None)
            tracer.node_name_to_scope[node.name] = (tracer.scope.module_path, tracer.scope.module_type)
            if tracer.module_stack:
                node.meta["nn_module_stack"] = dict(tracer.module_stack)
            self._adopt(node)
        else:
            node = tracer.create_proxy(op, target, self.proxies(args), dict(self.proxies(kwargs)), name).node
            self.sweep()
        if removable:
            self.removable.add(node)
        return GraphValue(node, tracer)

    def compute(self, function: Callable[..., Value], *args: Argument, name: str | None = None) -> GraphValue:
        """A removable call of a function."""
        return self.emit("call_function", function, args, name=name, removable=True)

    def keep(self, value: GraphValue) -> GraphValue:
        """Make a removable node stay. Unlike with `emit`, nothing has been prepared for its error."""
        self.removable.discard(value.node)
        return value

    def proxies(self, argument: Argument) -> Value:
        return fx.node.map_arg(argument, self.tracer.proxy)  # type: ignore[arg-type]

    def value_of(self, argument: Argument) -> Value:
        """The inverse of lifting: the same nesting, with a graph value for each node."""
        return fx.node.map_arg(argument, lambda node: GraphValue(node, self.tracer))  # type: ignore

    def sweep(self) -> None:
        """Take in the nodes that the tracer's hooks have made."""
        last = graphs.last_node(self.graph)
        while self._last is not last:
            self._adopt(self._last.next)

    def own_nodes(self) -> list[fx.Node]:
        """All the nodes that this attempt has added to the graph."""
        nodes, node = [], self.start.next
        while node.op != "root":
            nodes.append(node)
            node = node.next
        return nodes

    def discard(self) -> None:
        """Take this attempt's nodes out of a graph that goes on being used."""
        for node in self.own_nodes():
            node.args, node.kwargs = (), {}
        for node in self.own_nodes():
            self.graph.erase_node(node)

    def resume_after(self, node: fx.Node) -> None:
        self._last = node

    def rename(self, node: fx.Node, name: str) -> None:
        if self._is_direct:  # other tracers know their nodes by name
            scope = self.tracer.node_name_to_scope.pop(node.name)
            tracing.rename_node(node, name)
            self.tracer.node_name_to_scope[node.name] = scope

    def _adopt(self, node: fx.Node) -> None:
        self._last = node
        self.block.nodes.append(node)
        self.values.add_node(node)
        if node.op != "placeholder" and (text := self.stack_traces.current()):
            node.meta["stack_trace"] = text
        self._room -= 1
        if self._room < 0:
            self._overflow()

    def get_attr(self, path: str, value: Value) -> GraphValue:
        """The one node that reads this attribute of the graph's root. It ends up outside all regions."""
        found = self.attributes.get(path)
        if found is None:
            found = self.attributes[path] = self.emit("get_attr", path, removable=True)
            self.values.declare_object(found.node, value)
        return found

    def constant(self, value: Value) -> GraphValue:
        return self.get_attr(self.model.constant(value), value)

    def add_region(self, staged: StagedRegion) -> None:
        """Add the node that calls a region. Assembly makes the module that it names."""
        name = self.model.fresh_name(f"{staged.kind}_region")
        staged.node = self.emit("call_module", name, removable=True).node
        self.regions[staged.node] = staged
        self.values.declare_unknown(staged.node)

    def add_result(self, staged: StagedRegion, per_block: Sequence[Argument | Marker]) -> GraphValue:
        """A further result of a region, from a node argument or UNSET for each of its blocks."""
        for block, argument in zip(staged.blocks, per_block):
            block.results.append(argument)
        result = self.compute(_pending_result, name="getitem")
        self.results[result.node] = (staged, len(staged.results))
        staged.results.append(result.node)
        if staged.kind == "transform":
            self.values.declare_unknown(result.node)
        else:
            test = staged.test if staged.kind == "if" else None
            self.values.declare_one_of(result.node, self.alternatives(result.node), test)
        return result

    def alternatives(self, result: fx.Node) -> list[Argument]:
        """The node arguments that a region's result may be."""
        staged, index = self.results[result]
        found = [block.results[index] for block in staged.blocks]
        if staged.kind == "while":
            found.append(staged.initial[index])
        return [as_argument(each) for each in found if each is not UNSET]

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Have new nodes go into this block."""
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    def cause(self, value: Value) -> str:
        """Why a value is not known while tracing."""
        if isinstance(value, Choice):
            value = value.selector
        if type(value) is not GraphValue:
            return ""
        pending, seen = [value.node], {value.node}
        for node in pending:
            if node.op == "placeholder":
                return f"the value depends on the argument {str(node.target).lstrip('*')!r}"
            sources = node.all_input_nodes
            if node in self.results:
                sources = inputs_of([self.results[node][0].test, self.alternatives(node)])
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        return f"the value comes from {pending[-1].name!r}, which is computed when the graph runs"


def _pending_result() -> None:
    """The target of a region's result until assembly, when its position is final."""
