"""What one function may change, as far as its instructions prove.

Objects are known only by the name under which the code finds them: that of an attribute, a global or a variable.

    def forward(self, x):
        seen = self.log         # `seen` is an alias of whatever is found under the name "log"
        seen += [len(x)]        # so the contents of that may change
        y = self.layer(x)
        y += 1                  # this changes only what something named "layer" returns
        self.calls += 1         # an attribute "calls" is assigned

So a list in `self.sizes` is proven to stay as it is. Where the target of a write cannot be followed back to a name,
it is `ANYTHING`.
"""

from __future__ import annotations

import collections
import functools
import inspect
import types
from typing import NamedTuple

from astfx.analysis.operators import row_of_method
from astfx.capture.interpreter.calls.untraced import operands
from astfx.capture.interpreter.calls.untraced.operands import ATTRIBUTE_LOADS, VARIABLE_LOADS, Step
from astfx.capture.state.plan import ANYTHING
from astfx.rewriting.compiling import all_codes
from astfx.torch_private import modules

SELF = "<self>"

MUTATORS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove discard clear update setdefault add sort
    reverse rotate move_to_end difference_update intersection_update symmetric_difference_update subtract fill put
    resize partition __setitem__ __delitem__ __iadd__ __imul__ __ior__""".split()
)
"""The methods by which a container or an array changes itself."""
CHANGE_AN_ARGUMENT = frozenset(
    """heappush heappop heappushpop heapreplace heapify insort insort_left insort_right shuffle setitem delitem iadd
    iconcat imul ior copyto fill_diagonal place put put_along_axis putmask at pack_into readinto""".split()
)
"""The functions of the standard library and of NumPy that change a container or an array that they are given."""
_POSITIONAL = ("CALL", "CALL_FUNCTION", "CALL_METHOD")
_CLASSES = frozenset("list dict set deque OrderedDict defaultdict Counter super".split())
_COPIERS = frozenset("list tuple dict set deque OrderedDict sorted copy".split())
_ACCESSORS = frozenset(
    """get getattr getitem __getitem__ pop setdefault next iter min max vars globals locals values items zip enumerate
    reversed map filter chain cast asarray""".split()
)
"""The calls whose result may be, or hold, an object that existed before."""
# For the calls that assign an attribute by name, where the name stands among the positional arguments.
_SETTERS = {"setattr": -2, "__setattr__": -2, "delattr": -1, "__delattr__": -1} | dict.fromkeys(
    ("register_buffer", "register_parameter", "register_module", "add_module"), 0
)
ATTRIBUTE_TABLES = frozenset({"vars", "__dict__", *modules.TABLES})


class Source(NamedTuple):
    """Where a value may come from: what is found under `name`, an item of that, or a shallow copy of either."""

    name: str
    is_item: bool = False
    is_copy: bool = False


class Writes:
    """The summary of one function, with the functions that it defines."""

    def __init__(self, outermost: types.CodeType) -> None:
        self._outermost = outermost
        self.named: set[str] = set()
        """Every name that it spells, also as a string."""
        self.own_attributes: set[str] = set()
        """What it assigns or deletes on `self`."""
        self.attributes: set[str] = set()
        """What it assigns or deletes on any other object. `ANYTHING` stands for a computed name."""
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()
        self.changed: set[Source] = set()
        """The objects whose contents it may change."""
        self.aliases: dict[str, set[Source]] = collections.defaultdict(set)
        """What it puts under each name. What it returns counts as put under `result`."""
        self.parameter, self.result = self._local("<parameter>"), self._local("<result>")
        self.changes_ranks = False
        self._tables: set[bool] = set()  # whether the `__dict__`s that it takes hold of are those of `self`
        for code in all_codes(outermost):
            self._read(code)
        for is_own in self._tables if self.changed else ():
            self._assign(ANYTHING, is_own)
        if self.changed and "globals" in self.named:
            self.globals.add(ANYTHING)

    def _local(self, name: str) -> str:
        """The name of a variable, made distinct from attributes and from the variables of other functions."""
        return name if name in self._outermost.co_freevars else f"{name} in {id(self._outermost)}"

    def _assign(self, name: str, is_own: bool) -> None:
        function = self._outermost.co_name
        is_new_object = function in ("__init__", "__post_init__")
        only_passes_on = function in ("__setattr__", "__delattr__") and name == ANYTHING  # its caller spells the name
        if not is_own or not (is_new_object or only_passes_on):
            (self.own_attributes if is_own else self.attributes).add(name)

    def _is_self(self, steps: list[Step], index: int, depth: int) -> bool:
        return self._sources(steps, index, depth) in ({Source(self._local("self"))}, {Source("super")})

    def _acts_on_self(self, steps: list[Step], index: int, call: int | None) -> bool:
        """For `self.name`, `super().name`, and calls such as `vars(self)` and `object.__setattr__(self, ...)`."""
        if steps[index].name == "LOAD_SUPER_ATTR" or (
            steps[index].name in ATTRIBUTE_LOADS and self._is_self(steps, index, 0)
        ):
            return True
        return (
            call is not None
            and steps[call].name in _POSITIONAL
            and self._is_self(steps, call, steps[call].argument - 1)
        )

    def _read(self, code: types.CodeType) -> None:
        texts = {each for value in code.co_consts for each in _strings_in(value)}
        self.named.update(code.co_names, texts)
        self.changes_ranks |= any(type(value) is tuple and "out" in value for value in code.co_consts)
        if texts & MUTATORS and "getattr" in code.co_names:
            self.changed.add(Source(ANYTHING))
        stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        named = code.co_argcount + code.co_kwonlyargcount
        for position, name in enumerate(code.co_varnames[: named + stars]):
            given = ANYTHING if code is not self._outermost else SELF if name == "self" else self.parameter
            self.aliases[self._local(name)].add(Source(given, is_copy=position >= named))  # each call has its own stars
        steps = operands.steps_of(code)
        calls = {operands.callee(steps, index): index for index, step in enumerate(steps) if step.is_call}
        for index, step in enumerate(steps):
            if step.name in ATTRIBUTE_LOADS or step.name in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._read_name(steps, index, calls.get(index))
            else:
                self._read_store(steps, index)

    def _read_name(self, steps: list[Step], index: int, call: int | None) -> None:
        """A load of a global or an attribute, which may be a function that writes. `call` is where it is called."""
        name, is_attribute = steps[index].argument, steps[index].name in ATTRIBUTE_LOADS
        if name in _SETTERS:
            assigned = ANYTHING if call is None else _text_argument(steps, call, _SETTERS[name])
            self._assign(assigned, self._acts_on_self(steps, index, call))
        elif name in ATTRIBUTE_TABLES:
            self._tables.add(self._acts_on_self(steps, index, call))
        elif name in CHANGE_AN_ARGUMENT and (call is not None or not is_attribute or name.startswith("i")):
            self.changed.add(Source(ANYTHING))
        elif not is_attribute and name in ("exec", "eval"):
            self.changed.add(Source(ANYTHING))
            self.attributes.add(ANYTHING)
        elif is_attribute and name in MUTATORS:
            receivers = self._sources(steps, index, 0) if steps[index].name != "LOAD_SUPER_ATTR" else {Source(SELF)}
            is_unbound = any(each.name in _CLASSES for each in receivers)  # as in `list.append(log, 1)`
            self.changed |= {Source(ANYTHING)} if is_unbound else receivers
        elif is_attribute and call is not None:
            self.changes_ranks |= bool(row_of_method(name).changes_shape)
            if name in ("train", "eval"):
                self.attributes.add("training")

    def _read_store(self, steps: list[Step], index: int) -> None:
        operation, name = steps[index][:2]
        if operation in ("STORE_ATTR", "DELETE_ATTR"):
            self._assign(name, self._is_self(steps, index, 0))
            self.changes_ranks |= name == "data"
            if operation == "STORE_ATTR":
                self.aliases[name] |= self._sources(steps, index, 1)
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self.globals.add(name)
            if operation == "STORE_GLOBAL":
                self.aliases[name] |= self._sources(steps, index, 0)
        elif operation in ("STORE_FAST", "STORE_DEREF"):
            self.aliases[self._local(name)] |= self._sources(steps, index, 0)
            if name in self._outermost.co_freevars:
                self.nonlocals.add(name)
        elif operation in ("STORE_SUBSCR", "DELETE_SUBSCR", "INPLACE", "STORE_SLICE"):
            self.changed |= self._sources(steps, index, 2 if operation == "STORE_SLICE" else 1)
        elif operation in ("RETURN_VALUE", "YIELD_VALUE"):
            self.aliases[self.result] |= self._sources(steps, index, 0)

    def _sources(self, steps: list[Step], index: int, depth: int) -> set[Source]:
        return self._made_by(steps, operands.producer(steps, index, depth))

    def _made_by(self, steps: list[Step], index: int | None) -> set[Source]:
        if index is None:
            return {Source(ANYTHING)}
        step = steps[index]
        if step.name.startswith(VARIABLE_LOADS):
            return {Source(self._local(step.argument))}
        if step.name in ATTRIBUTE_LOADS or step.name == "LOAD_GLOBAL":
            return {Source(step.argument)}
        if step.name.startswith(("LOAD_CONST", "COMPARE_OP", "UNARY_", "IS_OP", "FORMAT_", "BUILD_STRING")):
            return set()
        if step.name in ("INPLACE", "GET_ITER"):
            return self._sources(steps, index, step.name == "INPLACE")
        if step.name in ("BINARY_SUBSCR", "UNPACK_SEQUENCE", "FOR_ITER"):
            is_loop = step.name == "FOR_ITER"  # the loop jumps back here, but its iterator comes from just above
            whole = self._made_by(steps, index - 1) if is_loop else self._sources(steps, index, "SUBSCR" in step.name)
            return {Source(each.name, is_item=True) for each in whole}
        if step.name.startswith("BINARY_") and step.name != "BINARY_SLICE":
            return {each._replace(is_copy=True) for depth in (0, 1) for each in self._sources(steps, index, depth)}
        if step.name.startswith(("BUILD_", "LIST_", "SET_UPDATE", "DICT_", "BINARY_SLICE", "END_FOR")):
            return {Source(ANYTHING, is_copy=True)}
        if not step.is_call:
            return {Source(ANYTHING)}
        at = operands.callee(steps, index)
        if at is not None and steps[at].name == "MAKE_FUNCTION":  # a comprehension
            return {Source(ANYTHING, is_copy=True)}
        return {
            Source(ANYTHING, is_copy=each.name in _COPIERS) if each.name in _COPIERS | _ACCESSORS else each
            for each in self._made_by(steps, at)
        }


def _strings_in(constant: object) -> list[str]:
    found = constant if isinstance(constant, (tuple, frozenset)) else (constant,)
    return [each for each in found if isinstance(each, str) and each.isidentifier()]


def _text_argument(steps: list[Step], call: int, position: int) -> str:
    """The string literal that a call has at this position, or `ANYTHING`."""
    if steps[call].name not in _POSITIONAL:
        return ANYTHING
    at = operands.producer(steps, call, (steps[call].argument if position >= 0 else 0) - position - 1)
    is_literal = at is not None and steps[at].name == "LOAD_CONST" and isinstance(steps[at].argument, str)
    return steps[at].argument if at is not None and is_literal else ANYTHING


writes_of = functools.lru_cache(maxsize=1024)(Writes)
