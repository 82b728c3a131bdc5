"""Which instruction has put a given operand on the stack, in the bytecode of every supported Python.

For `self.log[key] = value`, the operand at depth 1 of `STORE_SUBSCR` comes from `LOAD_ATTR log`. The search walks
backwards through straight-line code only, and gives None as soon as two paths meet.
"""

from __future__ import annotations

import dis
import types
from typing import NamedTuple

from astfx.value import Value

VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_IGNORED = ("NOP", "EXTENDED_ARG", "PRECALL", "KW_NAMES", "RESUME")
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_JUMPS = frozenset(dis.opname[opcode] for opcode in (*dis.hasjrel, *dis.hasjabs))


class Step(NamedTuple):
    """An instruction. `effect` is how much the stack grows, and `is_join` whether a jump leads to it."""

    name: str
    argument: Value
    effect: int
    is_join: bool

    @property
    def is_call(self) -> bool:
        return self.name.startswith("CALL") and "INTRINSIC" not in self.name


def steps_of(code: types.CodeType) -> list[Step]:
    """The instructions, with one step for each load, store and call, and in-place operators under one name."""
    steps, carried, is_join = [], 0, False
    for each in dis.get_instructions(code):
        is_join |= each.is_jump_target
        carried += dis.stack_effect(each.opcode, each.arg, jump=False)
        if each.opname in _IGNORED:
            continue
        if each.opname in _PAIRS:
            for name, variable in zip(_PAIRS[each.opname], each.argval):
                steps.append(Step(name, variable, 1 if name == "LOAD_FAST" else -1, is_join))
                is_join = False
        else:
            is_in_place = each.opname.startswith("INPLACE_") or (each.opname == "BINARY_OP" and "=" in each.argrepr)
            steps.append(Step("INPLACE" if is_in_place else each.opname, each.argval, carried, is_join))
        carried, is_join = 0, False
    return steps


def producer(steps: list[Step], index: int, depth: int) -> int | None:
    """The index of the step that made what lies `depth` below the top of the stack when step `index` begins."""
    while index > 0 and not steps[index].is_join:
        index -= 1
        step = steps[index]
        if step.name in _JUMPS:
            return index if step.name == "FOR_ITER" and depth == 0 else None
        if (moved := _before_shuffle(step, depth)) is not None:
            depth = moved
        elif depth < _outputs(step):
            return index
        else:
            depth -= step.effect
    return None


def callee(steps: list[Step], index: int) -> int | None:
    """The producer of what the call at `index` calls."""
    found = producer(steps, index, -steps[index].effect)
    # Python keeps a NULL beside a callee that is no method, and may push that together with a global.
    is_padding = found is not None and (
        steps[found].name == "PUSH_NULL" or (steps[found].name == "LOAD_GLOBAL" and steps[found].effect == 2)
    )
    return producer(steps, index, -steps[index].effect - 1) if is_padding else found


def _outputs(step: Step) -> int:
    if step.name.startswith(("STORE_", "DELETE_", "POP_")):
        return 0
    only_pushes = step.name.startswith(("LOAD_", "PUSH_NULL", "BUILD_")) and step.name not in ATTRIBUTE_LOADS
    return max(1, step.effect if only_pushes else step.effect + 1)


def _before_shuffle(step: Step, depth: int) -> int | None:
    """Where an operand was before a step that only copies or reorders the stack; None for any other step."""
    if step.name in ("COPY", "DUP_TOP"):
        return depth - 1 if depth else (step.argument or 1) - 1
    if step.name == "DUP_TOP_TWO":
        return depth if depth < 2 else depth - 2
    if step.name == "SWAP":
        return {0: step.argument - 1, step.argument - 1: 0}.get(depth, depth)
    if step.name.startswith("ROT_"):
        count: int = _ROTATIONS.get(step.name) or step.argument
        return (depth + 1) % count if depth < count else depth
    return None
