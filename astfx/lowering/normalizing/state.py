"""Gives a place to what outlives a call: the attributes that the graph assigns, and the tensors that it writes into.

"buffers"   the graph reads a buffer first, and copies the new value into it last
"io"        it has one more placeholder, and returns the new value after its result
"reset"     it works on a copy of the tensor, so each call starts from the value at export
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from astfx.analysis.shapes.declaration import Axis
from astfx.analysis.shapes.values import TensorValue
from astfx.ir.nodes import nodes_in
from astfx.lowering.normalizing import liveness
from astfx.lowering.normalizing.blocks import Block, Kept, Program, Statement, operands_of, own_uses, statements_in
from astfx.lowering.normalizing.results import StateMode
from astfx.lowering.normalizing.specializing.builder import number_dtype
from astfx.lowering.normalizing.specializing.node_effects import called_layer, changes_itself
from astfx.lowering.refusing import Refusal
from astfx.torch_private import operators


class Place(NamedTuple):
    name: str
    node: fx.Node
    """A held tensor, or an input."""
    value: Tensor
    axes: tuple[Axis, ...]


def place_state(program: Program, mode: StateMode) -> list[Place]:
    """Also adds to `program.reset`."""
    written = {root: node for node in program.nodes() for root in program.written_by(node) if root in program.held}
    _require_plain_writes(program, written, mode)
    start: list[Statement] = []
    add, places, copies = program.adding_to(start, None), [], {}
    for held in written:
        name, tensor = program.names.get(held, "state"), program.held[held]
        if mode == "buffers" and held not in program.reset_tensors:
            places.append(Place(name, held, tensor.detach().clone(), _axes(tensor, None)))
        elif mode == "reset" or held in program.reset_tensors:
            copies[held] = add("clone", held)
        else:
            copies[held] = program.variable(program.info[held].abstract, None)
            program.kept.append(Kept(name, copies[held], tensor))
            program.root.results.append(held)
    _substitute(program, copies)
    used = {node for statement in statements_in(program.root) for node in own_uses(statement)}
    used.update(nodes_in(program.output, [block.results for block in _blocks(program.root)]))
    sources = [_place(program, each, mode, used) for each in program.kept]
    read = {}
    for each, place in zip(program.kept, sources):
        read[each.variable] = add("clone" if program.is_tensor(each.variable) else "item", place.node)
        program.info[read[each.variable]].abstract = program.info[each.variable].abstract
    _substitute(program, read)
    program.root.statements[:0] = start
    _write_back(program, sources, mode)
    liveness.prune(program)
    program.reset += [
        program.names.get(held, "state") for held, copy in copies.items() if copy in program.root.statements
    ]
    return places + sources


def _blocks(block: Block) -> list[Block]:
    return [block, *(inner for each in statements_in(block) if not isinstance(each, fx.Node) for inner in each.blocks)]


def _substitute(program: Program, replacements: dict[fx.Node, fx.Node]) -> None:
    if replacements:
        program.substitute(program.root, replacements)
        program.output = fx.node.map_arg(program.output, lambda node: replacements.get(node, node))


def _axes(tensor: Tensor, found: Any) -> tuple[Axis, ...]:
    sizes = found.shape if type(found) is TensorValue else tensor.shape
    return tuple(
        Axis(int(now), None if isinstance(size, int) else f"state_{size}") for now, size in zip(tensor.shape, sizes)
    )


def _place(program: Program, kept: Kept, mode: StateMode, used: set[fx.Node]) -> Place:
    """The model's own tensor serves as the buffer, unless the graph also reads it as it was."""
    found, first = program.info[kept.variable].abstract, kept.first
    value = (
        first.detach().clone() if isinstance(first, Tensor) else torch.tensor(first, dtype=number_dtype(type(first)))
    )
    own = [each for each, held in program.held.items() if held is first and each not in used]
    if mode == "io":
        program.inputs.append(node := program.variable(found, None))
    else:
        node = own[0] if own else program.hold(value.clone())
    used.add(node)
    return Place(kept.name, node, value, _axes(value, found))


def _write_back(program: Program, places: list[Place], mode: StateMode) -> None:
    add = program.adding_to(program.root.statements, None)
    finals = [
        final if program.is_tensor(kept.variable) else add(torch.scalar_tensor, final, dtype=place.value.dtype)
        for kept, place, final in zip(program.kept, places, program.root.results)
    ]
    program.root.results = []
    if mode == "io" and finals:
        program.output = (program.output, *finals)
    for place, final in zip(places, finals) if mode == "buffers" else ():
        program.info[add("copy_", place.node, add("detach", final))].writes = (place.node,)


def _require_plain_writes(program: Program, written: dict[fx.Node, fx.Node], mode: StateMode) -> None:
    """A copy of a tensor cannot stand in for it where a layer, or another tensor, has its memory too."""
    top = set(program.root.statements)
    in_layers: set[int] = set()
    for node in program.nodes():
        if (layer := called_layer(program, node)) is not None:
            in_layers.update(map(id, (*layer.parameters(), *layer.buffers())) if written else ())
            if node not in top and changes_itself(layer):
                construct = "a layer that updates its own statistics inside a branch or loop"
                raise Refusal(construct, "call eval() on the model before the export", program.info[node].origin)
    bases = (
        [id(operators.base_of(each)) for each in program.held.values() if isinstance(each, Tensor)] if written else []
    )
    in_regions = {
        root
        for each in top
        if not isinstance(each, fx.Node)
        for node in operands_of(each)
        for root in program.roots(node)
    }
    for held, write in written.items():
        tensor = program.held[held]
        is_copied = mode != "buffers" or held in in_regions or held in program.reset_tensors
        if is_copied and (id(tensor) in in_layers or bases.count(id(operators.base_of(tensor))) > 1):
            construct = f"an in-place write to {program.names.get(held)}, which a layer or another tensor also holds"
            raise Refusal(construct, "make that change once, before the export", program.info[write].origin)
