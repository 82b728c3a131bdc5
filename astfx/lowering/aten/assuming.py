"""Sorts out what torch assumes about sizes while it runs one operation on fake tensors.

A fake kernel asks questions such as `n == 1` to choose strides or a faster path, and torch takes each answer as a
condition of the whole program. But the program holds the operation itself, which will ask again with the real sizes. So
such an answer is forgotten, and the program runs at sizes 0 and 1. Any other, such as `n >= 3` for a convolution, stays
and becomes an assertion.

For a size that depends on data there is no answer, and torch would raise. It gets the one for a typical size, which is
then forgotten or asserted in the same way.
"""

from __future__ import annotations

from collections.abc import Callable

import sympy

from astfx.torch_private import proxies
from astfx.torch_private.shape_env import Assumptions, GuardOnDataDependentSymNode, question_of
from astfx.value import Value

_MOST_QUESTIONS = 24


def run_kernel(operation: Callable[[], Value], assumptions: Assumptions) -> Value:
    """The result of an operation of torch's, which takes no decision that the program would not take again."""
    mark = assumptions.mark()
    result = _with_answers(operation, assumptions)
    mark.allow_small_results()
    facts = mark.new_facts()
    if any(map(only_excludes_tiny_sizes, facts)):
        mark.forget()
        for fact in facts:
            if not only_excludes_tiny_sizes(fact):
                assumptions.assume(fact)
    return result


def _with_answers(operation: Callable[[], Value], assumptions: Assumptions) -> Value:
    for _ in range(_MOST_QUESTIONS):
        start = proxies.Checkpoint()
        try:
            with proxies.calls_unwound():
                return operation()
        except GuardOnDataDependentSymNode as error:
            answer = assumptions.typical(question := question_of(error))
            if answer not in (sympy.true, sympy.false) or not start.go_back():
                raise
            assumptions.assume(fact := question if answer else sympy.Not(question))
            if isinstance(fact, sympy.Ne) and fact.rhs == 0:
                # Decomposing the program asks again. An input is hardly ever empty, so the program may assert that.
                for size in sympy.Mul.make_args(fact.lhs):
                    if size in assumptions.copies_of_inputs:
                        assumptions.assume(size >= 1)
    return operation()


def only_excludes_tiny_sizes(fact: sympy.Basic) -> bool:
    """Whether the fact is like `n * m != m` or `1 < n * m`. One about divisibility excludes large sizes too."""
    if any("Mod" in type(part).__name__ for part in sympy.preorder_traversal(fact)):
        return False
    if isinstance(fact, sympy.Or):
        return any(map(only_excludes_tiny_sizes, fact.args))
    if isinstance(fact, (sympy.Lt, sympy.Gt, sympy.Le, sympy.Ge)):
        return fact.lts == (1 if isinstance(fact, (sympy.Lt, sympy.Gt)) else 2)
    return isinstance(fact, sympy.Ne)
