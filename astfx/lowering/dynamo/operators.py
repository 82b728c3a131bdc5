"""Branches, loops and checks as Dynamo can read them. It traces every function here."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from astfx.torch_private import operators
from astfx.torch_private.dynamo import check_symbol, guard_or_false, is_view
from astfx.value import Value

Body = Callable[..., Sequence[Value]]


def branch(test: Value, then: Body, orelse: Body, *operands: Value) -> Sequence[Value]:
    """Dynamo decides a test on sizes itself, and compiles again for others."""
    if _is(test, True):
        return then(None, *operands)
    if _is(test, False):
        return orelse(None, *operands)
    operands = _apart(operands)

    def results_of(arm: Body) -> tuple[Value, ...]:
        """A number comes in a tuple, which tells it from a tensor. The operator needs at least one result."""
        results = arm(None, *operands) or (0,)
        return tuple(_packed(each) if isinstance(each, Tensor) else (_packed(each),) for each in results)

    packed = torch.cond(_packed(test), lambda: results_of(then), lambda: results_of(orelse))
    return tuple(each if isinstance(each, Tensor) else each[0].item() for each in packed)


def loop(test: Value, body: Body, count: int, *operands: Value) -> Sequence[Value]:
    """The first `count` operands are carried."""
    numbers, fixed = tuple(not isinstance(each, Tensor) for each in operands[:count]), _apart(operands[count:])
    start = tuple(_packed(each) for each in (test, *operands[:count]))
    if torch.is_grad_enabled():
        start = _differentiable(start, operands)

    def iteration(_: Tensor, *before: Tensor) -> tuple[Tensor, ...]:
        again, *after = [_packed(each) for each in body(None, *_unpacked(before, numbers), *fixed)]
        return again, *[new.reshape(old.shape) for old, new in zip(before, after)]

    return _unpacked(torch.while_loop(lambda again, *_: again.clone(), iteration, start)[1:], numbers)


def check(holds: Value, message: str) -> None:
    if not _is(holds, True):
        operators.assert_async(_packed(holds), message)
        if not isinstance(holds, Tensor) and not _is(holds, False):
            check_symbol(holds)


def _is(test: Value, answer: bool) -> bool:
    """Whether Dynamo knows that the test has this answer, which it then guards."""
    return not isinstance(test, Tensor) and guard_or_false(test if answer else torch.sym_not(test))


def _packed(value: Value) -> Tensor:
    """The operators take and give tensors only, each contiguous and with memory of its own."""
    if isinstance(value, Tensor):
        return value.clone(memory_format=torch.contiguous_format)
    if isinstance(value, (bool, torch.SymBool)):
        return torch.scalar_tensor(value, dtype=torch.bool)
    return torch.scalar_tensor(value, dtype=torch.int64 if isinstance(value, (int, torch.SymInt)) else torch.float64)


def _unpacked(tensors: Sequence[Tensor], numbers: tuple[bool, ...]) -> tuple[Value, ...]:
    return tuple(each.item() if is_number else each for each, is_number in zip(tensors, numbers))


def _apart(operands: Sequence[Value]) -> tuple[Value, ...]:
    """The operators refuse operands that share memory."""
    return tuple(each.clone() if isinstance(each, Tensor) and is_view(each) else each for each in operands)


def _differentiable(start: Sequence[Tensor], operands: Sequence[Value]) -> tuple[Tensor, ...]:
    """`while_loop` loses the gradient through a carried tensor that needs none at first, such as a state of zeros."""
    held = [own for each in operands if isinstance(each, torch.nn.Module) for own in each.parameters()]
    sources = [each for each in (*operands, *held) if isinstance(each, Tensor) and each.requires_grad]
    if not sources:
        return tuple(start)
    zero = sources[0].flatten()[:0].sum()
    return tuple(
        each + zero.to(each) if each.is_floating_point() and not each.requires_grad else each for each in start
    )
