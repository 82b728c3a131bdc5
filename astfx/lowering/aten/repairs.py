"""Changes to a recorded graph, without which later passes of torch's would fail on it."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from astfx.torch_private import proxies
from astfx.torch_private.shape_env import expression_of, settled

_COND, _LOOP, _ATEN = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop, torch.ops.aten
_LOGIC: dict[Any, Any] = {
    operator.and_: _ATEN.logical_and.default,
    operator.or_: _ATEN.logical_or.default,
    torch.sym_not: _ATEN.logical_not.default,
}


def _regions(owner: nn.Module, graph: fx.Graph) -> Iterator[tuple[Any, list[Any]]]:
    """Each `cond` and `while_loop` node with its two bodies, outermost first."""
    for target, start in ((_COND, 1), (_LOOP, 0)):
        call: Any
        for call in graph.find_nodes(op="call_function", target=target):
            bodies: list[Any] = [owner.get_submodule(each.target) for each in call.args[start : start + 2]]
            yield call, bodies
            for body in bodies:
                yield from _regions(body, body.graph)


def _graphs(owner: nn.Module, graph: fx.Graph) -> Iterator[fx.Graph]:
    """The graph and those of all bodies in it, to be edited. Each body is recompiled afterwards."""
    yield graph
    for body in [body for _, pair in _regions(owner, graph) for body in pair]:
        yield body.graph
        body.recompile()


def drop_idle_operands(owner: nn.Module, graph: fx.Graph) -> None:
    """Drop the int operands that have turned out to be fixed, or equal to another. torch cannot name their inputs."""
    for call, bodies in _regions(owner, graph):
        values = [settled(each.meta.get("val")) if isinstance(each, fx.Node) else each for each in call.args[-1]]
        keys = [expression_of(each) if isinstance(each, torch.SymInt) else id(each) for each in values]
        idle = [
            at
            for at, value in enumerate(values)
            if type(value) is int or (isinstance(value, torch.SymInt) and keys.index(keys[at]) < at)
        ]
        for body in bodies if idle else ():
            inputs = list(body.graph.find_nodes(op="placeholder"))[-len(values) :]
            replaced = {
                inputs[at]: values[at] if type(values[at]) is int else inputs[keys.index(keys[at])] for at in idle
            }
            for user in [user for placeholder in replaced for user in placeholder.users]:
                user.args, user.kwargs = _replaced((user.args, user.kwargs), replaced)
            for placeholder in replaced:
                body.graph.erase_node(placeholder)
            body.recompile()
        call.args = (*call.args[:-1], tuple(each for at, each in enumerate(call.args[-1]) if at not in idle))


def _replaced(argument: Any, values: dict[fx.Node, Any]) -> Any:
    return fx.node.map_arg(argument, lambda node: values.get(node, node))


def spell_logic_with_tensors(owner: nn.Module, graph: fx.Graph) -> None:
    """Inductor makes a tensor of one comparison of symbols, but not of several that are joined."""
    for each in _graphs(owner, graph):
        for made in each.find_nodes(op="call_function", target=_ATEN.scalar_tensor.default):
            if made.meta["val"].dtype == torch.bool and getattr(made.args[0], "target", None) in _LOGIC:
                with each.inserting_before(made):
                    made.replace_all_uses_with(_as_tensor(made.args[0], made))
                each.erase_node(made)


def _as_tensor(test: Any, like: fx.Node) -> fx.Node:
    if logic := _LOGIC.get(getattr(test, "target", None)):
        node = like.graph.call_function(logic, tuple(_as_tensor(part, like) for part in test.args))
    else:
        node = like.graph.call_function(_ATEN.scalar_tensor.default, (test,), like.kwargs)
    with proxies.unrecorded():
        node.meta = like.meta | {"val": like.meta["val"].clone()}
    return node


def spell_sums_with_add(owner: nn.Module, graph: fx.Graph) -> None:
    """torch writes `sym_sum` for a size that is a sum, and then cannot save it."""
    for each in _graphs(owner, graph):
        for total in each.find_nodes(op="call_function", target=torch.sym_sum):
            terms: Any = total.args[0]
            partial = terms[0]
            for term in terms[1:]:
                with each.inserting_before(total), proxies.unrecorded():
                    left, right = (x.meta["val"] if isinstance(x, fx.Node) else x for x in (partial, term))
                    partial = each.call_function(operator.add, (partial, term))
                    partial.meta = total.meta | {"val": left + right}
            total.replace_all_uses_with(partial)
            each.erase_node(total)


def prepare_for_onnx(owner: nn.Module, graph: fx.Graph) -> None:
    """In a model with a loop, torch.onnx gives a body that has a branch but no loop an opset that it then rejects.

    So there, a test passes through a loop that never runs.
    """
    regions = list(_regions(owner, graph))
    if torch.onnx.is_in_onnx_export() and any(call.target is _LOOP for call, _ in regions):
        for body in (body for _, bodies in regions for body in bodies):
            branches = body.graph.find_nodes(op="call_function", target=_COND)
            if branches and not body.graph.find_nodes(op="call_function", target=_LOOP):
                _add_idle_loop(body, branches[0])


def _add_idle_loop(body: fx.GraphModule, branch: Any) -> None:
    test, graph = branch.args[0], body.graph

    def add(to: fx.Graph, target: Any, *args: Any) -> fx.Node:
        node = to.call_function(target, args)
        node.meta = {key: branch.meta[key] for key in ("nn_module_stack", "stack_trace") if key in branch.meta}
        node.meta["val"] = (test.meta["val"],) if target is _LOOP else test.meta["val"]
        return node

    for name in "idle_test", "idle_body":
        inner = fx.Graph()
        (flag := inner.placeholder("flag")).meta["val"] = test.meta["val"]
        never = add(inner, _ATEN.logical_xor.default, flag, flag)
        inner.output(never if name == "idle_test" else (never,))
        body.add_module(name, fx.GraphModule({}, inner))
    with graph.inserting_before(branch):
        loop = add(graph, _LOOP, graph.get_attr("idle_test"), graph.get_attr("idle_body"), (test,), ())
        branch.update_arg(0, add(graph, operator.getitem, loop, 0))
    body.recompile()


ALL = (drop_idle_operands, spell_logic_with_tensors, spell_sums_with_add, prepare_for_onnx)
