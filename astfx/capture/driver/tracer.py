"""The base of `astfx.Tracer`, and the ways to run a trace from its root."""

from __future__ import annotations

import collections
import copy
import importlib
import inspect
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from astfx import collector, interrupts, structures
from astfx.capture.builder import lifting
from astfx.capture.builder.finishing import mirror
from astfx.capture.builder.finishing.assembly import Assembly
from astfx.capture.builder.finishing.assumptions import Assumptions
from astfx.capture.builder.finishing.shared_globals import shared_globals
from astfx.capture.driver import checkpoints, exclusion, own_methods, roots
from astfx.capture.driver.inputs import Inputs, annotation_of
from astfx.capture.driver.pinning import pinned_modes
from astfx.capture.driver.retry import RetryLoop, traced_call
from astfx.capture.interpreter.calls import module_calls
from astfx.capture.state import objects
from astfx.capture.state.options import Options
from astfx.capture.state.signals import TraceError
from astfx.capture.state.trace import Trace
from astfx.ir.graph import PINNED_MODES, SHARED_GLOBALS, Graph, GraphModule, adopt
from astfx.ir.regions import Region
from astfx.ir.root import CONSTANT_NAMES, ROOT_ATTRIBUTE, Root
from astfx.runtime.active import ACTIVE
from astfx.torch_private import modules, tracing
from astfx.value import Value

Traceable = nn.Module | Callable[..., Value]
ConcreteArgs = Mapping[str, Any] | tuple[Any, ...] | None
_OF_ONE_TRACE = (
    "root",
    "graph",
    "submodule_paths",
    "tensor_attrs",
    "scope",
    "module_stack",
    "num_calls",
    "node_name_to_scope",
)


