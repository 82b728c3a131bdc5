"""Where a tensor's dtype and device come from, so that `x.view(-1).dtype` counts as a repeat of `x.dtype`.

Only operations that autocast leaves alone keep a dtype here.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from astfx.analysis.abstract import NUMBERS
from astfx.analysis.operators import row_of
from astfx.ir.nodes import calls

TypeOf = Callable[[Argument], type | None]

_KEEP_BOTH = frozenset(
    """view reshape expand permute transpose t unsqueeze squeeze flatten unflatten narrow select repeat contiguous
    clone detach to new_zeros new_ones new_empty new_full zeros_like ones_like empty_like full_like""".split()
)
"""Unless an argument names another dtype or device."""
_KEEP_DEVICE = frozenset("float double half bfloat16 long int bool".split())
_FACTORIES = frozenset("zeros ones empty full arange eye".split())
_ELEMENTWISE = tuple(getattr(operator, name) for name in "add sub mul truediv and_ or_ eq ne lt le gt ge neg".split())
_KINDS = {"dtype": torch.dtype, "device": torch.device}


def sources_of(node: fx.Node, aspect: str, type_of: TypeOf) -> list[Argument]:
    """If these all have one "dtype" or "device", or are that, the node's tensor has it too. Often there are none."""
    name, first = row_of(node).name, next(iter(node.args), None)
    if node.target is operator.getitem:
        return [first] if type_of(first) is Tensor else []
    if calls(node, *_ELEMENTWISE):
        operands = [each for each in node.args if type_of(each) not in NUMBERS]
        return operands if aspect == "device" and all(type_of(each) is Tensor for each in operands) else []
    keeps = name in _KEEP_BOTH or (aspect == "device" and name in _KEEP_DEVICE)
    if "out" in node.kwargs or not (name in _FACTORIES or (keeps and type_of(first) is Tensor)):
        return []
    named = [node.kwargs[aspect]] if node.kwargs.get(aspect) is not None else []
    if name == "to" or (name == "view" and aspect == "dtype"):  # these also take it by position
        if not node.kwargs.keys() <= {*_KINDS, "non_blocking", "copy", "memory_format"}:
            return []
        harmless = (*_KINDS.values(), bool) if name == "to" else (int, tuple, list, torch.Size)
        given = [each for each in node.args[1:] if type(each) not in harmless or type(each) is _KINDS[aspect]]
        named += [each for each in given if type_of(each) not in harmless or type_of(each) is _KINDS[aspect]]
    if named:
        return named if all(type_of(each) is _KINDS[aspect] for each in named) else []
    return [first] if keeps else []
