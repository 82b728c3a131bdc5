"""Python values as the flat tuples of unshared tensors that `cond` and `while_loop` take and give."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from astfx import structures
from astfx.lowering import symbolic
from astfx.lowering.refusing import Inexpressible
from astfx.torch_private import exporting, operators
from astfx.value import Value


def _is_sequence(value: object) -> bool:
    return isinstance(value, (tuple, list))


def _like(template: Value, items: Iterable[Value]) -> Value:
    if isinstance(template, torch.Size):  # its constructor would ask symbols for their values
        return tuple(items)
    return structures.like(template, items) if isinstance(template, tuple) else type(template)(items)


def _map(values: Value, change: Callable[[Value], Value]) -> Value:
    """Like `map_leaves`, and also for the symbols in a `torch.Size`."""
    return structures.map_leaves(
        values, lambda leaf: tuple(map(change, leaf)) if isinstance(leaf, torch.Size) else change(leaf)
    )


class Operands:
    """`flat` has the tensors and symbols among a region's operands, with those of its modules."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.values = values
        self.flat: list[Value] = []
        self._positions: dict[int, int] = {}
        self._modules: dict[nn.Module, dict[str, Tensor]] = {}
        self._numbers: set[int] = set()
        for leaf in structures.leaves(values):
            self._add(leaf)

    def _add(self, value: Value) -> None:
        if isinstance(value, nn.Module):
            tensors = [*value.named_parameters(remove_duplicate=False), *value.named_buffers(remove_duplicate=False)]
            for tensor in self._modules.setdefault(value, dict(tensors)).values():
                self._add(tensor)
        elif isinstance(value, symbolic.DYNAMIC) and id(value) not in self._positions:
            self._positions[id(value)] = len(self.flat)
            if isinstance(value, (torch.SymBool, torch.SymFloat)):  # of all symbols, the operators take only ints
                self._numbers.add(len(self.flat))
                value = symbolic.as_tensor(value)
            self.flat.append(value)

    def signature(self) -> str:
        """A key that is equal for operands whose tensors and symbols have the same types, dtypes and shapes."""
        return repr([symbolic.describe(value) for value in self.flat])

    @contextlib.contextmanager
    def rebuilt(self, flat: Sequence[Value]) -> Iterator[Sequence[Value]]:
        """Yield the operands with `flat` in place of their own tensors and symbols, inside their modules too.

        Raises Inexpressible if the block changes a list or dict among them, since the operators cannot pass that on.
        """
        flat = [value.item() if position in self._numbers else value for position, value in enumerate(flat)]
        values = _map(
            self.values, lambda leaf: flat[self._positions[id(leaf)]] if id(leaf) in self._positions else leaf
        )
        before = _containers(values)
        with contextlib.ExitStack() as stack:
            for module, tensors in self._modules.items():
                own = {name: flat[self._positions[id(tensor)]] for name, tensor in tensors.items()}
                stack.enter_context(exporting.using_tensors(module, own))
            yield values
        if _containers(values) != before:
            raise Inexpressible("a list or dict that is changed inside a branch or loop")

    def check_writable(self, positions: Sequence[int]) -> None:
        """Refuse a write to these positions of `flat` if another operand views the same tensor and would miss it."""
        bases = [id(operators.base_of(value)) if isinstance(value, Tensor) else None for value in self.flat]
        if any(bases.count(bases[position]) > 1 for position in positions):
            raise Inexpressible("a write, inside a branch or loop, to a tensor that also goes in as another view")


def _containers(value: Value) -> object:
    """A snapshot of the nested containers, by the ids of their items. Two differ if a list or dict has changed."""
    if isinstance(value, dict):
        return {key: _containers(item) for key, item in value.items()}
    return [_containers(item) for item in value] if _is_sequence(value) else id(value)


class Layout:
    """How one result of a region travels as tensors. This base stands for a value that is the same on every path."""

    UNREAD: object = object()  # what a path gives for a result that nobody reads after it

    def __init__(self, value: Value) -> None:
        self.value = value

    def pack(self, value: Value, inputs: Sequence[Value]) -> list[Tensor]:
        """The value as tensors. An unread result becomes a filler, with symbolic sizes from the body's `inputs`."""
        return []

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        """The inverse of `pack`. It takes from the iterator as many tensors as `pack` gives."""
        return self.value


