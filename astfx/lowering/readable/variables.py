"""Gives the variables their names. As in the model, a name is used again once its earlier value is no longer needed."""

from __future__ import annotations

import ast
import builtins
import keyword
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from astfx.ir.codegen import parameter_name
from astfx.lowering.readable.draft import Draft, Variable
from astfx.lowering.readable.liveness import Spans, spans_of
from astfx.lowering.readable.syntax import all_blocks, assigned_name, pairs_of

_NUMBERS_REUSED = 12  # trying every `x_n` so far would take quadratic time where thousands are live at once


@dataclass(eq=False)
class _Group:
    """Variables that get one name."""

    members: list[str]
    spans: Spans
    variable: Variable
    is_parameter: bool = False


def choose_names(function: ast.FunctionDef, draft: Draft) -> None:
    spans, parameters = spans_of(function), list(map(parameter_name, draft.placeholders))
    groups = {name: _Group([name], spans[name], Variable(name, True), True) for name in parameters}
    groups |= {name: _Group([name], spans[name], each) for name, each in draft.variables.items() if name in spans}
    for block in all_blocks(function):
        made_here = set(map(assigned_name, block))
        for target, value in (pair for statement in block for pair in pairs_of(statement)):
            if isinstance(value, ast.Name) and value.id in groups:
                _merge(groups, groups[target.id], groups[value.id], value.id in made_here)
    reserved = {*draft.globals, *draft.taken} - {*parameters, *draft.variables}
    names = _names(list(dict.fromkeys(groups.values())), reserved)
    for node in ast.walk(function):
        field = {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name", ast.ExceptHandler: "name"}.get(type(node))
        if field and getattr(node, field) in names:
            setattr(node, field, names[getattr(node, field)])


def _merge(groups: dict[str, _Group], target: _Group, source: _Group, is_fresh: bool) -> None:
    """Give both sides of `target = source` one name, so that the copy vanishes.

    It stays where the model has two names, as in `total = x` before a loop, unless the source was only just computed.
    """
    ours, theirs = target.variable, source.variable
    both_named = ours.is_models and theirs.is_models and ours.wish != theirs.wish
    if target is source or (both_named and (source.is_parameter or not is_fresh)) or target.spans.meets(source.spans):
        return
    keeps_source = source.is_parameter or (theirs.is_models and not ours.is_models and not is_fresh)
    variable = theirs if keeps_source and not target.is_parameter else ours
    small, large = sorted((target, source), key=lambda group: len(group.members))
    large.members += small.members
    large.spans.add(small.spans)
    large.variable, large.is_parameter = variable, target.is_parameter or source.is_parameter
    groups.update(dict.fromkeys(small.members, large))


def _names(groups: list[_Group], reserved: set[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    used: dict[str, Spans] = defaultdict(Spans)
    highest: Counter[str] = Counter()

    def candidates(group: _Group) -> Iterator[str]:
        wish = group.variable.wish if group.is_parameter else _usable(group.variable.wish)
        yield wish
        yield from (_usable(name) for name in group.variable.other_names if not hasattr(builtins, name))
        yield from (f"{wish}_{number}" for number in range(1, _NUMBERS_REUSED + 1))
        while True:
            highest[wish] += 1
            yield f"{wish}_{_NUMBERS_REUSED + highest[wish]}"

    for group in sorted(groups, key=_turn):
        name = next(name for name in candidates(group) if name not in reserved and not used[name].meets(group.spans))
        used[name].add(group.spans)
        names.update(dict.fromkeys(group.members, name))
    return names


def _turn(group: _Group) -> tuple[bool, bool, int]:
    """Parameters choose first, and the model's variables before those that astfx has named.

    One that has another name can wait. So an `x` that has to outlive the next `x` becomes the model's `residual`.
    """
    stretches = group.spans.stretches if group.variable.other_names else []
    return not group.is_parameter, not group.variable.is_models, sum(end - start + 1 for start, end in stretches)


def _usable(wish: str) -> str:
    """A name that Python takes as it is written, also inside a class, which would mangle `__x`."""
    name = unicodedata.normalize("NFKC", wish)
    name = name.lstrip("_") if name.startswith("__") else name
    return "value" if name == "_" or not name.isidentifier() else f"{name}_" if keyword.iskeyword(name) else name
