"""Expresses branches and loops whose tests depend on the input with torch's operators `cond` and `while_loop`.

Those operators take and return flat tuples of tensors, and a body may neither write to an input nor return one. To
meet these rules, each body is first *rehearsed*: it runs on copies, and export records nothing. For

    if test:
        x.add_(1)
        n = 1
    else:
        n = 2

the rehearsal shows that the result is an int and that an arm writes to `x`. So in the recorded `cond`, each arm clones
`x` and returns `n` as a tensor, followed by the clone. After the call, `n` is unpacked with `item()` and the clone is
copied back into `x`. The rehearsal also shows which results share memory with inputs, which is what `Watch` needs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from astfx.ir import checks
from astfx.ir.regions import UNUSED
from astfx.lowering import symbolic
from astfx.lowering.flattening import Layout, Operands, common_layout
from astfx.lowering.watching import Watch
from astfx.torch_private import exporting, operators
from astfx.value import Value


class _Signature(NamedTuple):
    """What rehearsing a region's bodies showed."""

    layouts: list[Layout]  # one for each result
    written: list[int]  # the positions of the inputs that some body changes in place
    shared: list[tuple[int, int]]  # as from `_Rehearsal.shared`


class ControlFlowOps:
    """`run(body, arguments)` interprets one body. `depth` is how many bodies surround the running node."""

    def __init__(self, run: Callable[[fx.GraphModule, Sequence[Value]], Value], for_onnx_with_loops: bool) -> None:
        self.depth = 0
        self._run = run
        self._for_onnx_with_loops = for_onnx_with_loops
        # Export calls each body several times, so rehearsing each time would multiply with the depth.
        self._signatures: dict[tuple[object, ...], _Signature] = {}

    @contextlib.contextmanager
    def _staging(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def _call(
        self, body: fx.GraphModule, operands: Operands, flat: Sequence[Value], carried: Sequence[Value] = ()
    ) -> Value:
        with self._staging(), exporting.symbolic_indexing(), operands.rebuilt(flat) as values:
            return self._run(body, [*carried, *values])

    def _rehearse(self, body: fx.GraphModule, operands: Operands, carried: Sequence[Value] = ()) -> _Rehearsal:
        """Run a body unrecorded, on copies, to see what it returns and what it writes."""
        with exporting.unrecorded():
            inputs = [_copy(value) for value in (*carried, *operands.flat)]
            versions = [operators.version(value) if isinstance(value, Tensor) else 0 for value in inputs]
            results = self._call(body, operands, inputs[len(carried) :], inputs[: len(carried)])
        return _Rehearsal(body, inputs, versions, results)

    def branch(
        self, call: fx.Node, test: Value, bodies: list[fx.GraphModule], given: Sequence[Value], watch: Watch
    ) -> list[Value]:
        """Record a branch on the operands `given`, and return the results of the body that `test` selects.

        A `bool` tensor selects the first of two bodies when it is true. Any other test is an index into `bodies`.
        """
        operands = Operands(given)
        key = call, operands.signature()
        if key not in self._signatures:
            self._signatures[key] = self._branch_signature(bodies, operands)
        layouts, written, shared = self._signatures[key]
        operands.check_writable(written)

        def arm(body: fx.GraphModule, *flat: Value) -> tuple[Tensor, ...]:
            own = [value.clone() if position in written else value for position, value in enumerate(flat)]
            results = self._call(body, operands, own)
            packed = [tensor for layout, result in zip(layouts, results) for tensor in layout.pack(result, flat)]
            # An operator needs a result, also where the arms only check something.
            return (*packed, *(_fresh(own[position]) for position in written)) or (torch.zeros(()),)

        def select(first: int, index: Tensor, *flat: Value) -> Sequence[Tensor]:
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
        results = [layout.unpack(remaining) for layout in layouts]
        _write_back(operands, written, remaining, watch)
        watch.may_be_one(shared, operands.flat, results)
        return results

    def _branch_signature(self, bodies: list[fx.GraphModule], operands: Operands) -> _Signature:
        rehearsals = [self._rehearse(body, operands) for body in bodies]
        return _Signature(
            [common_layout(values) for values in zip(*(each.read_results() for each in rehearsals))],
            sorted({position for each in rehearsals for position in each.written}),
            [pair for each in rehearsals for pair in each.shared()],
        )

    def _predicate(self, test: Tensor, nested: bool = False) -> Tensor:
        """In a model with a loop, torch.onnx gives a body that has a branch but no loop an opset that it then rejects.

        So there, the test passes through a loop that never runs.
        """
        if not (self._for_onnx_with_loops and (self.depth or nested)):
            return test
        never, copies = (lambda again, _: again.clone()), (lambda again, flag: (again.clone(), flag.clone()))
        return exporting.while_loop_op(never, copies, (symbolic.flag(False), test.reshape(())), ())[1]

    def loop(
        self,
        call: fx.Node,
        body: fx.GraphModule,
        test: Value,
        first: Sequence[Value],
        given: Sequence[Value],
        watch: Watch,
    ) -> Sequence[Value]:
        """Record a loop and return its last carried values. They start as `first`; `given` are the other operands."""
        if not isinstance(test, symbolic.DYNAMIC) and not test:
            return first
        operands, count = Operands(given), len(first)
        key = call, Operands(first).signature(), operands.signature()
        if key not in self._signatures:
            self._signatures[key] = self._loop_signature(call, body, first, operands)
        layouts, changed, shared = self._signatures[key]
        written = [position - count for position in changed if position >= count]
        operands.check_writable(written)
        fixed = [position for position in range(len(operands.flat)) if position not in written]

        def one_iteration(_: Tensor, *values: Value) -> tuple[Tensor, ...]:
            remaining = iter(values)
            carried = [layout.unpack(remaining) for layout in layouts]
            carried = [_copy(value) if position in changed else value for position, value in enumerate(carried)]
            own = {position: next(remaining).clone() for position in written} | dict(zip(fixed, remaining))
            again, *results = self._call(body, operands, [own[position] for position in sorted(own)], carried)
            packed = [tensor for layout, result in zip(layouts, results) for tensor in layout.pack(result, values)]
            return symbolic.flag(again).clone(), *packed, *(_fresh(own[position]) for position in written)

        start = [
            tensor for layout, value in zip(layouts, first) for tensor in layout.pack(value, [*first, *operands.flat])
        ]
        start += [_fresh(operands.flat[position]) for position in written]
        arguments = (symbolic.flag(test).clone(), *start), tuple(operands.flat[position] for position in fixed)
        remaining = iter(exporting.while_loop_op(lambda again, *_: again.clone(), one_iteration, *arguments)[1:])
        results = [layout.unpack(remaining) for layout in layouts]
        _write_back(operands, written, remaining, watch)
        # A loop that never runs returns what it was given, and one that runs wrote to the first value itself.
        watch.spoil([first[position] for position in changed if position < count])
        unwritten = [(position, position) for position in range(count) if position not in changed]
        watch.may_be_one(
            [pair for pair in shared if pair[0] not in changed] + unwritten, [*first, *operands.flat], results
        )
        return results

    def _loop_signature(
        self, call: fx.Node, body: fx.GraphModule, first: Sequence[Value], operands: Operands
    ) -> _Signature:
        unused = call.meta.get(UNUSED, ())
        # A carried number changes with each iteration, so the body must not specialize on its first value.
        with exporting.unrecorded():
            general = [_any_number_like(value) for value in first]
        rehearsal = self._rehearse(body, operands, general)
        before = [Layout.UNREAD if position in unused else value for position, value in enumerate(general)]
        layouts = [common_layout(pair, in_loop=True) for pair in zip(before, rehearsal.read_results()[1:])]
        shared = [(source, result - 1) for source, result in rehearsal.shared() if result and source >= 0]
        return _Signature(layouts, rehearsal.written, shared)


class _Rehearsal:
    """One unrecorded run of a body. `written` has the positions of the inputs that it changed in place."""

    def __init__(
        self, body: fx.GraphModule, inputs: list[Value], versions: list[int], results: Sequence[Value]
    ) -> None:
        self.body, self.inputs, self.results = body, inputs, results
        self.written = [
            position
            for position, (value, version) in enumerate(zip(inputs, versions))
            if isinstance(value, Tensor) and operators.version(value) != version
        ]

    def read_results(self) -> list[Value]:
        """The body's results, with `Layout.UNREAD` in place of each None that no later node can read."""
        graph = self.body.graph
        raises = bool(graph.find_nodes(op="call_function", target=checks.fail))
        unused = graph.output_node().meta.get(UNUSED, ())
        return [
            Layout.UNREAD if value is None and (raises or position in unused) else value
            for position, value in enumerate(self.results)
        ]

    def shared(self) -> list[tuple[int, int]]:
        """Pairs of an input's and a result's position that share memory. An earlier result counts as `~position`."""
        owners = {id(operators.base_of(each)): at for at, each in enumerate(self.inputs) if isinstance(each, Tensor)}
        pairs = []
        for position, result in enumerate(self.results):
            if isinstance(result, Tensor):
                source = owners.setdefault(id(operators.base_of(result)), ~position)
                if source != ~position:
                    pairs.append((source, position))
        return pairs


def _write_back(operands: Operands, written: list[int], outputs: Iterator[Tensor], watch: Watch) -> None:
    """The operators allow no writes, so a body changes copies and returns them after its results."""
    for position in written:
        operands.flat[position].copy_(next(outputs))
    watch.after([operands.flat[position] for position in written])


def _any_number_like(value: Value) -> Value:
    """For a number, a symbol of its kind. Any other value stays as it is."""
    dtype = symbolic.number_dtype(value)
    return value if dtype is None else torch.empty((), dtype=dtype).item()


def _copy(value: Value) -> Value:
    return value.clone() if isinstance(value, Tensor) else value


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
