"""Runs the nodes of a graph in normal form on fake tensors, and makes `If` and `Loop` of its regions."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import sympy
import torch
from torch import Tensor, fx

from astfx.analysis.execution import run_graph, run_node
from astfx.ir import checks
from astfx.ir.nodes import calls, calls_operator, row_for
from astfx.ir.regions import If, LoweringError, While, region_of
from astfx.ir.tree import fetch
from astfx.lowering import spelling
from astfx.lowering.onnx.operators import Operators
from astfx.lowering.onnx.sizes import Size
from astfx.lowering.onnx.writer import Scope, Writer
from astfx.torch_private.shape_env import expression_of
from astfx.value import Value

TARGET = "ONNX"

_OPERATORS = "add sub mul truediv floordiv mod pow neg abs eq ne lt le gt ge"
# sympy reorders sums and knows no NaN, so what Python does with floats is done with tensors of doubles.
_ON_FLOATS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _OPERATORS.split()},
    **{
        getattr(math, name): getattr(torch, name)
        for name in "sqrt exp log log2 log10 log1p expm1 sin cos tan tanh atan erf isnan isinf isfinite pow".split()
    },
}
_MOST_KNOWN = 2  # a greater lower bound is of little use, and a size that shrinks would take a pass for each step
_SQUEEZES = dict.fromkeys([torch.squeeze, "squeeze"], True)


class _Body(NamedTuple):
    """An arm or a loop's body, with its results as tensors."""

    scope: Scope
    results: Sequence[Value]
    values: list[ir.Value]
    shapes: list[list[sympy.Basic]]
    least: dict[sympy.Basic, int]
    """The least value of each of those sizes."""
    simplified: dict[sympy.Basic, sympy.Basic]
    """What symbols are known to be inside it."""


class _Varying(NamedTuple):
    """A group of axes of carried tensors, whose sizes change together."""

    seen: Hashable
    hint: int | None
    least: int


