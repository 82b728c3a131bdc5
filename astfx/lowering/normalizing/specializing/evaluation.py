"""The walk over the nodes of a traced graph and of its regions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import Argument

from astfx import structures
from astfx.ir import checks, ops
from astfx.ir.nodes import calls, describe
from astfx.ir.regions import UNUSED, Checkpoint, If, Region, Switch, Try, While, all_graphs, region_of
from astfx.ir.root import CONSTANT_NAMES
from astfx.ir.tree import fetch
from astfx.lowering.normalizing.blocks import Block, statements_in
from astfx.lowering.normalizing.specializing import loops, objects, opaque, scalars, sequences
from astfx.lowering.normalizing.specializing.branches import fork, perform, switch
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.values import UNREAD, Choice, Raises, tuple_of
from astfx.lowering.refusing import Refusal
from astfx.value import Value

_STEPS_PER_NODE = 20
_RAISING = (checks.throw, checks.fail, checks.check, checks.check_not, checks.handler_for)


def run(builder: Builder, module: fx.GraphModule, operands: Sequence[Value]) -> Value:
    """What the graph returns for one value per placeholder."""
    values: dict[fx.Node, Value] = dict(zip(module.graph.find_nodes(op="placeholder"), operands))
    return _run_from(builder, module, next(iter(module.graph.nodes)), values)


def _run_from(builder: Builder, module: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Value]) -> Value:
    outer = builder.origin
    try:
        while node.op != "output":
            if node.op != "placeholder":
                builder.origin = node
                builder.steps_left += _STEPS_PER_NODE
                values[node] = _node(builder, module, node, values)
            node = node.next
        return _unread_at(node, _argument(builder, node.args[0], values))
    except (Refusal, Raises) as error:
        error.node = error.node or node
        # What only makes the message of an error need not be expressed.
        while type(error) is Refusal and node.op != "output":
            if calls(node := node.next, checks.throw, checks.fail) and module.graph.output_node() is node.next:
                failure = Raises(RuntimeError, f"the model raises an error at {describe(node)}")
                failure.node = node
                raise failure from None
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
        value = values[argument]  # type: ignore[index]
        return builder.resolved(value) if type(value) is Choice else value  # a list that it goes into outlives the arm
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
        if target in (names := module.meta.get(CONSTANT_NAMES, {})):
            return objects.imported(builder, getattr(owner, name), names[target])
        return builder.apply(getattr, owner, name)
    args = [_argument(builder, each, values) for each in node.args]
    if isinstance(region := region_of(node, module), Try):
        return _try(
            builder, node, region, args, lambda own: _run_from(builder, module, node.next, values | {node: own})
        )
    if region is not None:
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
    if isinstance(region, Checkpoint):
        return arms[0]()
    return opaque.call_as_it_is(builder, region.forward, f"torch.func.{getattr(region, 'name', '')}", operands, {})


def _try(
    builder: Builder, call: fx.Node, region: Try, operands: Sequence[Value], rest: Callable[[Value], Value]
) -> Value:
    """A target cannot catch an error. So the body must fail now, or each error that it may raise must end the call.

    `rest` runs the nodes after the region on such results. For a `finally` or a `with`, they raise the error again.
    """

    def failed(error: type[BaseException], message: str = "") -> Value:
        return ops.rebuild(error, [message], {}), *[UNREAD] * region.results

    start, before = len(builder.block.statements), builder.path.copy()
    try:
        results = (None, *run(builder, region.graphs()["body"], operands))
    except Raises as failure:
        results = failed(failure.error, failure.message)
    errors: dict[type[BaseException], None] = {}
    for node in statements_in(Block(builder.block.statements[start:])):
        if isinstance(node, fx.Node) and calls(node, checks.check):
            errors[builder.errors[node]] = None
        elif (
            isinstance(node, fx.Node)
            and node.target != "size"
            and any(map(builder.tensor, (node, *node.all_input_nodes)))
        ):
            errors |= dict.fromkeys((RuntimeError, IndexError, torch.linalg.LinAlgError))
    # A handler may look at how far the body got.
    for error, path in itertools.product(errors, (before, builder.path)):
        with builder.inside(Block(), path.copy()):
            try:
                rest(failed(error))
            except Raises as failure:
                if failure.node is not None and calls(failure.node, *_RAISING):
                    continue
            except Refusal:
                pass
        raise Refusal("`try`, since it cannot catch an error", "test with an `if` for the case that would raise", call)
    return results
