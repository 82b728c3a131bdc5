"""Running one operation on torch's fake tensors, and trusting the result only as far as it is true.

A symbolic run gives each size of the result as an expression, but for the example's path through the kernel alone.
`x[:8]` of a length 5 has "the same length", under a guard that the length is at most 8. So the expression counts as a
candidate. The operation runs again with plain sizes: 0, 1, large ones, equal ones, and both sides of each guard. An
axis on which any of those runs disagrees gets a fresh symbol, and a result whose rank changes is unknown.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor

from astfx import structures
from astfx.analysis.shapes import values
from astfx.analysis.shapes.facts import Facts
from astfx.analysis.shapes.sizes import ANY_INT, ANY_SIZE, Symbols, evaluate, holds, is_size, is_symbolic_test, tidy
from astfx.analysis.shapes.state import Mode, unknown_test
from astfx.analysis.shapes.values import UNKNOWN, VARIES, Abstract, Held, NoAnswer, Real, Shape, TensorValue, key_of
from astfx.ir.modes import MODES
from astfx.torch_private import symbolic

Run = Callable[[Callable[[Abstract], Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a function that makes a fake of an abstract value, and the fakes of the arguments."""

Point = dict[sympy.Symbol, int]

MODES_THAT_MATTER = ("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "device")
_SPELLED_WITH = (sympy.Add, sympy.Mul, sympy.Pow, sympy.Integer, sympy.Symbol)
_FUNCTIONS = (symbolic.FloorDiv, symbolic.Mod, symbolic.PythonMod, symbolic.Max, symbolic.Min)
_LARGE = 100_003
_SPECIAL_SIZES = (0, 1, 2, 7, _LARGE)
_META = torch.device("meta")


class Kernels:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._plain = symbolic.FakeWorld()
        self._unit_results: dict[Hashable, Abstract] = {}

    def at_unit_sizes(self, name: Hashable, run: Run, arguments: Abstract, modes: tuple[Mode, ...]) -> Abstract:
        """The result where each axis and each unknown int is 1, which tells its dtype and its device."""

        def unit(value: Abstract) -> Abstract:
            if type(value) is TensorValue:
                return value.sized((1,) * value.rank)
            if isinstance(value, sympy.Basic):
                return 1 if is_size(value) else True
            return 1.0 if type(value) is Real else values.rebuilt(value, unit)

        arguments = unit(arguments)
        key = name, key_of(arguments), key_of(modes)
        if key not in self._unit_results:
            self._unit_results[key] = self._attempt(self._plain, run, arguments, modes, lambda size: size)
        if self._unit_results[key] is None:
            raise NoAnswer
        return self._unit_results[key][0]

    def result(self, run: Run, arguments: Abstract, modes: tuple[Mode, ...], facts: Facts) -> Abstract:
        """What the operation gives at all the sizes that the facts allow."""
        used = _symbols_in(arguments)
        has_reals = any(type(part) is Real for part in values.walk(arguments))
        for start in self._starts(used, facts):
            world = symbolic.FakeWorld() if used else self._plain
            if (found := self._symbolically(world, run, arguments, modes, start)) is not None:
                break
            if used and (found := self._plainly(run, arguments, modes, start, 1.0)):
                found = _without_sizes(found)  # the kernel takes no symbols, but it still tells ranks and dtypes
                break
        else:
            return UNKNOWN
        candidate = found[0]
        points = _points(start, world.guards(), facts) if used else []
        trials = [*((point, 1.0) for point in points), *((start, real) for real in (0.37, 2.9) if has_reals)]
        for point, real in trials:
            if candidate is UNKNOWN:  # which spares a kernel such as `split` making a piece for each of a large size
                break
            if seen := self._plainly(run, arguments, modes, point, real):
                candidate = _confirmed(candidate, seen[0], point)
        return self._with_fresh_symbols(candidate)

    def _plainly(self, run: Run, arguments: Abstract, modes: tuple[Mode, ...], point: Point, real: float) -> Abstract:
        try:
            return self._attempt(self._plain, run, _at(arguments, point, real), modes, lambda size: size)
        except ArithmeticError:
            return None

    def _starts(self, used: list[sympy.Symbol], facts: Facts) -> Iterator[Point]:
        """Sizes at which the operation may work. The hints need not, in an arm that the example does not take."""
        hints = {symbol: self._symbols.hints[symbol] for symbol in used}
        tried = []
        for wishes in (hints, *(dict.fromkeys(used, size) for size in (64, 2, 1, 840))):
            point = {symbol: _nearest(wish, facts.range(symbol)) for symbol, wish in wishes.items()}
            if point not in tried:
                tried.append(point)
                yield point

    def _symbolically(
        self, world: symbolic.FakeWorld, run: Run, arguments: Abstract, modes: tuple[Mode, ...], start: Point
    ) -> tuple[Abstract] | None:
        # The world calls its own symbols u0, u1 and so on, so ours go by other names there.
        renamed = {symbol: sympy.Symbol(f"s_{symbol}", **symbol.assumptions0) for symbol in start}
        for symbol, other in renamed.items():
            world.add_symbol(other, *self._symbols.info[symbol].range, start[symbol])

        def to_torch(size: Any) -> Any:
            if is_symbolic_test(size):
                return holds(size, start)
            return size if type(size) is int else world.integer(size.xreplace(renamed), evaluate(size, start))

        with symbolic.enable_python_dispatcher():  # many kernels in C++ take no symbols
            found = self._attempt(world, run, arguments, modes, to_torch)
        back = {other: symbol for symbol, other in renamed.items()}
        return found and values.map_symbolic(found, lambda size: size if size is VARIES else tidy(size.xreplace(back)))

    def _attempt(
        self,
        world: symbolic.FakeWorld,
        run: Run,
        arguments: Abstract,
        modes: tuple[Mode, ...],
        size: Callable[..., Any],
    ) -> tuple[Abstract] | None:
        """The result in a tuple, or None if the operation raises. A size that depends on data is `_Unknown`."""
        on_meta = any(type(part) is TensorValue and part.device == _META for part in values.walk(arguments))

        def fake(value: Abstract) -> Any:
            cls = type(value)
            if cls is TensorValue:
                device = _META if on_meta and value.rank else value.device
                tensor = world.tensor([size(each) for each in value.shape], value.dtype, device, value.requires_grad)
                return tensor.clone() if value.requires_grad and torch.is_grad_enabled() else tensor
            if isinstance(value, sympy.Basic):
                return size(value)
            if cls is Shape:
                return torch.Size(map(fake, value))
            if cls is Real or cls is Held:
                return value.hint if cls is Real else value.value
            if cls in (tuple, list, dict, slice) or isinstance(value, tuple) or values.is_known(value):
                return values.rebuilt(value, fake)
            raise NoAnswer

        try:
            with entered(modes), world.mode:
                return (_abstracted(run(fake, *fake(arguments)), world),)
        except Exception:  # a kernel may reject its arguments in any way
            return None

    def _with_fresh_symbols(self, candidate: Abstract) -> Abstract:
        made: dict[Any, Any] = {}

        def fresh(size: Any, range: Any) -> Abstract:
            if type(size) is not _Unknown:
                return size
            if size not in made:
                made[size] = self._symbols.fresh(range, size.hint)
            return made[size]

        def convert(value: Abstract) -> Abstract:
            if type(value) is TensorValue:
                return value.sized(fresh(size, ANY_SIZE) for size in value.shape)
            if value is _SOME_BOOL:
                return unknown_test(self._symbols)
            return fresh(value, ANY_INT) if type(value) is _Unknown else values.rebuilt(value, convert)

        return convert(candidate)


class _Unknown:
    """A size of a result that no expression in the arguments' sizes gives."""

    def __init__(self, hint: int = 3) -> None:
        self.hint = hint


_SOME_BOOL = object()


@contextlib.contextmanager
def entered(modes: tuple[Mode, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, args, kwargs in modes:
            if kind == "inference_mode":  # it has the same effect on notes, and fake tensors cannot be made in it
                stack.enter_context(torch.set_grad_enabled(not all((*args, *dict(kwargs).values()))))
            else:
                stack.enter_context(MODES[kind](*args, **dict(kwargs)))
        yield


def settings_under(modes: tuple[Mode, ...]) -> tuple[bool, bool]:
    """Whether gradients are on, and whether autocast is, inside these modes."""
    with entered(modes):
        devices = ("cpu", "cuda", "xpu", "mps")
        return torch.is_grad_enabled(), any(map(torch.is_autocast_enabled, devices))


def _abstracted(result: Any, world: symbolic.FakeWorld) -> Abstract:
    unknown: dict[sympy.Basic, _Unknown] = {}

    def size(number: Any) -> Any:
        if not isinstance(number, torch.SymInt):
            return int(number)
        expression = symbolic.expression_of(number)
        is_spelled = all(isinstance(each, _SPELLED_WITH + _FUNCTIONS) for each in sympy.preorder_traversal(expression))
        if is_spelled and all(symbol.name.startswith("s_") for symbol in expression.free_symbols):
            return tidy(expression)
        return unknown.setdefault(expression, _Unknown())

    def convert(value: Any) -> Abstract:
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or value.is_nested or value.is_quantized:
                return UNKNOWN
            return TensorValue(tuple(map(size, value.shape)), value.dtype, value.device, value.requires_grad)
        if isinstance(value, (torch.SymInt, torch.Size)):
            return size(value) if isinstance(value, torch.SymInt) else Shape(map(size, value))
        if isinstance(value, (torch.SymFloat, torch.SymBool)):
            return Real() if isinstance(value, torch.SymFloat) else _SOME_BOOL
        if isinstance(value, (tuple, list)):
            return values.rebuilt(value, convert)
        return value if type(value) in structures.LITERALS else UNKNOWN

    return convert(result)


def _without_sizes(result: Abstract) -> Abstract:
    return _Unknown(max(result, 2)) if type(result) is int else values.rebuilt(result, _without_sizes)


def _symbols_in(arguments: Abstract) -> list[sympy.Symbol]:
    found = {symbol for part in values.walk(arguments) if isinstance(part, sympy.Basic) for symbol in part.free_symbols}
    return sorted(found - {VARIES}, key=str)


def _nearest(wish: int, range: tuple[float, float]) -> int:
    return int(min(max(wish, range[0]), range[1]))


def _at(arguments: Abstract, point: Point, real: float) -> Abstract:
    def convert(value: Abstract) -> Abstract:
        if isinstance(value, sympy.Basic):
            return evaluate(value, point) if is_size(value) else holds(value, point)
        return value.hint * real if type(value) is Real else values.rebuilt(value, convert)

    return convert(arguments)


def _points(start: Point, guards: list[sympy.Basic], facts: Facts) -> list[Point]:
    """Other values of the symbols. Those that are equal at the start also change together, as they may have to."""
    alike = [[other for other in start if start[other] == start[symbol]] for symbol in start]
    groups = {tuple(group): None for group in (*([symbol] for symbol in start), *alike, list(start))}
    edges = {
        abs(int(number)) + step
        for guard in guards
        for number in guard.atoms(sympy.Integer)
        for step in (-1, 0, 1)
        if abs(number) > 2
    }
    divisions = (each for guard in guards for each in guard.atoms(symbolic.Mod, symbolic.PythonMod))
    moduli = {int(each.args[1]) for each in divisions if each.args[1].is_Integer}
    found: list[Point] = []
    for group in groups:
        now = start[group[0]]
        negative = (-1, -2, -_LARGE) if facts.range(group[0])[0] < 0 else ()
        large = int(_LARGE ** (2 / max(len(group), 2)))  # so that the number of elements stays within 64 bits
        sizes = {*_SPECIAL_SIZES[:-1], large, now + 1, 2 * now, now * large, *edges, *start.values(), *negative}
        # A guard of a remainder has its other sides at every scale, and the facts may rule out the small sizes.
        sizes |= {(now // modulus + 1) * modulus + step for modulus in moduli for step in (-1, 0, 1)}
        for size in sorted(sizes):
            found.append(start | {symbol: _nearest(size, facts.range(symbol)) for symbol in group})
    for pair in itertools.combinations(start, 2):
        found += [start | dict(zip(pair, sizes)) for sizes in ((0, 1), (1, 0), (1, 1))]
    distinct = {tuple(point.values()): point for point in found if point != start}
    return sorted(filter(facts.allow, distinct.values()), key=lambda point: max(map(abs, point.values())))


def _confirmed(candidate: Abstract, seen: Abstract, point: Point) -> Abstract:
    """The candidate, without what the run at this point has shown to be false."""
    if type(candidate) is _Unknown or candidate is UNKNOWN:
        return candidate
    if is_size(candidate) and (is_size(seen) or type(seen) is _Unknown):
        with contextlib.suppress(ArithmeticError):
            if evaluate(candidate, point) == seen:
                return candidate
        return _Unknown(seen if type(seen) is int and 1 < seen < math.isqrt(_LARGE) else 3)
    if type(candidate) is bool or candidate is _SOME_BOOL:
        return candidate if candidate is seen else _SOME_BOOL
    if type(candidate) is not type(seen) or len(values.parts(candidate)) != len(values.parts(seen)):
        return UNKNOWN
    if type(candidate) is TensorValue and candidate.dtype != seen.dtype:
        return UNKNOWN
    if not values.parts(candidate) and type(candidate) is not TensorValue:
        return candidate if candidate == seen else Real() if type(candidate) is float else UNKNOWN
    others = iter(values.parts(seen))
    return values.rebuilt(candidate, lambda part: _confirmed(part, next(others), point))
