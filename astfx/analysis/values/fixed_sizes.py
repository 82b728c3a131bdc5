"""The sizes that a model spells out as literals, followed through the operations that only rearrange a tensor.

    packed = prefix.view(batch, 3, 4, -1)           # (?, 3, 4, ?)
    layers = packed.permute(2, 0, 1, 3).split(2)    # two pieces of (2, ?, 3, ?)

So a loop over `layers` is unrolled, and what it builds keeps its structure. Every other size counts as unknown.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch
from torch import fx
from torch.fx.node import Argument

from astfx.analysis.operators import row_of, row_of_function, row_of_method

Sizes = tuple[int | None, ...]
SizesOf = Callable[[Argument], Sizes | None]

_LONGEST_CHAIN = 16
_MOST_ROWS, _MOST_PIECES = 8, 256  # a loop over more is better left a region


def length_of(node: fx.Node) -> int | None:
    """The length of a tensor, or of the tuple of a tensor's pieces, if literals decide it and it is small."""

    @functools.cache
    def sizes_of(source: fx.Node, depth: int) -> Sizes | None:
        rule = _RULES.get(_name(source)) if depth < _LONGEST_CHAIN and source.args else None
        return None if rule is None else rule(source, operands(depth + 1))

    def operands(depth: int) -> SizesOf:
        return lambda each: sizes_of(each, depth) if isinstance(each, fx.Node) else None

    if (pieces := _pieces(node, operands(0))) is not None:
        return pieces[0] if pieces[0] <= _MOST_PIECES else None
    rows = (sizes_of(node, 0) or (None,))[0]
    return rows if rows is not None and rows <= _MOST_ROWS else None


def _name(node: fx.Node) -> str:
    """The name of the tensor operation that the node calls, in any spelling; else ""."""
    if node.target is operator.getitem:
        return "getitem"
    row = row_of(node)
    return row.name if row is row_of_function(torch.cat) or row is row_of_method(row.name) else ""


def _listed(node: fx.Node) -> tuple[Argument, ...] | None:
    """The integers of `x.view(a, b)` or `x.view([a, b])`. One graph value by itself may be a whole shape."""
    given = node.args[1:]
    if len(given) == 1 and isinstance(given[0], (tuple, list)):
        return None if node.kwargs else tuple(given[0])
    return None if node.kwargs or (len(given) == 1 and type(given[0]) is not int) else given


def _axis(node: fx.Node, position: int, sizes: Sizes) -> int | None:
    """The argument `dim`, which is 0 if it is left out."""
    dim = node.args[position] if len(node.args) > position else node.kwargs.get("dim", 0)
    is_known = type(dim) is int and -len(sizes) <= dim < len(sizes) and node.kwargs.keys() <= {"dim"}
    return dim % len(sizes) if is_known and type(dim) is int else None


def _reshaped(node: fx.Node, sizes_of: SizesOf) -> Sizes | None:
    given = _listed(node)
    return tuple([size if type(size) is int and size >= 0 else None for size in given]) if given else None


def _permuted(node: fx.Node, sizes_of: SizesOf) -> Sizes | None:
    sizes, order = sizes_of(node.args[0]), _listed(node)
    if not sizes or not order or not all(type(dim) is int and -len(sizes) <= dim < len(sizes) for dim in order):
        return None
    return tuple([sizes[dim] for dim in order if type(dim) is int])


def _transposed(node: fx.Node, sizes_of: SizesOf) -> Sizes | None:
    sizes = sizes_of(node.args[0])
    if not sizes or (first := _axis(node, 1, sizes)) is None or (second := _axis(node, 2, sizes)) is None:
        return None
    return tuple([sizes[{first: second, second: first}.get(axis, axis)] for axis in range(len(sizes))])


def _joined(node: fx.Node, sizes_of: SizesOf) -> Sizes | None:
    operands = node.args[0] if isinstance(node.args[0], (tuple, list)) else ()
    known = [sizes for sizes in map(sizes_of, operands) if sizes]
    if len(known) < len(operands) or len(set(map(len, known))) != 1 or (axis := _axis(node, 1, known[0])) is None:
        return None
    along = [sizes[axis] for sizes in known]
    return (*known[0][:axis], None if None in along else sum(filter(None, along)), *known[0][axis + 1 :])


def _pieces(node: Argument, sizes_of: SizesOf) -> tuple[int, Sizes] | None:
    """For `unbind`, and for `split` by one size: how many pieces there are, and the sizes of each."""
    if not isinstance(node, fx.Node) or (name := _name(node)) not in ("split", "unbind") or not node.args:
        return None
    sizes = sizes_of(node.args[0])
    axis = _axis(node, 1 if name == "unbind" else 2, sizes) if sizes else None
    if not sizes or axis is None or not (total := sizes[axis]):
        return None
    if name == "unbind":
        return total, (*sizes[:axis], *sizes[axis + 1 :])
    step = node.args[1] if len(node.args) > 1 else None
    if type(step) is not int or step <= 0:
        return None
    return -(-total // step), (*sizes[:axis], None if total % step else step, *sizes[axis + 1 :])


def _item(node: fx.Node, sizes_of: SizesOf) -> Sizes | None:
    owner, index = node.args
    if type(index) is slice and (sizes := sizes_of(owner)):
        is_plain = all(type(bound) in (int, type(None)) for bound in (index.start, index.stop)) and index.step is None
        return (len(range(sizes[0])[index]) if is_plain and sizes[0] is not None else None, *sizes[1:])
    if type(index) is not int:
        return None
    if (pieces := _pieces(owner, sizes_of)) is not None:
        return pieces[1]
    return sizes[1:] if (sizes := sizes_of(owner)) else None


_RULES: dict[str, Callable[[fx.Node, SizesOf], Sizes | None]] = {
    "view": _reshaped,
    "reshape": _reshaped,
    "permute": _permuted,
    "transpose": _transposed,
    "cat": _joined,
    "getitem": _item,
    **dict.fromkeys(("to", "contiguous", "clone", "detach"), lambda node, sizes_of: sizes_of(node.args[0])),
}