class Interpreter:
    def __init__(self, writer: Writer, operators: Operators) -> None:
        self._writer, self._sizes, self._operators, self._memory = writer, writer.sizes, operators, operators.memory

    def run(self, module: fx.GraphModule, arguments: Sequence[Value]) -> Value:
        return run_graph(module.graph, arguments, functools.partial(self._step, module))

    def _step(self, module: fx.GraphModule, node: fx.Node, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        self._writer.origin = node
        try:
            result = self._node(module, node, args, kwargs)
            self._writer.check_facts()
        except LoweringError:
            raise
        except Exception as error:
            raise spelling.explained(error, node, TARGET) from error
        return result

    def _node(self, module: fx.GraphModule, node: fx.Node, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        region = region_of(node, module)
        if isinstance(region, If):
            return self._branch(region, args[0], args[1:])
        if isinstance(region, While):
            return self._loop(region, args[0], args[1 : 1 + region.carried], args[1 + region.carried :])
        if calls(node, checks.check):
            return self._operators.check(args[0], spelling.message_of(*args[1:]))
        if row_for(node, _ON_FLOATS) and all(map(spelling.number_dtype, args)):  # torch has no arithmetic on its bools
            args = tuple(
                spelling.as_tensor(each).long().item() if type(each) is torch.SymBool else each for each in args
            )
        if (function := row_for(node, _ON_FLOATS)) and _is_on_floats(node, args):
            return function(*(spelling.as_tensor(each, torch.float64) for each in args)).item()
        if node.op == "get_attr":
            found = fetch(module, str(node.target))
            return self._memory.twin(found) if isinstance(found, Tensor) else found
        run = run_node if row_for(node, _SQUEEZES) else spelling.run  # `operators` knows the example's sizes
        self._sizes.in_kernel = spelling.is_torchs(module, node, args)
        operation, writes = (
            functools.partial(run, node, args, kwargs, functools.partial(fetch, module)),
            self._memory.writes,
        )
        try:
            is_known = self._sizes.in_kernel or calls_operator(node)
            with contextlib.nullcontext() if is_known else spelling.no_python_draws():
                return self._sizes.with_ones_if_needed(operation, lambda: self._memory.writes > writes)
        finally:
            self._sizes.in_kernel = False

    def _decided(self, test: Value) -> bool | None:
        known = None if isinstance(test, Tensor) else self._sizes.env.known(_truth(test))
        return None if known is None else bool(known)

    def _is_likely(self, test: Value) -> bool:
        """False if the test is known to fail for the example."""
        return isinstance(test, Tensor) or _truth(test).xreplace(self._sizes.hints) is not sympy.false

    def _hint(self, number: Value) -> int | None:
        return self._sizes.hint(number) if spelling.number_dtype(number) == torch.int64 else None

    # What crosses a border

    def tensor(self, value: Value) -> Tensor:
        return self._memory.twin(value) if isinstance(value, Tensor) else spelling.as_tensor(value)

    def _flag(self, test: Value) -> ir.Value:
        return self._memory.read(self._memory.twin(spelling.flag(test)))

    def _finished(self, results: Sequence[Value]) -> _Body:
        tensors = list(map(self.tensor, results))
        values = [
            self._writer.described(self._writer.add("Identity", self._memory.read(each)), each) for each in tensors
        ]
        shapes = [list(map(expression_of, each.shape)) for each in tensors]
        least = {size: self._sizes.env.least(size) for shape in shapes for size in shape}
        return _Body(self._writer.scope, results, values, shapes, least, dict(self._sizes.env.replacements))

    def _graph(self, body: _Body, inputs: Sequence[ir.Value], has_token: bool) -> ir.Graph:
        outputs, outer = list(body.values), self._writer.scope
        if has_token:
            self._writer.scope = body.scope
            outputs += self._writer.add_node("Identity", [self._writer.token()], [self._writer.new_token()]).outputs
            self._writer.scope = outer
        return ir.Graph(inputs, outputs, nodes=body.scope.nodes, name=f"graph_of_{outputs[0].name}")

    def _variable(self, like: Value, shape: Sequence[Size], hint: int | None) -> tuple[Value, ir.Value]:
        """A new tensor or number, which a region gives or carries, and its value."""
        if isinstance(like, Tensor):
            tensor = self._sizes.tensor(shape, like)
            return self._memory.add(tensor, value := self._writer.value(tensor)), value
        tensor = self._sizes.scalar(spelling.number_dtype(like))  # type: ignore[arg-type]
        self._memory.add(tensor, value := self._writer.value(tensor))
        return self._operators.item(tensor, hint), value

    # Branches

    def _branch(self, region: If, test: Value, operands: Sequence[Value]) -> Sequence[Value]:
        graphs = list(region.graphs().values())
        if (known := self._decided(test)) is not None:
            return self.run(graphs[not known], operands)
        flag, arms = self._flag(test), []
        for graph, holds in zip(graphs, (True, False)):
            with self._writer.inside():
                if not isinstance(test, Tensor):
                    self._sizes.know(_truth(test) if holds else sympy.Not(_truth(test)))
                arms.append(self._finished(self.run(graph, operands)))
        likely = arms[not self._is_likely(test)]
        merged: dict[Hashable, Size] = {}

        def size(*sizes: sympy.Basic) -> Size:
            for each in filter(self._writer.is_visible, sizes):
                if all(each.xreplace(arm.simplified) == own for arm, own in zip(arms, sizes)):
                    return self._sizes.size(each)
            if sizes not in merged:
                hint = self._sizes.hint(self._sizes.size(sizes[likely is arms[1]]))
                merged[sizes] = self._sizes.fresh(hint, min(arm.least[each] for arm, each in zip(arms, sizes)))
            return merged[sizes]

        made = [
            self._variable(like, list(map(size, one, other)), self._hint(like))
            for like, one, other in zip(likely.results, arms[0].shapes, arms[1].shapes)
        ]
        has_token = any(arm.scope.token is not self._writer.scope.token for arm in arms)
        if made or has_token:
            then, orelse = (self._graph(arm, (), has_token) for arm in arms)
            self._add_region(
                "If", [flag], [value for _, value in made], has_token, then_branch=then, else_branch=orelse
            )
        return tuple(result for result, _ in made)

    def _add_region(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        outputs: list[ir.Value],
        has_token: bool,
        **graphs: ir.Graph,
    ) -> None:
        tokens = [self._writer.new_token()] if has_token else []
        self._writer.add_node(op_type, inputs, outputs + tokens, **graphs)
        if has_token:
            self._writer.scope.token = tokens[0]

    # Loops

    def _loop(self, region: While, test: Value, first: Sequence[Value], operands: Sequence[Value]) -> Sequence[Value]:
        """The body is written again until the sizes that it starts from cover those that it gives.

        Each axis is in a group of axes whose sizes are equal in every iteration. A group's key is its size if that
        never changes, and else the sizes that were seen. For `tokens = cat([tokens, new], 1)` the first pass finds that
        the length `n` becomes `n + 1`, and the second has a new symbol for the group `(n, n + 1)`.
        """
        if self._decided(test) is False:
            return first
        tensors = list(map(self.tensor, first))
        start = [None, self._flag(test), *map(self._memory.read, tensors)]
        groups: list[list[Any]] = [list(map(expression_of, each.shape)) for each in tensors]

        def variables() -> list[tuple[Value, ir.Value]]:
            keys = dict.fromkeys(key for axes in groups for key in axes)
            sizes = {
                key: self._sizes.fresh(key.hint, key.least) if type(key) is _Varying else self._sizes.size(key)
                for key in keys
            }
            shapes = [[sizes[key] for key in axes] for axes in groups]
            return [self._variable(like, shape, self._hint(like)) for like, shape in zip(first, shapes)]

        while True:
            with self._writer.inside():
                carried = variables()
                again, *results = self.run(region.graphs()["body"], [*(each for each, _ in carried), *operands])
                body = self._finished([spelling.flag(again), *results])
                before = [list(map(expression_of, getattr(each, "shape", ()))) for each, _ in carried]
            refined = self._regrouped(groups, before, body)
            if refined is None:
                break
            groups = refined
        # A check before the loop may be what keeps it from running for ever, so the loop waits for its token.
        has_token = body.scope.token is not None
        counter, going = (self._writer.value(self._sizes.scalar(dtype)) for dtype in (torch.int64, torch.bool))
        inputs = [counter, going, *(value for _, value in carried), *[self._writer.new_token()] * has_token]
        graph, last = self._graph(body, inputs, has_token), variables()
        start += [self._writer.token()] if has_token else []
        if last or has_token:
            self._add_region("Loop", start, [value for _, value in last], has_token, body=graph)
        return tuple(result for result, _ in last)

    def _regrouped(
        self, groups: list[list[Any]], before: list[list[sympy.Basic]], body: _Body
    ) -> list[list[Any]] | None:
        """The groups for the next pass, or None if these hold."""
        after, ends = body.shapes[1:], dict[Hashable, set[sympy.Basic]]()
        for keys, sizes in zip(groups, after):
            for key, size in zip(keys, sizes):
                ends.setdefault(key, set()).add(size)

        def refined(key: Any, old: sympy.Basic, new: sympy.Basic) -> Any:
            is_varying = type(key) is _Varying
            if (len(ends[key]) == 1 and body.least[new] >= key.least) if is_varying else old == new:
                return key
            least = min(key.least if is_varying else self._sizes.env.least(key), body.least[new], _MOST_KNOWN)
            return _Varying((key, new), self._sizes.hint(self._sizes.size(new)), least)

        found = [list(map(refined, *axes)) for axes in zip(groups, before, after)]
        return None if found == groups else found


def _truth(test: Value) -> sympy.Basic:
    return expression_of(test if isinstance(test, (bool, torch.SymBool)) else test != 0)


def _is_on_floats(node: fx.Node, args: Sequence[Value]) -> bool:
    if not all(map(spelling.number_dtype, args)) or not any(isinstance(each, spelling.SYMBOLS) for each in args):
        return False
    return getattr(node.target, "__module__", None) == "math" or any(isinstance(each, torch.SymFloat) for each in args)
