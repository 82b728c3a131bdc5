"""Private parts of the `ShapeEnv` that torch.export traces with: what it has assumed, and making it forget."""

from __future__ import annotations

import contextlib
import copy
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram, exported_program
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, RuntimeAssert, ShapeEnv, free_symbols
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import bound_sympy
from torch.utils._traceback import CapturedTraceback

__all__ = ["GuardOnDataDependentSymNode"]

# The results of `get_implications` depend on its argument alone.
_CACHES = [each for name, each in vars(ShapeEnv).items() if hasattr(each, "cache_clear") and name != "get_implications"]
_ASSUMPTIONS = ("guards", "axioms", "replacements", "divisible", "size_like")
_GENERIC_SIZE = sympy.Integer(64)
_NO_LIMIT = 2**62


def small_sizes_are_symbolic() -> contextlib.AbstractContextManager[object]:
    """Without this, torch takes every symbolic size to be at least 2, and tells nobody."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def stop_caching_kernels() -> None:
    """For the export that is running. With symbolic sizes, storing a kernel's result costs more than it saves."""
    torch._guards.detect_fake_mode().cache_enabled = False  # type: ignore[union-attr]


def expression_of(number: object) -> sympy.Basic:
    return (
        number.node.expr if isinstance(number, (torch.SymInt, torch.SymBool, torch.SymFloat)) else sympy.sympify(number)
    )


