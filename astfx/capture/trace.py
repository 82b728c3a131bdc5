"""The state of one attempt at tracing, and the one way to add a node."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from torch import fx, nn

from astfx.capture import kinds, ledgers, limits
from astfx.capture.ages import Ages, Past
from astfx.capture.blocks import Block, Staged, inputs_of
from astfx.capture.facts import Facts
from astfx.capture.journal import Changes, Contents, Homes, Journal, Knowledge, Mark, Memory
from astfx.capture.limits import Limit, Note, Plan, Signal, TraceError
from astfx.capture.model import Model
from astfx.capture.options import Options
from astfx.capture.stack_traces import StackTraces
from astfx.capture.values import UNBOUND, Choice, GraphValue, Lost, Maybe, Spread
from astfx.errors import Location
from astfx.ir import checks
from astfx.runtime.active import ACTIVE
from astfx.torch_private import graphs, tracing

_UNBOUND_LOCAL = (
    "cannot access local variable {!r} where it is not associated with a value"
    if sys.version_info >= (3, 11)
    else "local variable {!r} referenced before assignment"
)
_NO_KEYWORDS: dict[str, Any] = {}
_VIEWS = {type(getattr(cls(), name)()): name for cls in (dict, OrderedDict) for name in ("keys", "values", "items")}
_RECORDING_HOOKS = ("create_proxy", "create_node", "create_arg", "proxy")


def overrides(tracer: fx.Tracer, hook: str) -> bool:
    """Whether the tracer has a version of this method that is neither torch's nor astfx's."""
    method = getattr(tracer, hook)
    return not getattr(method, "__module__", "").startswith(("torch.fx.proxy", "torch.fx._symbolic_trace", "astfx."))


class Trace:
    # Set by the attempt. Lower layers reach higher ones through these, so that imports go one way.
    stager: Any
    concrete: Any

    def __init__(self, tracer: fx.Tracer, root: nn.Module, options: Options, plan: Plan) -> None:
        self.tracer, self.graph, self.options, self.plan = tracer, tracer.graph, options, plan
        self.model = Model(root)
        self.failure: Signal | None = None
        self.is_outdated = False
        """Whether the plan has grown, so that this attempt is only good for finding more."""
        self.notes: dict[fx.Node | Note, Note] = {}
        """What `explain` will list. A note under a node counts only if the node stays."""

        # The graph so far
        self.block = self.root_block = Block()
        self.open_sites: list[Location | None] = []
        """The staged constructs that the running code is inside."""
        self.regions: dict[fx.Node, Staged] = {}
        self.results: dict[fx.Node, tuple[Staged, int]] = {}
        self.spare: set[fx.Node] = set()
        """The tracer's own nodes, which stay only if something uses them."""
        self.attached: dict[fx.Node, list[fx.Node]] = {}
        """Spare nodes that stay as long as another does."""
        self.attributes: dict[str, GraphValue] = {}
        self.variable_names: dict[fx.Node, str] = {}
        self.stack_traces = StackTraces()
        self.parameter_proxies: dict[str, Any] = {}
        """The cache that `Tracer.getattr` takes."""
        self.start = self._last = graphs.last_node(self.graph)
        self._is_direct = not any(overrides(tracer, hook) for hook in _RECORDING_HOOKS)
        self._count = 0

        # What is known of its values
        self.kinds = kinds.Kinds()
        self.facts = Facts(self.results, plan.ranks_change)
        self.knowledge: dict[Hashable, Any] = {}
        self.memory: dict[Hashable, Any] = {}
        self.implied: dict[fx.Node, Any] = {}
        self.tensors = ledgers.Tensors()

        # The model's Python
        self.journal = Journal()
        self.ages = Ages(self.journal, root)
        self.homes = Homes()
        """Where an object lives now, by its id: in the graph, or in the object that it was merged into."""
        self.arguments = ledgers.Arguments()
        self.errors = ledgers.Errors()
        self.python = ledgers.PythonObjects()
        self.reads: ledgers.Reads | None = None

    def emit(
        self,
        op: str,
        target: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] = _NO_KEYWORDS,
        *,
        name: str | None = None,
        spare: bool = False,
    ) -> GraphValue:
        """Add a node whose arguments are node arguments already."""
        if not spare and (self.errors.watchers or self.arguments.unwritten or self.arguments.variables):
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
        if spare:
            self.spare.add(node)
        return GraphValue(node, tracer)

    def compute(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> GraphValue:
        """A spare call of a function."""
        return self.emit("call_function", function, args, name=name, spare=True)

    def prepare_for_error(self) -> None:
        """Record what has to be in place if the next node raises."""
        self.stager.flush()
        for watcher in self.errors.watchers:
            watcher()

    def proxies(self, argument: Any) -> Any:
        return fx.node.map_arg(argument, self.tracer.proxy)  # type: ignore[arg-type]

    def value_of(self, argument: Any) -> Any:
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
        self.kinds.infer(node)
        if node.op != "placeholder" and (text := self.stack_traces.current()):
            node.meta["stack_trace"] = text
        self._count += 1
        if self._count > self.options.max_nodes:
            self.refuse(
                f"the graph has grown past {self.options.max_nodes} nodes", "if that is intended, raise max_nodes"
            )

    def get_attr(self, path: str, value: Any) -> GraphValue:
        """The one node that reads this attribute of the graph's root. It ends up outside all regions."""
        found = self.attributes.get(path)
        if found is None:
            found = self.attributes[path] = self.emit("get_attr", path, spare=True)
            self.kinds.set(found.node, kinds.kind_of_object(value))
            self.facts.objects[found.node] = value
        return found

    def constant(self, value: Any) -> GraphValue:
        return self.get_attr(self.model.constant(value), value)

    def add_region(self, staged: Staged) -> None:
        name = self.model.fresh_name(f"{staged.kind}_region")
        staged.node = self.emit("call_module", name, spare=True).node
        self.regions[staged.node] = staged
        self.facts.forget(staged.node)

    def add_result(self, staged: Staged, per_block: Sequence[Any]) -> GraphValue:
        """A further result of a region, from a node argument or UNSET for each of its blocks."""
        for block, argument in zip(staged.blocks, per_block):
            block.results.append(argument)
        result = self.compute(_pending_result, name="getitem")
        self.results[result.node] = (staged, len(staged.results))
        staged.results.append(result.node)
        options = self.facts.alternatives(result.node)
        if options and all(isinstance(each, fx.Node) and each in self.facts.items for each in options):
            self.facts.items[result.node] = list(
                dict.fromkeys(item for each in options for item in self.facts.items[each] if isinstance(item, Hashable))
            )
        if staged.kind != "transform":
            self.kinds.set(result.node, *self.kinds.common(self.facts.alternatives(result.node)))
        return result

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    def resolve(self, value: Any) -> Any:
        """What an operation on the value really works on."""
        while True:
            cls = type(value)
            if cls is GraphValue:
                return value
            if id(value) in self.homes:
                value = self.homes[id(value)]
            elif cls is list and len(value) == 1 and type(value[0]) is Spread:  # as a starred target has it
                return value[0].items
            elif cls is Maybe:
                value = self.require_bound(value, "UnboundLocalError", _UNBOUND_LOCAL.format(value.variable))
            elif cls is Choice and value.selector.node in self.knowledge:
                value = value.options[self.knowledge[value.selector.node]]
            elif cls in _VIEWS and id(viewed := gc.get_referents(value)[0]) in self.homes:
                value = self.stager.method(viewed, _VIEWS[cls])()
            elif cls in weakref.ProxyTypes:
                value = value.__repr__.__self__
            elif cls is np.ndarray and id(value.base) in self.homes:
                self.limit("a view of an array is used after the array was handed to the graph", fix="copy the view")
            elif cls is Lost:
                value.complain()
            else:
                return value

    def require_bound(self, value: Maybe, error: str, message: str) -> Any:
        flag = value.is_bound.node
        if self.knowledge.get(flag) is not True:
            self.emit("call_function", checks.check, (flag, error, message))
            self.learn(flag, True)
        return value.value

    def learn(self, key: Hashable, value: Any = UNBOUND) -> None:
        """Note something that holds on this path from here on; with no value, forget it."""
        self.journal.store(Knowledge(self.knowledge, key), value)

    def remember(self, key: Hashable, value: Any = UNBOUND) -> None:
        self.journal.store(Memory(self.memory, key), value)

    def contents(self, container: Any) -> Contents:
        slot = Contents(container, self.homes)
        slot.born = self.ages.born(container)
        return slot

    def will_change(self, container: Any) -> None:
        while isinstance(container, np.ndarray) and isinstance(container.base, np.ndarray):
            container = container.base
        self.arguments.note_change(container)
        self.journal.touch(self.contents(container))

    def past(self, mark: Mark) -> Past:
        return Past(self.ages, mark, self.homes)

    def rewind(self, mark: Mark, past: Past) -> Changes:
        """Undo the changes to objects older than the mark, and say what they were. Younger ones stay as they are."""
        changes = self.journal.rewind(mark)
        young = [key for key, change in changes.items() if not past.has_slot(change.slot)]
        for key in young:
            slot, _, after = changes.pop(key)
            slot.write(after)
        return changes

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call as the model's code would."""
        return self.stager.callee(function)(*args, **kwargs)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Run plain Python on real tensors."""
        token = ACTIVE.set(None)
        try:
            with tracing.without_torch_function():
                yield
        finally:
            ACTIVE.reset(token)

    def site(self) -> Location | None:
        """The line of the model's code that is running."""
        frame = next(limits.user_frames(), None)
        return frame and limits.location_of(frame)

    def note(self, kind: str, detail: str, node: fx.Node | None = None, site: Location | None = None) -> None:
        note = Note(kind, site or self.site(), detail)
        self.notes[note if node is None else node] = note

    def signal(self, signal: Signal) -> NoReturn:
        """End the attempt. The first signal counts, even if the model's code swallows it."""
        self.failure = self.failure or signal
        raise signal

    def limit(self, reason: str, value: Any = None, fix: str = "", sites: Sequence[Location | None] = ()) -> NoReturn:
        """Give up on the running code. Specializing `sites`, or else keeping a callee opaque, may get further."""
        fix = fix or "move this into a function and mark that with @astfx.wrap"
        error = TraceError(reason, self.site(), self.cause(value), fix)
        callees = [limits.Callee.running_in(frame) for frame in limits.user_frames()]
        self.signal(Limit(error, [site for site in sites if site], callees))

    def refuse(self, reason: str, fix: str = "") -> NoReturn:
        """Give up on the whole trace."""
        self.signal(Limit(TraceError(reason, self.site(), fix=fix)))

    def cause(self, value: Any) -> str:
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
                sources = inputs_of([self.results[node][0].test, self.facts.alternatives(node)])
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        return f"the value comes from {pending[-1].name!r}, which is computed when the graph runs"


def _pending_result() -> None:
    """The target of a region's result until assembly, when its position is final."""
