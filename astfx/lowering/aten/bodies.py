"""What `cond` and `while_loop` ask of the graphs inside them.

A body takes tensors and symbolic ints, and holds no tensor of its own. It returns tensors only, each with memory of its
own and without gaps.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import Tensor, fx

from astfx.ir.tree import fetch
from astfx.lowering import spelling
from astfx.torch_private import operators, proxies
from astfx.torch_private.shape_env import Assumptions, expression_of, settled
from astfx.value import Value

Operand = Tensor | torch.SymInt


def sizes_in(operands: Sequence[Operand]) -> list[sympy.Basic]:
    return [expression_of(size) for each in operands for size in (each.shape if isinstance(each, Tensor) else [each])]


class Operands:
    """`passed` has those of a region's operands that are inputs of its bodies. Layers and constants are not.

    After them come the `symbols` that their sizes are made of, since a compiled body cannot get `n` from `n // 2`.
    """

    def __init__(self, values: Sequence[Value], assumptions: Assumptions, also_sizes_of: Sequence[Tensor] = ()) -> None:
        self._values = [settled(each) for each in values]
        dynamic = {_key(each): each for each in self._values if isinstance(each, (Tensor, *spelling.SYMBOLS))}
        self.passed: list[Operand] = [
            each if isinstance(each, (Tensor, torch.SymInt)) else spelling.as_tensor(each)
            for each in _apart(list(dynamic.values()))
        ]
        self._keys = list(dynamic)
        self.symbols = {symbol for size in sizes_in([*self.passed, *also_sizes_of]) for symbol in size.free_symbols}
        self.symbols = set(filter(proxies.is_tracked, self.symbols))
        self.passed += map(assumptions.value_of, sorted(self.symbols - dynamic.keys(), key=str))

    def inside(self, inputs: Sequence[Operand]) -> list[Value]:
        """All the operands, as a body with these inputs sees them."""
        own = dict(zip(self._keys, inputs))
        found: list[Value] = [own.get(_key(each), each) for each in self._values]
        return [
            new.item() if isinstance(old, (torch.SymBool, torch.SymFloat)) else new
            for old, new in zip(self._values, found)
        ]


def _key(value: Value) -> Hashable:
    return expression_of(value) if isinstance(value, torch.SymInt) else id(value)


class Packing(NamedTuple):
    """How a value crosses a region's border: as a contiguous tensor, whose axes are the value's in the given order."""

    is_number: bool
    order: tuple[int, ...]

    @classmethod
    def of(cls, value: Value, assumptions: Assumptions) -> Packing:
        """The order keeps the value's strides, so that a later `view` which the model may take stays possible."""
        if not isinstance(value, Tensor):
            return cls(True, ())
        strides = [assumptions.typical(expression_of(each)) for each in value.stride()]
        spread = [axis for axis, size in enumerate(value.shape) if strides[axis] and expression_of(size) != 1]
        by_stride = iter(sorted(spread, key=lambda axis: -strides[axis]))
        return cls(False, tuple(next(by_stride) if axis in spread else axis for axis in range(value.dim())))

    def pack(self, value: Value) -> Tensor:
        if self.is_number:
            return spelling.as_tensor(value)
        return value if self._is_in_order else value.permute(self.order)

    def unpack(self, tensor: Tensor) -> Value:
        if self.is_number:
            return tensor.item()
        return tensor if self._is_in_order else tensor.permute([self.order.index(at) for at in range(len(self.order))])

    @property
    def _is_in_order(self) -> bool:
        return self.order == tuple(range(len(self.order)))


def blank_like(tensor: Tensor) -> Tensor:
    """A contiguous tensor of this shape, of which export knows nothing else."""
    with proxies.unrecorded():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def merged(first: Tensor, second: Tensor, condition: sympy.Basic, assumptions: Assumptions) -> Tensor:
    """What `cond` gives for arms with these results."""
    with proxies.unrecorded():
        return first.new_empty([assumptions.either(*pair, condition) for pair in zip(first.shape, second.shape)])


def unshared(tensors: Sequence[Tensor], is_foreign: Callable[[Tensor], bool]) -> list[Tensor]:
    """The tensors, each contiguous and with memory of its own. Only those that are not so already are copied."""
    results, seen = [], set()
    for tensor in tensors:
        with proxies.unrecorded():
            layouts = [[*each.stride(), each.storage_offset()] for each in (tensor, blank_like(tensor))]
            is_dense = list(map(expression_of, layouts[0])) == list(map(expression_of, layouts[1]))
        if not is_dense or is_foreign(tensor) or proxies.storage_of(tensor) in seen:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        seen.add(proxies.storage_of(tensor))
        results.append(tensor)
    return results


def record(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Operand], assumptions: Assumptions
) -> fx.GraphModule:
    """The function as a body."""
    with proxies.unrecorded():
        # Export remembers on a tensor the symbol that `item()` gave for it, which no other graph can use.
        own = [each.detach() if isinstance(each, Tensor) else each for each in inputs]

    def body(*inputs: Operand) -> list[Tensor]:
        start = proxies.last_recorded()
        results = function(*inputs)
        held = [node.meta.get("val") for node in proxies.recorded_after(start) if node.op == "get_attr"]
        foreign = {proxies.storage_of(each) for each in (*inputs, *held) if isinstance(each, Tensor)}
        return unshared(results, lambda tensor: proxies.storage_of(tensor) in foreign)

    recorded = proxies.record_body(body, own)
    assumptions.reword_assertions(recorded)
    return recorded


def complete_inputs(bodies: Sequence[fx.GraphModule], passed: Sequence[Operand]) -> list[Operand]:
    """Make the weights and constants that any of the bodies holds further inputs of them all, and return all operands.

    `passed` are those for the last inputs that the bodies have so far.
    """
    held = {
        node: tensor
        for body in bodies
        for node in body.graph.find_nodes(op="get_attr")
        if isinstance(tensor := fetch(body, str(node.target)), Tensor)
    }
    known = list(map(id, passed))
    added = {id(tensor): tensor for tensor in held.values() if id(tensor) not in known}
    for body in bodies:
        graph = body.graph
        inputs = dict(zip(reversed(known), reversed(graph.find_nodes(op="placeholder"))))
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            for number, (key, tensor) in enumerate(added.items()):
                inputs[key] = graph.placeholder(f"held_{number}")
                with proxies.unrecorded():
                    inputs[key].meta["val"] = tensor.detach()
        own = [node for node in held if node.graph is graph]
        for node in own:
            node.replace_all_uses_with(inputs[id(held[node])])
            graph.erase_node(node)
        for name in {str(node.target) for node in own}:
            delattr(body, name)
        body.recompile()
    return [*passed, *_apart(list(added.values()), passed)]


def _apart(values: Sequence[Value], others: Sequence[Value] = ()) -> list[Value]:
    """The values, with a copy in place of each tensor that shares memory with another. torch refuses such operands."""
    seen = {proxies.storage_of(each) for each in others if isinstance(each, Tensor)}
    found = list(values)
    tensors = [position for position, each in enumerate(values) if isinstance(each, Tensor)]
    for position in sorted(tensors, key=lambda at: operators.base_of(values[at]) is not values[at]):  # views last
        if proxies.storage_of(values[position]) in seen:
            found[position] = values[position].clone()
        seen.add(proxies.storage_of(values[position]))
    return found