def question_of(error: GuardOnDataDependentSymNode) -> sympy.Basic:
    """What torch could not decide. The error's own `cond` has the example's values in place of the inputs' sizes."""
    asked = [frame.f_locals.get("orig_expr") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((each for each in reversed(asked) if each is not None), error.cond)


def settled(value: Any) -> Any:
    """The plain int or bool for a symbol that has turned out to have only one value, and any other value as it is."""
    if not isinstance(value, (torch.SymInt, torch.SymBool)) or value.node.expr.free_symbols:
        return value
    return int(value.node.expr) if isinstance(value, torch.SymInt) else bool(value.node.expr)


def computed(expression: sympy.Basic, values: Mapping[sympy.Basic, Any]) -> Any:
    """The expression's value, where its symbols have these, which may be symbolic ints."""
    return sympy_interp(PythonReferenceAnalysis, values, expression)  # type: ignore[arg-type]


def drop_guards(program: ExportedProgram, kept: ExportedProgram, is_idle: Callable[[sympy.Basic], bool]) -> None:
    """Take the idle guards, other than those of `kept`, from those that the program's `module()` tests."""
    env = exported_program._get_shape_env(program.graph_module)
    if env is not None:
        env.guards[:] = [guard for guard in env.guards if not is_idle(guard.expr)]
        code = exported_program._convert_guards_to_code(env if torch.__version__ < "2.10" else program.graph_module)
        program._guards_code = [each for each in program._guards_code if each in code or each in kept._guards_code]


def drop_unused_ranges(program: ExportedProgram) -> None:
    """Loading a program logs a warning for the range of each symbol that its graphs do not name."""
    parts = (each for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
    named: set[sympy.Basic] = set()
    for value in tree_leaves([node.meta.get("val") for part in parts for node in part.graph.nodes]):
        if isinstance(value, (torch.Tensor, torch.SymInt, torch.SymBool, torch.SymFloat)):
            named.update(free_symbols(value))
    for key in list(program.range_constraints):
        if not key.free_symbols <= named:
            del program.range_constraints[key]


def _hints(env: Any) -> dict[sympy.Symbol, sympy.Integer]:
    """The example's value for each symbol that has one."""
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val


class Assumptions:
    """What the running export takes to be true of its symbols."""

    def __init__(self) -> None:
        self._env: Any = torch._guards.detect_fake_mode().shape_env  # type: ignore[union-attr]
        self.tested: set[sympy.Basic] = set()  # the symbols that the model compares with something
        self.copies_of_inputs: set[sympy.Basic] = set()  # the symbols that an arm has for sizes of the inputs
        self._messages: dict[str, str] = {}
        self._typical: dict[sympy.Basic, sympy.Basic] = {}

    def mark(self) -> Mark:
        return Mark(self._env)

    def assume(self, fact: sympy.Basic) -> None:
        """From now on the fact holds. If it is about sizes that depend on data, torch will assert it."""
        if not self._env.guard_or_defer_runtime_assert(fact, str(fact)):
            raise RuntimeError(f"the sizes cannot satisfy {fact}")

    def decide(self, fact: sympy.Basic) -> bool | None:
        """Whether the fact holds, or None if that is open. Asking assumes nothing."""
        if not fact.free_symbols <= self._env.var_to_range.keys():
            return None
        found = self._env._maybe_evaluate_static(fact) if fact.free_symbols else fact
        return None if found is None else bool(found)

    def has_examples(self, expression: sympy.Basic) -> bool:
        """Whether it depends only on the sizes of the inputs, and on no data."""
        return expression.free_symbols <= _hints(self._env).keys()

    def is_about_data_sizes(self, fact: sympy.Basic) -> bool:
        """Whether it names an int that depends on data, other than one that stands for a bool."""
        unknown = fact.free_symbols - _hints(self._env).keys()
        return any(each.is_integer and self.bounds(each) != (0, 1) for each in unknown)

    def bounds(self, size: sympy.Basic) -> tuple[int | None, int | None]:
        """The least and the greatest value, where there is one."""
        found = self._env.bound_sympy(size)
        low, high = (
            int(each) if each.is_Integer and abs(each) < _NO_LIMIT else None for each in (found.lower, found.upper)
        )
        return low, high

    @contextlib.contextmanager
    def small_sizes_allowed(self) -> Iterator[None]:
        """For an export that has begun with sizes of at least 2. Its program takes smaller ones all the same.

        The assumption returns afterwards for sizes that are not `tested`, or later passes of torch's would guard it.
        """
        env = self._env
        raised = [symbol for symbol in _hints(env) if symbol.is_integer and env.var_to_range[symbol].lower == 2]
        _set_lower_bounds(env, raised, 0)
        yield
        _set_lower_bounds(env, [each for each in raised if each not in self.tested], 2)

    def value_of(self, symbol: sympy.Symbol) -> torch.SymInt:
        hint = _hints(self._env).get(symbol)
        return self._env.create_symintnode(symbol, hint=None if hint is None else int(hint))

    def either(
        self, first: int | torch.SymInt, second: int | torch.SymInt, condition: sympy.Basic
    ) -> int | torch.SymInt:
        """The size of a result of `cond`, from those in its arms. As in torch, it is new unless both are one."""
        one, other = expression_of(first), expression_of(second)
        if one == other and self.has_examples(one):
            return first
        size, bounds = self._env.create_unbacked_symint(), self._env.bound_sympy(one) | self._env.bound_sympy(other)
        self._env.constrain_symbol_range(size.node.expr, sympy.Max(0, bounds.lower), bounds.upper)
        usual = [one, other]
        if self.has_examples(condition):
            usual = [one if self.typical(condition) else other]
        self._typical[size.node.expr] = sympy.Max(*map(self.typical, usual), 2)
        return size

    def liken(self, symbol: sympy.Basic, original: sympy.Basic) -> None:
        """Give a new symbol the range and the typical value of the one whose value it has."""
        self._typical[symbol] = self.typical(original)
        if self.has_examples(original) or original in self.copies_of_inputs:
            self.copies_of_inputs.add(symbol)
        for limit, fact in zip(self.bounds(original), (sympy.Ge, sympy.Le)):
            if limit is not None:
                self.assume(fact(symbol, limit))

    def typical(self, expression: sympy.Basic) -> sympy.Basic:
        """The value for the example, where sizes that depend on data are taken not to be tiny."""
        hints, values = _hints(self._env), {}
        for symbol in expression.free_symbols:
            if symbol in hints:
                values[symbol] = hints[symbol]
            elif symbol.is_integer:
                bounds = self._env.var_to_range[symbol]
                values[symbol] = sorted([bounds.lower, self._typical.get(symbol, _GENERIC_SIZE), bounds.upper])[1]
            else:
                values[symbol] = sympy.Float(1)
        return expression.xreplace(values)

    def assert_guards(self) -> None:
        """Have export put its guards into the graph. It would leave them to `module()`, which other runtimes lack.

        Fixed and equal sizes need no assertion, since the program's inputs show them.
        """
        env = self._env
        facts = [fact for guard in env.guards if (fact := env.replace(guard.expr)).free_symbols]
        waiting = env.deferred_runtime_asserts.setdefault(None, [])
        waiting += [RuntimeAssert(fact, str(fact), CapturedTraceback.extract()) for fact in dict.fromkeys(facts)]

    def asserted(self) -> list[sympy.Basic]:
        """What export is going to assert of the inputs' sizes."""
        waiting = self._env.deferred_runtime_asserts.get(None, ())
        return list(dict.fromkeys(fact for each in waiting if (fact := self._env.replace(each.expr)).free_symbols))

    def note_message(self, mark: Mark, message: str) -> None:
        """All that has been assumed since the mark follows from a check with this message."""
        facts = mark.new_facts()
        for symbol in mark.constrained():
            ends = zip(self.bounds(symbol), mark.bounds(symbol), (sympy.Ge, sympy.Le))
            facts += [relation(symbol, new) for new, old, relation in ends if new is not None and new != old]
        self._messages |= {f"Runtime assertion failed for expression {fact}": message for fact in facts}

    def reword_assertions(self, module: torch.fx.GraphModule) -> None:
        """torch asserts what it has learnt from a check before the check itself, in words that mean little."""
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            node.update_arg(1, self._messages.get(node.args[1].partition(" on node")[0], node.args[1]))
        module.recompile()


class Mark:
    """A point in time to compare with, or to go back to."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._saved = {name: copy.copy(getattr(env, name)) for name in _ASSUMPTIONS}
        self._ranges = dict(env.var_to_range)
        self._asserted = {key: len(facts) for key, facts in env.deferred_runtime_asserts.items()}

    @property
    def symbols(self) -> Iterable[sympy.Symbol]:
        """Those that existed then."""
        return self._ranges.keys()

    def bounds(self, symbol: sympy.Symbol) -> tuple[sympy.Basic, sympy.Basic]:
        return self._ranges[symbol].lower, self._ranges[symbol].upper

    def new_facts(self) -> list[sympy.Basic]:
        """What has been assumed since."""
        env = self._env
        facts = [guard.expr for guard in env.guards[len(self._saved["guards"]) :]]
        for key, asserted in env.deferred_runtime_asserts.items():
            facts += [each.expr for each in asserted[self._asserted.get(key, 0) :]]
        return facts

    def constrained(self) -> dict[sympy.Symbol, int | None]:
        """The old symbols about which more is known now, each with its value if only one is left."""
        env, old = self._env, self._ranges
        found = {symbol for fact in self.new_facts() if fact.free_symbols <= old.keys() for symbol in fact.free_symbols}
        found |= {symbol for symbol, bounds in old.items() if env.var_to_range[symbol] != bounds}
        found |= (env.replacements.keys() - self._saved["replacements"].keys()) & old.keys()
        return {symbol: int(value) if (value := env.replace(symbol)).is_Integer else None for symbol in found}

    def only_not_empty(self) -> set[sympy.Symbol]:
        """The sizes of the inputs of which nothing is known now but that they are not 0."""
        inputs = _hints(self._env).keys() - self._env.replacements.keys()
        ranges = {
            symbol: type(each)(sympy.Max(1, each.lower), each.upper)
            for symbol, each in self._ranges.items()
            if symbol in inputs and each.upper >= 1
        }
        for fact in self.new_facts():
            if fact.free_symbols <= self._ranges.keys():
                if not fact.free_symbols <= ranges.keys() or bound_sympy(fact, ranges).lower is not sympy.true:
                    inputs -= fact.free_symbols
        return inputs

    def allow_small_results(self) -> None:
        """An older fake kernel, such as that of torchvision's `nms`, declares that it gives at least two rows."""
        ranges = self._env.var_to_range
        new = itertools.islice(reversed(ranges), len(ranges) - len(self._ranges))
        if raised := [symbol for symbol in new if symbol.is_integer and ranges[symbol].lower == 2]:
            _set_lower_bounds(self._env, raised, 0)

    def has_narrowed(self) -> bool:
        """Whether more is known of an old symbol than that a size of the inputs is fixed, or equal to another."""
        hints = _hints(self._env)
        tied = {each for key, value in self._env.replacements.items() for each in (key, *value.free_symbols)}
        return any(symbol not in hints or symbol not in tied for symbol in self.constrained())

    def forget(self, results_too: bool = False) -> None:
        """Undo what has been assumed since. With `results_too`, nothing that was computed since will be used."""
        env = self._env
        for name, saved in self._saved.items():
            kept = copy.copy(saved)
            if name == "size_like":
                kept |= env.size_like - self._ranges.keys()
            setattr(env, name, kept)
        env.var_to_range.update(self._ranges)
        for key, asserted in env.deferred_runtime_asserts.items():
            del asserted[self._asserted.get(key, 0) :]
        if results_too:
            env.fake_tensor_cache.clear()
            env.pending_fresh_unbacked_symbols.clear()
        _clear_caches(env)


def _set_lower_bounds(env: Any, symbols: Iterable[sympy.Symbol], lower: int) -> None:
    for symbol in symbols:
        if (bounds := env.var_to_range[symbol]).lower <= 2 <= bounds.upper:
            env.var_to_range[symbol] = type(bounds)(lower, bounds.upper)
    _clear_caches(env)


def _clear_caches(env: Any) -> None:
    env._version_counter += 1
    if hasattr(env, "_replacements_version_counter"):
        env._replacements_version_counter += 1
    for cache in _CACHES:
        cache.cache_clear()