class _TensorLayout(Layout):
    def __init__(self, value: Tensor, in_loop: bool) -> None:
        self.value, self.in_loop = value, in_loop

    def pack(self, value: Value, inputs: Sequence[Value]) -> list[Tensor]:
        if isinstance(value, Tensor):
            return [value.clone(memory_format=torch.contiguous_format)]
        known: dict[str, Any] = {str(size): size for each in inputs if isinstance(each, Tensor) for size in each.shape}
        known |= {str(each): each for each in inputs if isinstance(each, torch.SymInt)}
        sizes: list[Any] = [size if isinstance(size, int) else known.get(str(size)) for size in self.value.shape]
        if self.in_loop and any(size is None for size in sizes):
            raise Inexpressible("a tensor that only a loop assigns, with a size that no input of the loop has")
        sizes = [1 if size is None else size for size in sizes]
        return [torch.zeros(sizes, dtype=self.value.dtype, device=self.value.device)]

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        return next(tensors)


class _NumberLayout(Layout):
    def pack(self, value: Value, inputs: Sequence[Value]) -> list[Tensor]:
        return [symbolic.as_tensor(0 if value is None else value, symbolic.number_dtype(self.value))]

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        return next(tensors).item()


class _SequenceLayout(Layout):
    def __init__(self, value: Value, items: list[Layout]) -> None:
        self.value, self.items = value, items

    def pack(self, value: Value, inputs: Sequence[Value]) -> list[Tensor]:
        if value is None:
            value = [None] * len(self.items)
        values = value.values() if isinstance(value, dict) else value
        return [tensor for layout, item in zip(self.items, values) for tensor in layout.pack(item, inputs)]

    def unpack(self, tensors: Iterator[Tensor]) -> Value:
        items = [layout.unpack(tensors) for layout in self.items]
        return dict(zip(self.value, items)) if isinstance(self.value, dict) else _like(self.value, items)


def common_layout(values: Sequence[Value], in_loop: bool = False) -> Layout:
    """The layout for a result that has these values on its paths. Raises Inexpressible if no one layout fits all."""
    first, *others = [value for value in values if value is not Layout.UNREAD] or [None]
    for other in others:
        if not _are_alike(first, other, in_loop):
            kinds = symbolic.describe(first), symbolic.describe(other)
            where = "before a loop and {} after a round" if in_loop else "on one path and {} on another"
            raise Inexpressible(f"a variable that is {kinds[0]} {where.format(kinds[1])}")
    if isinstance(first, Tensor):
        return _TensorLayout(first, in_loop)
    if _is_sequence(first) or type(first) is dict:
        columns = zip(*(each.values() if isinstance(each, dict) else each for each in (first, *others)))
        return _SequenceLayout(first, [common_layout(column, in_loop) for column in columns])
    if symbolic.number_dtype(first) is not None:
        return _NumberLayout(first)
    if isinstance(first, symbolic.Range) or (hasattr(first, "__dict__") and not others):
        raise Inexpressible(f"an object {symbolic.describe(first)} that leaves a branch or loop")
    return Layout(first)


def _are_alike(first: Value, other: Value, in_loop: bool) -> bool:
    if isinstance(first, Tensor):
        if not isinstance(other, Tensor) or (first.dtype, first.dim()) != (other.dtype, other.dim()):
            return False
        return not in_loop or all(exporting.statically_known_true(a == b) for a, b in zip(first.shape, other.shape))
    if symbolic.number_dtype(first) is not None:
        return symbolic.number_dtype(first) == symbolic.number_dtype(other)
    if type(first) is not type(other):
        return False
    if _is_sequence(first) or type(first) is dict:
        return len(first) == len(other) and (_is_sequence(first) or list(first) == list(other))
    return first is other or (not hasattr(first, "__dict__") and first == other)
