"""Runs a graph for torch.export, with `cond` and `while_loop` in place of its regions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from astfx.ir import checks, modes, ops
from astfx.ir.graph import Graph, adopt
from astfx.ir.lowering import symbolic
from astfx.ir.lowering.flattening import Operands, Slot, Watch, common_slot
from astfx.ir.lowering.refusing import cannot_lower
from astfx.ir.lowering.symbolic import Inexpressible
from astfx.ir.lowering.truth import with_plain_tests
from astfx.ir.regions import UNUSED, Checkpoint, If, Region, Switch, Try, While, region_of
from astfx.ir.tree import fetch
from astfx.ir.types import Types
from astfx.torch_private import exporting, operators

_TARGET = "torch.export"


def run_for_export(module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
    plain, depth = with_plain_tests(module, Types(module)), modes.depth()
    try:
        has_loop = any(isinstance(part, While) for part in module.modules())
        return _Interpreter(has_loop and torch.onnx.is_in_onnx_export()).run_alone(plain, arguments)
    finally:
        modes.unwind(depth)


class _Interpreter:
    def __init__(self, for_onnx_with_loops: bool) -> None:
        self._for_onnx_with_loops = for_onnx_with_loops
        self.watch = Watch([])
        self.staged = 0  # how many `cond` and `while_loop` bodies surround the running node
        self._plans: dict[Any, Any] = {}

    def run_alone(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """Run a graph that export records as one of its own."""
        outer, self.watch = self.watch, Watch(arguments)
        try:
            return self.run(module, arguments)
        finally:
            self.watch = outer

    def run(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))

        def value(argument: Any) -> Any:  # fx's own containers are frozen
            if isinstance(argument, list):
                return [value(item) for item in argument]
            if isinstance(argument, dict):
                return {key: value(item) for key, item in argument.items()}
            if type(argument) is tuple:
                return tuple(map(value, argument))
            return fx.node.map_arg(argument, values.__getitem__)

        for node in module.graph.nodes:
            if node.op == "placeholder":
                continue
            args, kwargs = value(node.args), value(node.kwargs)
            try:
                # The results of a region that are not read here must not count as read.
                if not (node.args and isinstance(node.args[0], fx.Node) and region_of(node.args[0], module)):
                    self.watch.read(args, kwargs)
                if node.op == "output":
                    return args[0]
                values[node] = self._node(module, node, args, kwargs)
                self.watch.after(args, kwargs)
            except Inexpressible as construct:
                raise cannot_lower(_TARGET, str(construct), node) from None

    def _node(self, module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if node.op == "get_attr":
            return self.watch.lasting(fetch(module, target))
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        if node.op == "call_module":
            region = region_of(node, module)
            return fetch(module, target)(*args, **kwargs) if region is None else self._region(node, region, args)
        if self.staged and target is checks.fail:
            return symbolic.require(False, symbolic.message_of(args[0], args[1:]))
        if self.staged and target is ops.write_state:
            raise Inexpressible(f"an assignment to {args[1]!r} inside a branch or loop")
        if self.staged and target is ops.call_module and any(map(_updates_statistics, args[0].modules())):
            raise Inexpressible("a normalization layer in training mode inside a branch or loop")
        if target is ops.choose and isinstance(args[0], symbolic.DYNAMIC):
            return self._select(node, symbolic.flag(args[0]), args[1:])
        if target is ops.pick and isinstance(args[1], symbolic.DYNAMIC):
            return self._select(node, symbolic.REPLACEMENTS[int](args[1]), args[0])
        if target is ops.read_state:
            return self.watch.lasting(target(*args))
        replacement = symbolic.REPLACEMENTS.get(target) if type(target).__hash__ is not None else None
        return (replacement or target)(*args, **kwargs)

    def _select(self, node: fx.Node, selector: Any, options: Sequence[Any]) -> Any:
        """A choice among values that are computed already."""
        kinds = set(map(symbolic.number_dtype, options))
        if isinstance(selector, Tensor) and selector.dtype == torch.bool and len(kinds) == 1 and None not in kinds:
            if_true, if_false = map(symbolic.as_tensor, options)
            if kinds == {torch.bool}:  # onnxruntime has no `Where` for those
                return ((selector & if_true) | (~selector & if_false)).item()
            return torch.where(selector, if_true, if_false).item()
        bodies = [_body_that_returns(position, len(options)) for position in range(len(options))]
        return self._branch(node, selector, bodies, options)[0]

    def _region(self, call: fx.Node, region: Region, args: Sequence[Any]) -> Sequence[Any]:
        bodies = list(region.graphs().values())
        if isinstance(region, (If, Switch)):
            if not isinstance(args[0], symbolic.DYNAMIC):
                return self.run(bodies[args[0] if isinstance(region, Switch) else not args[0]], args[1:])
            test = symbolic.flag(args[0]) if isinstance(region, If) else args[0]
            return self._branch(call, test, bodies, args[1:])
        if isinstance(region, While):
            return self._loop(call, bodies[0], args[0], args[1 : 1 + region.carried], args[1 + region.carried :])
        if isinstance(region, Try):
            raise Inexpressible("`try`")
        if isinstance(region, Checkpoint) and region.options.get("use_reentrant") is False:
            return self.run(bodies[0], args)
        return region(*args)

    @contextlib.contextmanager
    def _staging(self) -> Iterator[None]:
        self.staged += 1
        try:
            yield
        finally:
            self.staged -= 1

    def _call(self, body: fx.GraphModule, operands: Operands, flat: Sequence[Any], carried: Sequence[Any] = ()) -> Any:
        with self._staging(), exporting.symbolic_indexing(), operands.rebuilt(flat) as values:
            return self.run_alone(body, [*carried, *values])

    def _rehearse(self, body: fx.GraphModule, operands: Operands, carried: Sequence[Any] = ()) -> _Rehearsal:
        """Run a body unrecorded, on copies, to see what it returns and what it writes."""
        with exporting.unrecorded():
            inputs = [_copy(value) for value in (*carried, *operands.flat)]
            versions = [operators.version(value) if isinstance(value, Tensor) else 0 for value in inputs]
            results = self._call(body, operands, inputs[len(carried) :], inputs[: len(carried)])
        return _Rehearsal(body, inputs, versions, results)

    def _branch(self, call: fx.Node, test: Any, bodies: list[fx.GraphModule], given: Sequence[Any]) -> list[Any]:
        operands = Operands(given)
        key = call, operands.signature()
        if key not in self._plans:  # export calls each body several times, which would multiply with the depth
            rehearsals = [self._rehearse(body, operands) for body in bodies]
            slots = [common_slot(values) for values in zip(*(each.read_results() for each in rehearsals))]
            written = sorted({position for each in rehearsals for position in each.written})
            self._plans[key] = slots, written, [pair for each in rehearsals for pair in each.shared()]
        slots, written, shared = self._plans[key]
        operands.check_writable(written)

        def arm(body: fx.GraphModule, *flat: Any) -> tuple[Any, ...]:
            own = [value.clone() if position in written else value for position, value in enumerate(flat)]
            results = self._call(body, operands, own)
            packed = [tensor for slot, result in zip(slots, results) for tensor in slot.pack(result, flat)]
            # An operator needs a result, also where the arms only check something.
            return (*packed, *(_fresh(own[position]) for position in written)) or (torch.zeros(()),)

        def select(first: int, index: Any, *flat: Any) -> Any:
            if first == len(bodies) - 1:
                return arm(bodies[first], *flat)
            arms = (lambda _, *rest: arm(bodies[first], *rest)), functools.partial(select, first + 1)
            return exporting.cond_op(self._predicate(index == first, first > 0), *arms, (index, *flat))

        if isinstance(test, Tensor) and test.dtype == torch.bool:
            outputs = exporting.cond_op(
                self._predicate(test), *(functools.partial(arm, body) for body in bodies), tuple(operands.flat)
            )
        else:
            outputs = select(0, test if isinstance(test, Tensor) else symbolic.as_tensor(test), *operands.flat)
        remaining = iter(outputs)
        results = [slot.unpack(remaining) for slot in slots]
        self._write_back(operands, written, remaining)
        self.watch.may_be_one(shared, operands.flat, results)
        return results

    def _predicate(self, test: Tensor, nested: bool = False) -> Tensor:
        """In a model with a loop, torch.onnx gives a body that has a branch but no loop an opset that it then rejects.

        So there, the test passes through a loop that never runs.
        """
        if not (self._for_onnx_with_loops and (self.staged or nested)):
            return test
        never, copies = (lambda again, _: again.clone()), (lambda again, flag: (again.clone(), flag.clone()))
        return exporting.while_loop_op(never, copies, (symbolic.flag(False), test.reshape(())), ())[1]

    def _write_back(self, operands: Operands, written: list[int], outputs: Iterator[Any]) -> None:
        for position in written:
            operands.flat[position].copy_(next(outputs))
        self.watch.after([operands.flat[position] for position in written])

    def _loop(self, call: fx.Node, body: fx.GraphModule, test: Any, first: Sequence[Any], given: Sequence[Any]) -> Any:
        if not isinstance(test, symbolic.DYNAMIC) and not test:
            return first
        operands, count = Operands(given), len(first)
        key = call, Operands(first).signature(), operands.signature()
        if key not in self._plans:
            self._plans[key] = self._plan_loop(call, body, first, operands)
        slots, changed, shared = self._plans[key]
        written = [position - count for position in changed if position >= count]
        operands.check_writable(written)
        fixed = [position for position in range(len(operands.flat)) if position not in written]

        def one_round(_: Tensor, *values: Any) -> tuple[Any, ...]:
            remaining = iter(values)
            carried = [slot.unpack(remaining) for slot in slots]
            carried = [_copy(value) if position in changed else value for position, value in enumerate(carried)]
            own = {position: next(remaining).clone() for position in written} | dict(zip(fixed, remaining))
            again, *results = self._call(body, operands, [own[position] for position in sorted(own)], carried)
            packed = [tensor for slot, result in zip(slots, results) for tensor in slot.pack(result, values)]
            return symbolic.flag(again).clone(), *packed, *(_fresh(own[position]) for position in written)

        start = [tensor for slot, value in zip(slots, first) for tensor in slot.pack(value, [*first, *operands.flat])]
        start += [_fresh(operands.flat[position]) for position in written]
        arguments = (symbolic.flag(test).clone(), *start), tuple(operands.flat[position] for position in fixed)
        remaining = iter(exporting.while_loop_op(lambda again, *_: again.clone(), one_round, *arguments)[1:])
        results = [slot.unpack(remaining) for slot in slots]
        self._write_back(operands, written, remaining)
        # A loop that never runs returns what it was given, and one that runs wrote to the first value itself.
        self.watch.spoil([first[position] for position in changed if position < count])
        unwritten = [(position, position) for position in range(count) if position not in changed]
        self.watch.may_be_one(
            [pair for pair in shared if pair[0] not in changed] + unwritten, [*first, *operands.flat], results
        )
        return results

    def _plan_loop(self, call: fx.Node, body: fx.GraphModule, first: Sequence[Any], operands: Operands) -> Any:
        unused = call.meta.get(UNUSED, ())
        with exporting.unrecorded():  # a number changes from round to round, so the body must not see its first value
            general = [
                value
                if symbolic.number_dtype(value) is None
                else torch.empty((), dtype=symbolic.number_dtype(value)).item()
                for value in first
            ]
        rehearsal = self._rehearse(body, operands, general)
        before = [Slot.UNREAD if position in unused else value for position, value in enumerate(general)]
        slots = [common_slot(pair, in_loop=True) for pair in zip(before, rehearsal.read_results()[1:])]
        shared = [(source, result - 1) for source, result in rehearsal.shared() if result and source >= 0]
        return slots, rehearsal.written, shared


class _Rehearsal:
    def __init__(self, body: fx.GraphModule, inputs: list[Any], versions: list[int], results: Sequence[Any]) -> None:
        self.body, self.inputs, self.results = body, inputs, results
        self.written = [
            position
            for position, (value, version) in enumerate(zip(inputs, versions))
            if isinstance(value, Tensor) and operators.version(value) != version
        ]

    def read_results(self) -> list[Any]:
        graph = self.body.graph
        raises = bool(graph.find_nodes(op="call_function", target=checks.fail))
        unused = graph.output_node().meta.get(UNUSED, ())
        return [
            Slot.UNREAD if value is None and (raises or position in unused) else value
            for position, value in enumerate(self.results)
        ]

    def shared(self) -> list[tuple[int, int]]:
        """Pairs of an input's and a result's position that share memory. An earlier result counts as `~position`."""
        owners = {id(operators.base_of(each)): at for at, each in enumerate(self.inputs) if isinstance(each, Tensor)}
        pairs = []
        for position, result in enumerate(self.results):
            if isinstance(result, Tensor):
                source = owners.setdefault(id(operators.base_of(result)), ~position)
                pairs += [(source, position)] if source != ~position else []
        return pairs


def _body_that_returns(position: int, count: int) -> fx.GraphModule:
    graph = Graph(in_region=True)
    graph.output(([graph.placeholder(f"option_{each}") for each in range(count)][position],))
    return adopt(nn.Module(), graph)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _updates_statistics(layer: nn.Module) -> bool:
    return layer.training and bool(vars(layer).get("track_running_stats"))
