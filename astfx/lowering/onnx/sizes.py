"""The symbols that stand for sizes and numbers, and what is assumed of them.

No symbol has a value, so torch's kernels take the path that is right for every size, 0 and 1 included. What a kernel
needs, such as `n >= 3` for a convolution, becomes a fact. The writer turns each fact into a check at that place, and
an arm's facts are forgotten at its end. A few kernels insist on an answer. They get the example's, which is then a fact
too.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import sympy
import torch
from torch import Tensor

from astfx.lowering.aten.assuming import only_excludes_tiny_sizes
from astfx.lowering.refusing import Refusal
from astfx.torch_private import translation
from astfx.torch_private.guessing import GuessingEnv
from astfx.torch_private.shape_env import Mark, expression_of
from astfx.torch_private.symbolic import FakeWorld
from astfx.value import Value

Size = int | torch.SymInt

_TYPICAL = 64


class Sizes:
    def __init__(self) -> None:
        self.env = GuessingEnv()
        self.env.answer, self.env.note = self._answer, self._note
        self.world = FakeWorld(self.env)
        self.hints: dict[sympy.Basic, sympy.Basic] = {}
        """The value of each symbol for the example, where that is known."""
        self.unchecked: list[sympy.Basic] = []
        """The facts that no check stands for yet."""
        self.in_kernel = False
        """Whether the running code is torch's. The model's own Python may act on any answer that it gets."""
        self.stretched: set[sympy.Symbol] = set()
        """The symbols that are 1 in the example, and that a kernel has been told are more."""
        self._depth = 0

    def fresh(self, hint: int | None, least: int | None = 0) -> torch.SymInt:
        number = self.env.new_integer(least)
        if hint is not None:
            self.hints[expression_of(number)] = sympy.Integer(hint)
        return number

    def size(self, expression: sympy.Basic) -> Size:
        return int(expression) if expression.is_Integer else self.world.integer(expression, None)

    def tensor(self, shape: Sequence[Size], like: Tensor, strides: Sequence[Size] | None = None) -> Tensor:
        """A fake tensor, which is contiguous unless it is given strides."""
        strides = dense_strides(shape, range(len(shape))) if strides is None else strides
        return translation.fake_tensor(self.world.mode, shape, strides, like.dtype, like.device)

    def scalar(self, dtype: torch.dtype) -> Tensor:
        return self.world.tensor((), dtype, torch.device("cpu"), requires_grad=False)

    def hint(self, size: Size) -> int | None:
        found = size if isinstance(size, int) else expression_of(size).xreplace(self.hints)
        return int(found) if isinstance(found, (int, sympy.Integer)) else None

    def typical(self, size: Size) -> int:
        """The value for the example, if none of its sizes were 0 or 1."""
        if isinstance(size, int):
            return size
        return int((found := expression_of(size)).xreplace(self._typical(found.free_symbols, least=2)))

    def holds(self, test: bool | torch.SymBool) -> bool:
        """Whether the test is true on every call that gets here."""
        return test if isinstance(test, bool) else self.env.known(expression_of(test)) is sympy.true

    def assume(self, test: bool | torch.SymBool | sympy.Basic) -> None:
        if not self.env.guard_or_defer_runtime_assert(expression_of(test)):
            raise RuntimeError("the sizes do not fit the operation")

    def know(self, test: sympy.Basic) -> None:
        """Assume a fact that needs no check, since the graph has just tested it."""
        count, self._depth = len(self.unchecked), self._depth + 1
        self.env.guard_or_defer_runtime_assert(test)
        self._depth -= 1
        del self.unchecked[count:]

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """What is assumed inside holds only there."""
        mark = Mark(self.env)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            mark.forget(results_too=True)

    def with_ones_if_needed(self, operation: Callable[[], Value], has_written: Callable[[], bool]) -> Value:
        """Run an operation. If it fails because a size was taken to be more than the example's 1, fix that size."""
        fixed: set[sympy.Symbol] = set()
        while True:
            self.stretched = set()
            try:
                return operation()
            except RuntimeError:
                if not self.stretched - fixed or has_written():
                    raise
            fixed.add(symbol := max(self.stretched - fixed, key=sympy.default_sort_key))
            self.assume(sympy.Eq(symbol, 1))

    def _note(self, fact: sympy.Basic) -> None:
        if not self._depth and self.in_kernel and fact.xreplace(self.hints) is sympy.false:
            if ones := {symbol for symbol in fact.free_symbols if self.hints.get(symbol) == 1}:
                self.stretched |= ones
                raise RuntimeError(f"the example's sizes do not satisfy {fact}")
        self.unchecked.append(fact)

    def _answer(self, question: sympy.Basic) -> sympy.Basic:
        is_test = not isinstance(question, sympy.Expr)
        if is_test and self.in_kernel:
            # The path for sizes above 1 is the general one, so it is right for 0 and 1 too, and needs no check.
            answer = question.xreplace(self._typical(question.free_symbols, least=2))
            if answer in (sympy.true, sympy.false):
                if all(map(only_excludes_tiny_sizes, sympy.And.make_args(_fact(question, answer)))):
                    self.stretched |= {each for each in question.free_symbols if self.hints.get(each) == 1}
                    return answer
        is_guess = is_test and self.in_kernel
        answer = question.xreplace(self._typical(question.free_symbols) if is_guess else self.hints)
        if answer.free_symbols:
            raise Refusal(
                "a decision that depends on the data inside one call",
                "if the call is one that astfx keeps opaque, see why with astfx.explain; if it needs a fixed number, "
                "such as a count of pieces, compute with masks or indices instead",
            )
        self.assume(_fact(question, answer))
        return answer

    def _typical(self, symbols: Iterable[sympy.Basic], least: int | None = None) -> dict[sympy.Basic, sympy.Basic]:
        found = dict.fromkeys(symbols, sympy.Float(_TYPICAL))
        for symbol in found:
            if symbol.is_integer:
                hint, (low, high) = self.hints.get(symbol, sympy.Integer(_TYPICAL)), self.env.bounds(symbol)
                found[symbol] = sorted([low, hint if least is None else max(hint, sympy.Integer(least)), high])[1]
        return found


def dense_strides(shape: Sequence[Size], order: Iterable[int]) -> list[Size]:
    """The strides of a tensor without gaps, whose axes lie in memory in this order, outermost first."""
    strides: list[Size] = [1] * len(shape)
    for inner, outer in itertools.pairwise(reversed(list(order))):
        strides[outer] = strides[inner] * shape[inner]
    return strides


def _fact(question: sympy.Basic, answer: sympy.Basic) -> sympy.Basic:
    if isinstance(question, sympy.Expr):
        return sympy.Eq(question, answer)
    return question if answer else sympy.Not(question).to_nnf(simplify=False)
