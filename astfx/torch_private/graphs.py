"""Private parts of fx's Graph and code generator."""

from __future__ import annotations

import builtins
import contextlib
import functools
import linecache
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.fx.graph import CodeGen, PythonCode
from torch.fx.node import Argument, Target

G = TypeVar("G", bound=fx.GraphModule)

_TEMPLATE = {**vars(fx.GraphModule({}, fx.Graph())), "_graph": None}
_EMPTY_TABLES = [(name, type(value)) for name, value in _TEMPLATE.items() if isinstance(value, (dict, list, set))]
GRAPH_MODULE_ATTRIBUTES = frozenset(_TEMPLATE) - frozenset(vars(nn.Module())) | {"_wrapped_call"}
"""The attributes that a GraphModule has and other modules do not."""

_LINE_OF_DEF = 4  # in generated code, which starts with three empty lines

is_jit_tracing = torch._C._is_tracing


class ReplaceableCodeGen(CodeGen):
    """A CodeGen whose subclass writes the code that runs; annotated listings stay with torch."""

    def write(self, nodes: Iterable[fx.Node], root: str) -> tuple[str, dict[str, Any], dict[int, int | None]]:
        """The source of `forward`, its globals, and the index of the node on each line after the `def`."""
        raise NotImplementedError

    def _gen_python_code(
        self, nodes: fx.graph._node_list, root_module: str, namespace: fx.graph._Namespace, **options: Any
    ) -> PythonCode:
        if options.get("verbose") or options.get("record_func") or self._body_transformer:
            return super()._gen_python_code(nodes, root_module, namespace, **options)
        source, names, lines = self.write(nodes, root_module)
        return PythonCode(source, names, lines)


def codegen_of(graph: fx.Graph) -> CodeGen:
    return graph._codegen


def last_node(graph: fx.Graph) -> fx.Node:
    """The last node, or the sentinel that stands before the first one; `.next` leads to later nodes."""
    return graph._root.prev


def blank_graph_module(cls: type[G], class_name: str) -> G:
    """A GraphModule that still lacks its graph. torch's constructor would compile one and copy attributes."""
    module = cls.__new__(cls)
    type(module).__name__ = class_name
    own = vars(module)
    own.update(_TEMPLATE)
    for name, table in _EMPTY_TABLES:
        own[name] = table()
    return module


def attach(module: fx.GraphModule, graph: fx.Graph) -> None:
    """`module.graph = graph`, without the detour through `nn.Module.__setattr__`."""
    vars(module)["_graph"] = graph
    graph.owning_module = module
    module.recompile()


def recompile_quickly(module: fx.GraphModule) -> PythonCode | None:
    """`recompile` without the steps that only torch's generator needs. None where that generator has to run."""
    graph = module._graph
    generator = graph._codegen
    if not isinstance(generator, ReplaceableCodeGen) or generator._body_transformer:
        return None
    code = PythonCode(*generator.write(graph.nodes, "self"))
    vars(module).update(_code=code.src, _lineno_map=code._lineno_map, _prologue_start=_LINE_OF_DEF)
    type(module).forward = compile_function(code.src, code.globals)  # type: ignore[method-assign]
    for child in module._modules.values():
        if isinstance(child, fx.GraphModule):
            child.recompile()
    return code


_default_name = functools.lru_cache(maxsize=1024)(fx.Graph()._target_to_str)


def create_node(
    graph: fx.Graph,
    op: str,
    target: Target,
    args: tuple[Argument, ...],
    kwargs: dict[str, Argument],
    name: str | None,
    hint: object,
) -> fx.Node:
    """`Graph.create_node` for a graph without hooks. torch's spends half its time looking for symbolic sizes."""
    if name is None:
        name = _default_name(target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__))
    names = graph._graph_namespace
    node = fx.Node(graph, names.create_name(name, None), op, target, args, kwargs, hint)
    names.associate_name_with_obj(node.name, node)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def graph_of(module: fx.GraphModule) -> fx.Graph:
    return module._graph


def keywords_of_export(reader: FrameType) -> list[str] | None:
    """If this frame is the Interpreter that torch.export runs a GraphModule with: the keywords of the example call."""
    caller = reader.f_back
    if reader.f_code is not fx.Interpreter.__init__.__code__ or caller is None:
        return None
    return list(caller.f_locals.get("kwargs", ())) if caller.f_globals["__name__"] == "torch.export._trace" else None


def has_node_hooks(graph: fx.Graph) -> bool:
    return bool(getattr(graph._owning_module, "_create_node_hooks", None))


def has_plain_codegen(graph: fx.Graph) -> bool:
    return type(graph._codegen) is CodeGen and graph._codegen._body_transformer is None


def is_fx_tracing() -> bool:
    """Whether a stock tracer is running."""
    source = fx._symbolic_trace
    return getattr(source, "is_fx_symbolic_tracing", source.is_fx_tracing)()


def compile_function(source: str, names: dict[str, Any]) -> Callable[..., Any]:
    """The `forward` that the source defines, with the source registered so that TorchScript can read it."""
    forward = fx.graph_module._forward_from_src(source, names)
    weakref.finalize(forward.__code__, _forget_source, forward.__code__.co_filename).atexit = False
    return forward


def _forget_source(key: str) -> None:
    """torch would keep the text of every graph until the process ends."""
    fx.graph_module._loader.eval_cache.pop(key, None)
    linecache.cache.pop(key, None)


_UNPATCHED = [(home, name, getattr(home, name)) for home, name in ((builtins, "min"), (builtins, "max"), (math, "pow"))]


@contextlib.contextmanager
def builtins_unpatched() -> Iterator[None]:
    """torch.export replaces a few of Python's functions while it runs, so a node's target would not match them."""
    patched = [(home, name, getattr(home, name)) for home, name, _ in _UNPATCHED]
    try:
        for each in _UNPATCHED:
            setattr(*each)
        yield
    finally:
        for each in patched:
            setattr(*each)


def share_tensor_tables(source: nn.Module, destination: nn.Module) -> None:
    """From now on the two modules have the same parameters and buffers, whichever of them gets a new one."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(destination)[table] = vars(source)[table]


def real_class(tensor: torch.Tensor) -> type:
    """The tensor's class, or for one of the stand-ins that torch's own tracers use, that of the real tensor."""
    if not type(tensor).__module__.startswith("torch._subclasses."):
        return type(tensor)
    return nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor
