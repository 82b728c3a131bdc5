"""The walk over the nodes of a traced graph and of its regions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx.node import Argument

from astfx import structures
from astfx.ir import checks, ops
from astfx.ir.nodes import calls
from astfx.ir.regions import UNUSED, Checkpoint, If, Region, Switch, Try, While, all_graphs, region_of
from astfx.ir.tree import fetch
from astfx.lowering.normalizing.blocks import Block, statements_in
from astfx.lowering.normalizing.specializing import loops, objects, opaque, scalars, sequences
from astfx.lowering.normalizing.specializing.branches import fork, perform, switch
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.values import UNREAD, Raises, tuple_of
from astfx.lowering.refusing import Refusal
from astfx.value import Value


def run(builder: Builder, module: fx.GraphModule, operands: Sequence[Value]) -> Value:
    """What the graph returns for one value per placeholder."""
    values: dict[fx.Node, Value] = dict(zip(module.graph.find_nodes(op="placeholder"), operands))
    outer = builder.origin
    try:
        for node in module.graph.nodes:
            if node.op == "placeholder":
                continue
            if node.op == "output":
                return _unread_at(node, _argument(builder, node.args[0], values))
            builder.origin = node
            try:
                values[node] = _node(builder, module, node, values)
            except (Refusal, Raises) as error:
                error.node = error.node or node
                raise
    finally:
        builder.origin = outer


def enter(builder: Builder, module: fx.GraphModule, operands: Sequence[Value]) -> Value:
    """Like `run`, for the graph of a function that the present node calls."""
    builder.entered.append(builder.origin)
    try:
        return run(builder, module, operands)
    finally:
        builder.entered.pop()


def _unread_at(node: fx.Node, results: Value) -> Value:
    unused = node.meta.get(UNUSED)
    return tuple(UNREAD if at in unused else each for at, each in enumerate(results)) if unused else results


def _argument(builder: Builder, argument: Argument, values: dict[fx.Node, Value]) -> Value:
    """A list or a dict that is spelled in a node's arguments is a new object each time."""
    cls = type(argument)
    if cls is fx.Node:
        return values[argument]  # type: ignore[index]
    if cls in structures.LITERALS:
        return argument
    convert = functools.partial(_argument, builder, values=values)
    if isinstance(argument, tuple):
        return tuple_of(cls, [convert(each) for each in argument])
    if isinstance(argument, list):
        return builder.listed([convert(each) for each in argument])
    if isinstance(argument, dict):
        return builder.make(dict, {convert(key): convert(each) for key, each in argument.items()})
    if isinstance(argument, slice):
        return slice(*map(convert, (argument.start, argument.stop, argument.step)))
    return objects.imported(builder, argument)


def _node(builder: Builder, module: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Value]) -> Value:
    target: Any = node.target
    if node.op == "get_attr":
        path, _, name = target.rpartition(".")
        builder.owners.setdefault(id(owner := fetch(module, path)), (owner, path))
        return builder.apply(getattr, owner, name)
    args = [_argument(builder, each, values) for each in node.args]
    if (region := region_of(node, module)) is not None:
        return _region(builder, node, region, args)
    if (
        node.args
        and isinstance(first := node.args[0], fx.Node)
        and first.op == "call_module"
        and type(args[0]) is tuple
    ):
        if region_of(first, module) and type(args[-1]) is int:
            return args[0][args[1]]
    kwargs = {name: _argument(builder, each, values) for name, each in node.kwargs.items()}
    if node.op == "call_module":
        return builder.apply(ops.call_module, fetch(module, target), *args, **kwargs)
    return builder.apply(target, *args, **kwargs)


def _region(builder: Builder, call: fx.Node, region: Region, args: list[Value]) -> Value:
    graphs, operands = list(region.graphs().values()), args[region.leading :]
    arms = [functools.partial(run, builder, graph, operands) for graph in graphs]
    if isinstance(region, (If, Switch, While)) and args[0] is UNREAD:
        args[0] = 0
    if isinstance(region, If):
        return fork(builder, scalars.truth(builder, args[0]), arms[0], arms[1])
    if isinstance(region, Switch):
        return perform(builder, lambda: switch(builder, sequences.as_index(builder, args[0]), arms))
    if isinstance(region, While):
        fixed = operands[region.carried :]

        def iteration(carried: Sequence[Value]) -> tuple[Value, tuple[Value, ...]]:
            again, *results = run(builder, graphs[0], [*carried, *fixed])
            return scalars.truth(builder, again), tuple(results)

        size = sum(len(each.graph.nodes) for each in all_graphs(graphs[0])) - len(operands)
        first = _unread_at(call, tuple(operands[: region.carried]))
        return loops.loop(builder, scalars.truth(builder, args[0]), first, loops.Body(iteration, size))
    if isinstance(region, Try):
        return _try(builder, call, region, operands)
    if isinstance(region, Checkpoint):
        return arms[0]()
    return opaque.call_as_it_is(builder, region.forward, f"torch.func.{getattr(region, 'name', '')}", operands, {})


def _try(builder: Builder, call: fx.Node, region: Try, operands: Sequence[Value]) -> Value:
    """A target cannot catch an error. So the body must fail now, or never, or its handlers must raise again."""
    start = len(builder.block.statements)
    try:
        results = (None, *run(builder, region.graphs()["body"], operands))
    except Raises as failure:
        if _only_reraises(call):
            raise
        results = (ops.rebuild(failure.error, [failure.message], {}), *[UNREAD] * region.results)
    added = statements_in(Block(builder.block.statements[start:]))
    if any(isinstance(each, fx.Node) and each.target != "size" for each in added) and not _only_reraises(call):
        raise Refusal("`try`, since it cannot catch an error", "test with an `if` for the case that would raise")
    return results


def _only_reraises(call: fx.Node) -> bool:
    """Whether an error always ends the call, as it does after `finally`."""
    errors = [user for user in call.users if user.args[1] == 0]
    handlers = [user for error in errors for user in error.users if calls(user, checks.handler_for)]
    for handler in handlers:
        for user in handler.users:
            region = region_of(user, user.graph.owning_module)
            if not isinstance(region, (If, Switch)):
                return False
            graphs = list(region.graphs().values())
            for graph in graphs[:1] if isinstance(region, If) else graphs[1:]:
                if not any(calls(node, checks.throw, checks.fail) for node in graph.graph.nodes):
                    return False
    return bool(handlers)