class Tracer(fx.Tracer):
    """`astfx.Tracer` without `check`, which needs layers above this one, and with its other options in one object."""

    def __init__(
        self,
        autowrap_modules: Sequence[types.ModuleType] = (math,),
        autowrap_functions: Sequence[Callable[..., Any]] = (),
        param_shapes_constant: bool = False,
        options: Options | None = None,
    ) -> None:
        super().__init__(tuple(autowrap_modules), tuple(autowrap_functions), param_shapes_constant)  # type: ignore[arg-type]
        self._autowrapped = ([module.__name__ for module in autowrap_modules], tuple(autowrap_functions))
        self._options = options or Options()

    def trace(self, root: nn.Module | Callable[..., Any], concrete_args: ConcreteArgs = None) -> fx.Graph:
        """The graph of `root`. Its regions and constants are left on `self.root`, for `fx.GraphModule` to find."""
        return trace_with(self, root, concrete_args)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Whether calls of the module stay one node: torch's own layers, and those named in `leaf_modules`."""
        return module_calls.is_torch_layer(m) or module_calls.is_named_leaf(
            self._options.leaf_modules, m, module_qualified_name
        )

    def create_arg(self, a: Value) -> fx.node.Argument:
        """The node argument for a value."""
        stager = ACTIVE.get()
        if stager is None or stager.trace.tracer is not self or not isinstance(a, (Tensor, nn.Module)):
            if structures.is_record(a) and not structures.is_container(a) and not hasattr(a, "__fx_create_arg__"):
                raise NotImplementedError(f"argument of type: {type(a)}")
            return super().create_arg(a)
        stager.trace.sweep()
        return lifting.operand(stager.trace, a)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in _OF_ONE_TRACE}
        return {name: value for name, value in own.items() if name not in tracing.AUTOWRAP_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names, functions = state["_autowrapped"]
        fx.Tracer.__init__(self, tuple(map(importlib.import_module, names)), functions)  # type: ignore[arg-type]
        vars(self).update(state)

    def __copy__(self) -> Tracer:
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        vars(twin).update({name: vars(self)[name] for name in ("root", "graph") if name in vars(self)})
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tracer:
        twin = memo[id(self)] = self.__copy__()
        shared = [self._options, *(vars(self)[name] for name in ("root", "graph") if name in vars(self))]
        for value in shared:  # the options name modules by identity, and a model may be huge
            memo.setdefault(id(value), value)
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin


class Captured(NamedTuple):
    module: GraphModule
    assumptions: Assumptions | None


def _run(
    tracer: fx.Tracer,
    root: Traceable,
    concrete_args: ConcreteArgs,
    options: Options,
    *,
    bare: bool,
    live: bool = False,
    forward: Callable[..., Value] | None = None,
) -> tuple[Trace, Assembly]:
    """Trace `root` until an attempt succeeds, and end the graph with its output node.

    A `bare` graph will run on the model's own modules, as a `live` one does, so the hooks of leaves stay on them.
    """
    if not callable(root) or isinstance(root, type):
        hint = "; make an instance of it first" if isinstance(root, type) else ""
        raise TypeError(f"astfx traces a module or a function, not {root!r}{hint}")
    owner = roots.owner_of(root)
    function: Callable[..., Value]
    if isinstance(owner, nn.Module) and owner is not root:
        module, function, with_hooks = owner, root, False
    elif isinstance(root, nn.Module):
        module, name = modules.without_compilation(root), tracer.traced_func_name
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("a TorchScript module has no Python to trace; trace the module that it was made from")
        function = types.MethodType(forward, module) if forward else getattr(module, name)
        with_hooks = name == "forward" and not live
        tracer.root_module_name = type(module).__name__
    else:
        module, function, with_hooks = nn.Module() if live else roots.holder_of(root), root, False
    tracer.root, tracer.tensor_attrs = module, {}
    tracer.scope, tracer.module_stack = fx.proxy.Scope("", None), collections.OrderedDict()
    tracer.num_calls, tracer.node_name_to_scope = {}, {}
    returns = []

    def body(trace: Trace) -> fx.node.Argument:
        if type(tracer) is not Tracer:
            tracer.submodule_paths = {each: path for path, each in trace.model.modules.items()}
        trace.provenance.add_root(function)
        if not live:  # a live graph is traced again if loading changes what it has folded
            checkpoints.expect_loading(trace)
        inputs = Inputs(trace, (with_hooks and _own_call(module)) or function, concrete_args)
        returns.append(annotation_of(inputs.signature.return_annotation, function))
        entry = root if with_hooks else function  # a wrapper from `torch.compile` has hooks of its own
        return traced_call(trace, lambda: trace.stager.starred(entry)(*inputs.args, **inputs.kwargs))

    attempts = RetryLoop(tracer, module, options, function, body, Graph)
    attempts.plan.hooks_stay, attempts.notes_reads = bare or live, live
    try:
        trace, assembly = attempts.run()
    finally:
        tracer.submodule_paths = None
    _check_names(trace)
    output = tracer.create_node("output", "output", (assembly.result,), {}, type_expr=returns[-1])
    output.meta.pop("stack_trace", None)
    return trace, assembly


def _own_call(module: nn.Module) -> Callable[..., Any] | None:
    """The `__call__` of the module's class, if callers go by its parameters and not by those of `forward`."""
    call = objects.python_method(module, "__call__")
    if call is None or objects.is_torchs(call):
        return None
    code = inspect.unwrap(call).__code__
    passes_arguments_on = code.co_flags & inspect.CO_VARARGS and type(module).forward is not nn.Module.forward
    return None if passes_arguments_on else types.MethodType(call, module)


def _check_names(trace: Trace) -> None:
    """Refuse a graph that needs an attribute of the root under a name that a GraphModule uses itself."""
    own = vars(trace.model.root)
    for name in roots.OF_GRAPH_MODULE:
        if name in own or name in modules.table_holding(trace.model.root, name):
            nodes = (node for node in trace.graph.nodes if node.op in ("get_attr", "call_module"))
            is_named = any(node.target.partition(".")[0] == name for node in nodes)
            if is_named or (id(trace.model.root), name) in trace.plan.state:
                reason = f"the model's attribute {name!r} would hide the GraphModule's own"
                raise TraceError(reason, fix="rename it, or trace nn.Sequential(model)")


def additions(trace: Trace) -> dict[str, Any]:
    """The regions and constants that the finished graph names."""
    named = {node.target for op in ("get_attr", "call_module") for node in trace.graph.find_nodes(op=op, sort=False)}
    found = {name: value for name, value in trace.model.additions.items() if name in named}
    if ROOT_ATTRIBUTE in named:
        found[ROOT_ATTRIBUTE] = Root(trace.model.root, type(trace.model.root))
    return found


def trace_with(
    tracer: fx.Tracer, root: Traceable, concrete_args: ConcreteArgs = None, options: Options | None = None
) -> fx.Graph:
    """Trace through the hooks of any `fx.Tracer`, and leave the graph's regions and constants on its root."""
    chosen = options or (tracer._options if isinstance(tracer, Tracer) else Options())

    def alone() -> Trace:
        with exclusion.claimed(root):
            return _run(tracer, root, concrete_args, chosen, bare=True)[0]

    trace = interrupts.shielded(alone)
    vars(tracer.root).update(additions(trace))  # as children, they would change an nn.Sequential
    return trace.graph


def _on_meta(value: object) -> object:
    """A leaf of an example, without its data. What is neither a tensor nor a plain value becomes None."""
    if isinstance(value, Tensor) and not value.is_nested and not value.is_quantized:
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value if type(value) in structures.LITERALS or isinstance(value, torch.Size) else None


def capture(
    root: Traceable,
    concrete_args: ConcreteArgs = None,
    *,
    options: Options,
    live: bool = False,
    forward: Callable[..., Value] | None = None,
) -> Captured:
    """The GraphModule of `root`.

    A `live` graph works on the model's own modules and leaves the root's hooks to its caller. It comes with the
    assumptions under which it holds. `forward` stands in for the method of that name.
    """

    def alone() -> Captured:
        with exclusion.claimed(root), collector.paused():
            return _capture(root, concrete_args, options, live, forward)

    return interrupts.shielded(alone)


def _capture(
    root: Traceable, concrete_args: ConcreteArgs, options: Options, live: bool, forward: Callable[..., Value] | None
) -> Captured:
    tracer = Tracer(options=options)
    trace, assembly = _run(tracer, root, concrete_args, options, bare=False, live=live, forward=forward)
    holder, added = mirror.view(tracer.root) if live else mirror.mirror(trace), additions(trace)
    if not live:
        own_methods.reconcile(trace, holder)
    for name, value in added.items():
        (modules.children(holder) if isinstance(value, Region) and not live else vars(holder))[name] = value
    name = type(tracer.root).__name__ if isinstance(root, nn.Module) else getattr(root, "__name__", "GraphModule")
    module = adopt(holder, trace.graph, name if name.isidentifier() else "GraphModule")
    if ROOT_ATTRIBUTE in added and not live:
        added[ROOT_ATTRIBUTE].module = module
    example = (tuple(options.example_args or ()), dict(options.example_kwargs or {}))
    module.meta.update(
        tracer="astfx",
        notes=[note.to_dict() for note in assembly.notes()],
        example=structures.map_leaves(example, _on_meta, {}) if options.has_example else None,
    )
    if shared := shared_globals(trace, added):
        module.meta[SHARED_GLOBALS] = shared
    if names := trace.model.names_of_constants():
        module.meta[CONSTANT_NAMES] = names
    if live:
        return Captured(module, Assumptions(trace))
    if pinned := pinned_modes(trace.model):
        module.meta[PINNED_MODES] = pinned
    checkpoints.carry_over(tracer.root, module)
    return Captured(module, None)
