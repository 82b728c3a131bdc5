"""Makes a region's writes to outer tensors into results, since a target's regions have no effects.

    if test:                    if test:
        out[mask] += y              own = out.clone(); own[mask] += y; new = own
                                else:
                                    new = out
                                out.copy_(new)

In a loop the tensor is carried. Views of it that were taken outside are taken again inside, to see the writes.
"""

from __future__ import annotations

import operator

from torch import fx

from astfx.analysis.operators import row_of
from astfx.lowering.normalizing.blocks import Block, Branch, Loop, Program, operands_of
from astfx.lowering.refusing import Refusal

_VIEWS = frozenset(
    """getitem view view_as narrow select transpose swapaxes permute movedim t T mT data detach unsqueeze squeeze expand
    expand_as unflatten unfold diagonal split chunk unbind""".split()
)


def localize_writes(program: Program, block: Block) -> None:
    statements, block.statements = block.statements, []
    for statement in statements:
        block.statements.append(statement)
        if isinstance(statement, fx.Node):
            continue
        for inner in statement.blocks:
            localize_writes(program, inner)
        for carried in statement.carried if isinstance(statement, Loop) else ():
            if carried in _written(program, statement.blocks[0]):
                _own_copy(program, statement.blocks[0], carried, carried)
        while (base := _written_operand(program, statement)) is not None:
            result = program.variable(program.info[base].abstract, statement.origin)
            statement.results.append(result)
            if isinstance(statement, Loop):
                statement.first.append(base)
                statement.carried.append(program.variable(program.info[base].abstract, statement.origin))
                own = _own_copy(program, statement.body, base, statement.carried[-1])
                statement.body.results.append(own)
            for arm in statement.blocks if isinstance(statement, Branch) else ():
                is_written = _written(program, arm).keys() & set(program.roots(base))
                own = _own_copy(program, arm, base, base) if is_written else base
                arm.results.append(own)
            write = program.adding_to(block.statements, statement.origin)("copy_", base, result)
            program.info[write].writes = (base,)


def _written(program: Program, block: Block) -> dict[fx.Node, fx.Node]:
    """The tensors whose memory the block's own nodes write to, each with one of those nodes."""
    return {root: node for node in block.statements if isinstance(node, fx.Node) for root in program.written_by(node)}


def _own_copy(program: Program, block: Block, tensor: fx.Node, source: fx.Node) -> fx.Node:
    start: list = []
    own = program.adding_to(start, program.info[tensor].origin)("clone", source)
    program.info[own].abstract = program.info[tensor].abstract
    program.substitute(block, {tensor: own})
    block.statements[:0] = start
    return own


def _written_operand(program: Program, region: Branch | Loop) -> fx.Node | None:
    """An outer tensor that the region writes to, and that shares its memory with no other operand."""
    written = {root: node for block in region.blocks for root, node in _written(program, block).items()}
    while written:
        operands = [(each, set(program.roots(each))) for each in operands_of(region)]
        roots = next((roots for _, roots in operands if roots & written.keys()), None)
        if roots is None:
            break
        aliases = [each for each, others in operands if roots & others]
        if len(aliases) == 1:
            return aliases[0]
        view = max(aliases, key=lambda each: program.info[each].serial)
        if not program.info[view].shares or not (view.target is operator.getitem or row_of(view).name in _VIEWS):
            construct = (
                "an in-place write, inside a branch or loop, to a tensor that may share memory with another one there"
            )
            origin = program.info[written[next(iter(roots & written.keys()))]].origin
            raise Refusal(
                construct,
                "clone the tensor before the branch or loop",
                origin,
                frozenset(filter(None, [region.origin])),
            )
        for block in region.blocks:
            twin = program.copy(view, {})
            program.substitute(block, {view: twin})
            block.statements.insert(0, twin)
    return None
