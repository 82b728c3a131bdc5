"""The ONNX graphs under construction: their nodes, the values of symbols, and the checks.

ONNX has no assertion, so a check is a `Gather` whose index is out of range unless the test holds. It is named after
the check, and onnxruntime's error shows that name. Tools drop a node whose result is not used, so each check takes the
*token* that the one before it gave, which is always `[0]`, and the model's outputs depend on the last token.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from torch import Tensor, fx

from astfx.ir.nodes import last_frame
from astfx.lowering.onnx import numbers
from astfx.lowering.onnx.sizes import Sizes
from astfx.torch_private import translation
from astfx.torch_private.shape_env import expression_of
from astfx.torch_private.translation import Translator
from astfx.value import Value

ALWAYS_FAILS = "astfx.always_fails"
"""The key in the metadata of the node that gives the index of a check which cannot hold."""


@dataclass
class Scope:
    """One graph. It may use the values of the graphs around it."""

    known: ChainMap[Any, Any] = field(default_factory=ChainMap)
    """What has been computed on the way here, by any key."""
    token: ir.Value | None = None
    nodes: list[ir.Node] = field(default_factory=list)


class Writer:
    def __init__(self, translator: Translator, sizes: Sizes) -> None:
        self.translator, self.sizes = translator, sizes
        self.root = self.scope = Scope()
        self.origin: fx.Node | None = None
        """The node that is being translated."""
        self.size_names: dict[sympy.Basic, str] = {}
        self._sources: dict[sympy.Basic, tuple[Scope, ir.Value, int | None]] = {}
        self._serials = itertools.count()

    @contextlib.contextmanager
    def inside(self) -> Iterator[Scope]:
        """Write the graph of an arm or of a loop's body."""
        self.check_facts()
        outer, origin = self.scope, self.origin
        self.scope = Scope(outer.known.new_child(), outer.token)
        try:
            with self.sizes.forgetting():
                yield self.scope
                self.check_facts()
        finally:
            self.scope, self.origin = outer, origin

    # Nodes

    def value(self, like: Value = None) -> ir.Value:
        """A new value with the dtype and the sizes of a fake tensor."""
        made = self.translator.value(f"value_{next(self._serials)}")
        return made if like is None else self.described(made, like)

    def described(self, value: ir.Value, like: Tensor) -> ir.Value:
        pair = [2] if like.is_complex() else []
        value.dtype = translation.onnx_dtype(like.dtype.to_real())
        value.shape = ir.Shape([*map(self.size_name, like.shape), *pair])
        return value

    def size_name(self, size: int | torch.SymInt) -> int | str:
        """Runtimes take sizes of one name to be equal."""
        if isinstance(size, int) or (expression := expression_of(size)).is_Integer:
            return size if isinstance(size, int) else int(expression)
        return self.size_names.setdefault(expression, f"size_{len(self.size_names)}")

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: Value) -> ir.Value:
        return self.add_node(op_type, inputs, [self.value()], **attributes).outputs[0]

    def add_node(
        self, op_type: str, inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value], /, **attributes: Value
    ) -> ir.Node:
        node = ir.node(op_type, inputs, attributes, outputs=outputs, version=translation.BASE_OPSET)
        self.extend([node])
        return node

    def extend(self, nodes: Sequence[ir.Node]) -> None:
        """Add nodes, and name them after the model's module that they come from."""
        meta = {} if self.origin is None else self.origin.meta
        path = next(reversed(meta.get("nn_module_stack", {}).values()), ("",))[0]
        for node in nodes:
            node.name = f"{path}/{node.op_type}_{next(self._serials)}".removeprefix("/")
            for position, output in enumerate(node.outputs):
                output.name = f"{node.name}:{position}"
        self.scope.nodes += nodes

    def constant(self, value: Value, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        tensor = ir.Tensor(np.array(value).astype(dtype.numpy()), dtype)
        made = self.add("Constant", value=tensor)
        made.dtype, made.shape, made.const_value = dtype, tensor.shape, tensor
        return made

    # Numbers

    def bind(self, symbol: sympy.Basic, value: ir.Value, axis: int | None = None) -> None:
        """The symbol is this scalar, or the size of this axis of the value."""
        self._sources[symbol] = self.scope, value, axis

    def bind_sizes(self, tensor: Tensor, value: ir.Value) -> None:
        for axis, size in enumerate(tensor.shape):
            if not isinstance(size, int) and (symbol := expression_of(size)).is_Symbol and symbol not in self._sources:
                self.bind(symbol, value, axis)

    def is_bound(self, expression: sympy.Basic) -> bool:
        return expression.free_symbols <= self._sources.keys()

    def is_visible(self, expression: sympy.Basic) -> bool:
        """Whether all its symbols are made in this graph or in one around it."""
        open_ones = set(map(id, self.scope.known.maps))
        return all(id(self._sources[each][0].known.maps[0]) in open_ones for each in expression.free_symbols)

    def number(self, expression: sympy.Basic) -> ir.Value:
        """The expression as a scalar."""
        dtype = numbers.dtype_of(expression)
        if expression.is_Atom and not expression.is_Symbol:
            return self.constant({ir.DataType.BOOL: bool, ir.DataType.INT64: int}.get(dtype, float)(expression), dtype)
        key = "number", expression
        if key not in self.scope.known:
            # A symbol is read in the graph that makes it, and so not once in each iteration of a loop.
            current = self.scope
            self.scope, value, axis = self._sources.get(expression, (current, None, None))
            if value is None:
                value = numbers.computed(expression, self.number, self.add)
            elif axis is not None:
                value = self.add("Squeeze", self.add("Shape", value, start=axis, end=axis + 1))
            elif value.dtype != dtype:
                value = self.add("Cast", value, to=dtype)
            value.dtype, value.shape = dtype, ir.Shape([])
            self.scope.known[key], self.scope = value, current
        return self.scope.known[key]

    # Checks

    def token(self) -> ir.Value:
        return self.constant([0]) if self.scope.token is None else self.scope.token

    def new_token(self) -> ir.Value:
        token = self.value()
        token.dtype, token.shape = ir.DataType.INT64, ir.Shape([1])
        return token

    def check(self, test: ir.Value | None, message: str) -> None:
        """Fail at run time unless the scalar is true. Without one it always fails."""
        if test is None:
            # onnxruntime would fold a constant, and fail to load a model whose arm it may never have to run.
            one = self.add_node("RandomUniform", [], [self.value()], shape=[1], low=1.0, high=2.0)
            one.metadata_props[ALWAYS_FAILS] = message
            index = self.add("Cast", one.outputs[0], to=ir.DataType.INT64)
        else:
            index = self.add("Where", test, self.token(), self.constant([1]))
        node = self.add_node("Gather", [self.token(), index], [self.new_token()])
        frame = self.origin and last_frame(self.origin)
        place = f" ({frame['file'].replace(chr(92), '/').rpartition('/')[2]}:{frame['line']})" if frame else ""
        node.name = f"check {next(self._serials)}: {message}{place}"
        self.scope.token = node.outputs[0]

    def check_facts(self) -> None:
        """Add a check for each fact that has been assumed since the last call."""
        facts, self.sizes.unchecked[:] = dict.fromkeys(self.sizes.unchecked), []
        # A symbol that no value has is one of a kernel's own, such as an offset in memory.
        for fact in filter(self.is_bound, facts):
            if not self._is_in_the_signature(fact):
                names = {symbol: self.size_names.get(symbol, "size") for symbol in fact.free_symbols}
                self.check(self.number(fact), f"the sizes must satisfy {_Printer(names).doprint(fact)}")

    def _is_in_the_signature(self, fact: sympy.Basic) -> bool:
        """Whether the fact fixes a size of an input for all calls. The model declares it, and runtimes check it."""
        if self.scope is not self.root or not isinstance(fact, sympy.Eq):
            return False
        symbol, number = fact.args if fact.rhs.is_Integer else reversed(fact.args)
        _, value, axis = self._sources.get(symbol, (None, None, None))
        return number.is_Integer and value is not None and axis is not None and value.producer() is None


class _Printer(sympy.printing.StrPrinter):
    """Writes a fact as Python, with the names that the model's inputs give their sizes."""

    def __init__(self, names: dict[sympy.Basic, str]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self._names[symbol]

    def _print_Relational(self, test: sympy.Rel) -> str:
        return f"{self._print(test.lhs)} {test.rel_op} {self._print(test.rhs)}"
