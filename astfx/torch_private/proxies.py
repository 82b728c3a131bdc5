"""Private parts of the tracer that records torch.export's graph: its nodes, its subgraphs and its control flow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, fx, nn
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._higher_order_ops.utils import reenter_make_fx
from torch.fx.experimental.proxy_tensor import (
    PreDispatchTorchFunctionMode,
    disable_proxy_modes_tracing,
    get_proxy_mode,
    track_tensor_tree,
)
from torch.utils import _pytree as pytree

from astfx.torch_private.shape_env import settled

ModuleStack = dict[str, tuple[str, str]]

_ROOT = "_export_root"  # where torch.export keeps the exported module in a wrapper of its own


def _tracer() -> Any:
    return get_proxy_mode().tracer  # type: ignore[union-attr]


def unrecorded() -> contextlib.AbstractContextManager[object]:
    """Operations on export's fake tensors give their results, but leave no nodes."""
    return disable_proxy_modes_tracing()


@contextlib.contextmanager
def calls_unwound() -> Iterator[None]:
    """The tracer would not notice that an error has ended the calls of modules."""
    stack = _tracer().module_stack
    depth = len(stack)
    try:
        yield
    finally:
        while len(stack) > depth:
            stack.popitem()


def last_recorded() -> fx.Node:
    """The last node so far, or the sentinel before the first."""
    return _tracer().graph._root.prev


def recorded_after(last: fx.Node) -> list[fx.Node]:
    found = []
    while (last := last.next).op != "root":
        found.append(last)
    return found


def class_name(cls: type | str) -> str:
    return cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}"


def own_stack(stack: dict[str, tuple[str, type | str]]) -> ModuleStack:
    """A module stack of the tracer's, with paths that start at the exported module."""

    def strip(path: str) -> str:
        return path.removeprefix(_ROOT).removeprefix(".")

    return {strip(key): (strip(path), class_name(cls)) for key, (path, cls) in stack.items() if path.startswith(_ROOT)}


def place_of(module: nn.Module) -> tuple[ModuleStack, str]:
    """The calls that are running, down to the module's own, and its path. The tracer skips a GraphModule's call."""
    tracer = _tracer()
    stack = own_stack(tracer.module_stack)
    paths = (path for path, each in tracer.scope_root.named_modules() if each is module)
    if (path := next(paths, None)) is not None:
        stack |= {key: each for key, each in own_stack({path: (path, type(module))}).items() if key not in stack}
    return stack, next(reversed(stack.values()), ("", ""))[0]


def record_body(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | torch.SymInt]) -> fx.GraphModule:
    """A graph of its own for the function. A tensor that it takes from elsewhere becomes a `get_attr` node."""

    def body(*inputs: Tensor | torch.SymInt) -> tuple[Tensor, ...]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_NonStrictTorchFunctionHandler())  # it lets `x[symbol]` work
            # torch would put the start and the end of an autocast block into the outer graph.
            for mode in torch.overrides._get_current_function_mode_stack():
                if isinstance(mode, PreDispatchTorchFunctionMode):
                    stack.enter_context(mock.patch.object(mode, "tracer", _tracer()))
            return tuple(function(*inputs))

    with unrecorded():  # torch goes on to add assertions to the body, and the outer graph would get a part of them
        return reenter_make_fx(body)(*inputs)


def is_tracked(symbol: sympy.Symbol) -> bool:
    """Whether the graph that is being recorded can compute the symbol."""
    return symbol in _tracer().sympy_expr_tracker


def record_cond(
    test: Tensor, arms: Sequence[fx.GraphModule], operands: Sequence[object], results: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Add a `cond` node. Calling the operator would record the arms once more, and outside their conditions."""
    _register(arms, ("true_graph", "false_graph"))
    return _record(torch.ops.higher_order.cond, (test, *arms, tuple(operands)), tuple(results))


def record_while_loop(
    graphs: Sequence[fx.GraphModule], carried: Sequence[Tensor], operands: Sequence[object], results: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Add a `while_loop` node, whose graphs are the test and the body."""
    output: Any = graphs[0].graph.output_node()
    output.args = output.args[0]  # the test's graph gives a tensor, and no tuple
    graphs[0].recompile()
    _register(graphs, ("while_loop_cond_graph", "while_loop_body_graph"))
    return _record(torch.ops.higher_order.while_loop, (*graphs, tuple(carried), tuple(operands)), tuple(results))


def record_operator(operator: Any, args: tuple[object, ...], kwargs: dict[str, object], result: Any) -> Any:
    """Add an operator's node with this result, and do not run its fake kernel."""
    return _record(operator, args, result, kwargs)


def _register(graphs: Sequence[fx.GraphModule], names: Sequence[str]) -> None:
    root = _tracer().root
    number = sum(name.startswith(names[0]) for name, _ in root.named_children())
    for name, graph in zip(names, graphs):
        root.register_module(f"{name}_{number}", graph)


def _record(operator: Any, args: tuple[object, ...], results: Any, kwargs: dict[str, object] | None = None) -> Any:
    tracer = _tracer()
    proxies = pytree.tree_map(lambda each: tracer.unwrap_proxy(settled(each)), args)
    call = tracer.create_proxy("call_function", operator, proxies, kwargs or {})
    return track_tensor_tree(results, call, constant=None, tracer=tracer)


def recorded_so_far() -> tuple[nn.Module, fx.Graph]:
    """The module that has the graph's attributes, and the graph."""
    return _tracer().root, _tracer().graph


def keep(result: Tensor) -> None:
    """Keep the last operation from dead code elimination, which misses a write that the schema does not declare."""
    schema = getattr(last_recorded().target, "_schema", None)
    if schema is not None and not schema.is_mutable:
        torch.ops.aten._assert_tensor_metadata.default(result, dtype=result.dtype)


def keep_message() -> None:
    """Have torch use the assertion that was recorded last, and not add one for the same fact with its own words."""
    if (last := last_recorded()).target is torch.ops.aten._assert_scalar.default:
        last.meta["_fx_runtime_assert_preserve"] = True


def storage_of(tensor: Tensor) -> int:
    """A number that is equal for tensors that share memory."""
    return tensor.untyped_storage()._cdata


class Checkpoint:
    """A point in the recording to go back to."""

    def __init__(self) -> None:
        self._last, self._sources = last_recorded(), dict(_tracer().sympy_expr_tracker)

    def go_back(self) -> bool:
        """Take back the operations since, unless one has written to a tensor. Says whether it did."""
        schemas = {node: getattr(node.target, "_schema", None) for node in recorded_after(self._last)}
        if any(schema and schema.is_mutable and "val" in node.meta for node, schema in schemas.items()):
            return False
        for node in reversed(schemas):
            # The tracer remembers the nodes of symbols, and may use them again.
            if not node.users and not isinstance(node.meta.get("val"), (torch.SymInt, torch.SymBool, torch.SymFloat)):
                node.graph.erase_node(node)
        # It reads a symbol off the newest tensor that has it, which may be gone now.
        _tracer().sympy_expr_tracker.update(self._sources)
        torch._guards.detect_fake_mode().shape_env.pending_fresh_unbacked_symbols.clear()  # type: ignore[union-attr]
        return True
