"""What is known about a node's value beyond its type: rank, dtype and length. It is worked out only when asked for.

A fact may rest on an assumption about an earlier node, such as an argument's rank. Using the fact marks those
assumptions, and only marked ones are guarded.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from astfx.capture.state.blocks import StagedRegion, inputs_of
from astfx.capture.state.inference import samples
from astfx.capture.state.inference.kinds import ARITHMETIC, NUMBERS, kind_of_object
from astfx.capture.state.values import UNSET
from astfx.ir import ops
from astfx.torch_private import tracing

_SPLITTERS = frozenset("split unbind tolist tensor_split hsplit vsplit dsplit unsafe_split chunk unsafe_chunk".split())
_SWITCHED_BY_BOOL = frozenset("getitem sum mean max min norm".split())  # a bool operand may decide their rank
_OF_ONE_TYPE = frozenset("size numel len dim int float bool".split())
_SHAPERS = frozenset("view reshape expand".split())
_INDIFFERENT = frozenset("to where masked_fill masked_fill_ fill_ dropout batch_norm requires_grad_".split())
_INDIFFERENT_KEYWORDS = frozenset(
    "training is_causal device requires_grad inplace enable_gqa mode align_corners".split()
)
RANK_CHANGERS = frozenset("unsqueeze_ squeeze_ resize_ resize_as_ set_ as_strided_".split())


class Fact(NamedTuple):
    sample: Any
    doubtful: bool = False  # the rank or dtype of a tensor, or the type of a number, may be another
    open_ended: bool = False  # the length of a sequence may be another
    optional: bool = False  # the value may be None instead
    guessed: bool = False  # the items of a run-time list, going by those put in so far


class Assumption(NamedTuple):
    """What `checks.guard_argument` may verify of a node, and which of that has been relied on."""

    name: str
    aspects: dict[str, Any]
    used: set[str]


def _name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def outline(sample: Any) -> Any:
    """A sample without its sizes and values."""
    if isinstance(sample, Tensor):
        return sample.dim(), sample.dtype
    return (type(sample), *map(outline, sample)) if isinstance(sample, (tuple, list)) else type(sample)


def either(facts: list[Fact | None]) -> Fact | None:
    """The fact of a value that is one of several. The first supplies the sample."""
    if any(fact is None for fact in facts):
        return None
    given = [fact for fact in facts if fact is not None and fact.sample is not None]
    if not given:
        return Fact(None) if facts else None
    first = given[0].sample
    if any(type(fact.sample) is not type(first) for fact in given):
        return Fact(first, doubtful=True) if all(type(fact.sample) in NUMBERS for fact in given) else None
    differs = any(outline(fact.sample) != outline(first) for fact in given)
    is_sequence = isinstance(first, (tuple, list))
    if differs and is_sequence and len({outline(item) for fact in given for item in fact.sample}) > 1:
        return None
    return Fact(
        next((fact.sample for fact in given if fact.sample), first) if is_sequence else first,
        (differs and not is_sequence) or any(fact.doubtful for fact in given),
        (differs and is_sequence) or any(fact.open_ended for fact in given),
        len(given) < len(facts) or any(fact.optional for fact in given),
        any(fact.guessed for fact in given),
    )


def _of_scalar(name: str, fact: Fact, inputs: list[Fact]) -> Fact:
    if name in _OF_ONE_TYPE:
        return Fact(fact.sample)
    is_mixed = name in ("min", "max", "pow") and any(type(each.sample) is not type(fact.sample) for each in inputs)
    return Fact(fact.sample, fact.doubtful or fact.guessed or is_mixed)


def _of_tensor(node: fx.Node, fact: Fact, inputs: list[Fact]) -> Fact:
    """A rank that may well be another is doubtful. One that is only rarely so is guessed, and guarded if it is used."""
    name, doubtful, guessed = _name_of(node), fact.doubtful, fact.guessed
    others = [each for each in inputs if not isinstance(each.sample, Tensor)]
    only_numbers_vary = all(type(each.sample) in NUMBERS for each in inputs if each.doubtful)
    if doubtful and only_numbers_vary and node.target not in ARITHMETIC:
        doubtful, guessed = False, True  # a number that is sometimes of another type hardly changes a rank
    if name in _SHAPERS and not others and len(node.args) > 1 and fact.sample.dim() == len(node.args) - 1:
        doubtful = False  # the rank is spelled out
    if any(each.open_ended and not any(isinstance(item, Tensor) for item in each.sample) for each in others):
        doubtful, guessed = doubtful or name != "tensor", True  # sizes of unknown number, or data that may be empty
    if name in _SWITCHED_BY_BOOL and any(type(each.sample) is bool for each in others):
        doubtful = True
    if name == "getitem" and any(isinstance(each.sample, Tensor) and each.sample.dim() != 1 for each in inputs[1:]):
        guessed = True  # a mask in place of indices would give another rank
    if name in ("flatten", "squeeze") and others:
        doubtful = True  # the dimensions are graph values
    if name == "squeeze":
        dim: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        doubtful, guessed = doubtful or dim == 0, True  # a batch often has one item
    return Fact(fact.sample, doubtful, guessed=guessed)


class Facts:
    def __init__(self, results: dict[fx.Node, tuple[StagedRegion, int]], ranks_change: bool) -> None:
        self._results = results
        self._ranks_change = ranks_change
        self._known: dict[fx.Node, Fact | None] = {}
        self._forgotten: set[fx.Node] = set()
        self._relied: dict[str, set[fx.Node]] = {}
        self.objects: dict[fx.Node, Any] = {}
        """The real value that a node has, or had in the example."""
        self.leaves: dict[fx.Node, nn.Module] = {}
        self.like: dict[fx.Node, Any] = {}
        """Nodes that have the facts of a node argument, as a loop's parameter has those of its first value."""
        self.items: dict[fx.Node, list[Any]] = {}
        """For each run-time list, what has been put in it."""
        self.among: dict[fx.Node, list[Any]] = {}
        """Nodes whose value is one of these node arguments."""
        self.foldable: dict[fx.Node, str] = {}
        """Nodes that stay live as values but are folded and guarded in a test, with a description of each."""
        self.devices: dict[fx.Node, torch.device] = {}
        self.observe: Callable[[fx.Node], Any] | None = None
        """Gives a node's value in the example, for when stand-ins fail."""
        self.any_unknown = False
        self.assumptions: dict[fx.Node, Assumption] = {}

    def forget(self, node: fx.Node) -> None:
        """Declare that nothing can be known of a node, whatever its operation suggests."""
        self._forgotten.add(node)

    def assume(self, node: fx.Node, name: str, **aspects: Any) -> Assumption:
        return self.assumptions.setdefault(node, Assumption(name, aspects, set()))

    def assume_like(self, node: fx.Node, name: str, value: Any) -> Assumption:
        """Take the node's type, and a tensor's rank and dtype, from `value`."""
        aspects: dict[str, Any] = {"type": kind_of_object(value).__qualname__}
        if isinstance(value, Tensor):
            with tracing.without_torch_function():
                aspects.update(rank=value.dim(), dtype=value.dtype)
        elif isinstance(value, np.ndarray):
            aspects.update(rank=value.ndim)
        return self.assume(node, name, **aspects)

    def rely(self, node: fx.Node, *aspects: str) -> None:
        """Note that the graph depends on these aspects of the node, and so on those of all it comes from."""
        for aspect in aspects:
            seen, pending = self._relied.setdefault(aspect, set()), [node]
            while pending:
                each = pending.pop()
                if each not in seen:
                    seen.add(each)
                    if each in self.assumptions:
                        self.assumptions[each].used.add(aspect)
                    pending += self._sources(each)

    def _sources(self, node: fx.Node) -> Iterable[fx.Node]:
        if node in self.objects or node in self._forgotten:
            return ()
        if node in self.like:
            return inputs_of(self.like[node])
        if node in self._results:
            return inputs_of(self.alternatives(node))
        if node.target is ops.choose or node in self.among:
            return inputs_of(self.among.get(node) or node.args[1:])
        return inputs_of(self.items[node]) if node in self.items else node.all_input_nodes

    def alternatives(self, result: fx.Node) -> list[Any]:
        """The node arguments that a region's result may be."""
        staged, index = self._results[result]
        found = [block.results[index] for block in staged.blocks]
        if staged.kind == "while":
            found.append(staged.initial[index])
        return [each for each in found if each is not UNSET]

    def of(self, argument: Any) -> Fact | None:
        pending, known = inputs_of(argument), self._known
        with tracing.without_torch_function():
            while pending:
                node = pending[-1]
                missing = () if node in known else [each for each in self._sources(node) if each not in known]
                if missing and node in self.items and node not in self._results:
                    known[node] = None  # its items may come from the list itself
                    facts = [self.of(item) for item in self.items[node]]
                    del known[node]
                    if any(each not in known for each in missing) or None in facts:
                        known[node] = None
                elif missing:
                    pending += missing
                else:
                    pending.pop()
                    if node not in known:
                        known[node] = self._attempt(node)
            return self._assembled(argument)

    def _assembled(self, argument: Any) -> Fact | None:
        if isinstance(argument, fx.Node):
            return self._known[argument]
        facts = [self._known[node] for node in inputs_of(argument)]
        if any(fact is None or fact.optional or fact.open_ended for fact in facts):
            return None
        return Fact(self._samples(argument), any(fact and fact.doubtful for fact in facts))

    def _samples(self, argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return self._known[argument].sample  # type: ignore[union-attr]
        if isinstance(argument, (tuple, list)):
            return (tuple if isinstance(argument, tuple) else list)([self._samples(item) for item in argument])
        if isinstance(argument, dict):
            return {key: self._samples(item) for key, item in argument.items()}
        if isinstance(argument, slice):
            return slice(*self._samples((argument.start, argument.stop, argument.step)))
        return argument

    def _attempt(self, node: fx.Node) -> Fact | None:
        try:
            fact = None if node in self._forgotten else self._compute(node)
        except Exception:  # stand-ins may fail in any way, which only leaves the fact unknown
            fact = None
        if fact is None:
            self.any_unknown = True
            fact = self._observed(node)
        if fact is not None and self._ranks_change and isinstance(fact.sample, Tensor):
            return fact._replace(doubtful=True)
        return fact

    def _observed(self, node: fx.Node) -> Fact | None:
        try:
            sample = samples.sample_of(self.observe(node)) if self.observe else None
        except Exception:
            return None
        if isinstance(sample, Tensor):
            self.assume_like(node, f"the value {node.name}", sample)
            return Fact(sample)
        if isinstance(sample, tuple) and hasattr(sample, "_fields"):
            self.assume(node, f"the value {node.name}", type=type(sample).__qualname__)
            return Fact(sample, guessed=True)
        return None if sample is None else Fact(sample, not isinstance(sample, (tuple, list)), True, guessed=True)

    def _compute(self, node: fx.Node) -> Fact | None:
        if node in self.objects:
            value = self.objects[node]
            return (
                None
                if isinstance(value, list)
                else Fact(value if isinstance(value, nn.Module) else samples.sample_of(value))
            )
        if node in self.like:
            return self._assembled(self.like[node])
        if node in self._results:
            return self._of_result(node)
        if node in self.items:
            item = either([self._assembled(each) for each in self.items[node]])
            if item is None or item.optional or item.open_ended:
                return None
            return Fact([item.sample] * samples.MADE_UP, item.doubtful, open_ended=True, guessed=True)
        if node.target is ops.choose or node in self.among:
            return either([self._assembled(each) for each in self.among.get(node) or node.args[1:]])
        inputs = [self._known[each] for each in node.all_input_nodes]
        if node.op == "placeholder" or any(fact is None for fact in inputs):
            return None
        if self._has_open_setting(node):
            return None
        args, kwargs = self._samples(node.args), self._samples(node.kwargs)
        if node in self.leaves:
            sample = samples.run_module(self.leaves[node], args if node.op == "call_module" else args[1:], kwargs)
        else:
            sample = samples.run_node(node, args, kwargs)
        return self._qualified(node, sample, inputs)  # type: ignore[arg-type]

    def _has_open_setting(self, node: fx.Node) -> bool:
        """Whether something like `keepdim` or `reduction`, which may decide the result's form, is a graph value."""
        name = _name_of(node)
        if name in _INDIFFERENT or getattr(node.target, "__module__", None) in ("_operator", "builtins", ops.__name__):
            return False
        given = (*node.args, *(item for key, item in node.kwargs.items() if key not in _INDIFFERENT_KEYWORDS))
        found = {each: type(self._samples(each)) for each in inputs_of(given)}
        settings = (bool, str, int) if name == "tensordot" else (bool, str)
        return any(kind in settings and each.op != "get_attr" for each, kind in found.items()) and (
            Tensor in found.values()
        )

    def _of_result(self, node: fx.Node) -> Fact | None:
        staged = self._results[node][0]
        if staged.kind == "transform":
            return None
        options = self.alternatives(node)
        if staged.kind == "if" and (test := self.of(staged.test)) is not None and test.sample is True:
            options.reverse()  # later operations are likeliest to accept the sizes of the example's own path
        return either([self._assembled(option) for option in options])

    def _qualified(self, node: fx.Node, sample: Any, inputs: list[Fact]) -> Fact:
        """Work out what about a result might be otherwise for other sizes and values."""
        inherited = Fact(sample, any(fact.doubtful for fact in inputs), guessed=any(fact.guessed for fact in inputs))
        if _name_of(node) in ("item", "tolist"):  # their type follows from a dtype or a rank
            self.assume(node, f"the result of {_name_of(node)}()", type=type(sample).__qualname__)
        if isinstance(sample, (tuple, list, range, str)):
            return self._of_sequence(node, inherited, inputs)
        if not isinstance(sample, Tensor):
            return _of_scalar(_name_of(node), inherited, inputs)
        fact = _of_tensor(node, inherited, inputs)
        if fact.guessed and not fact.doubtful:
            self.assume_like(node, f"the result of {_name_of(node)}()", sample)
        return fact._replace(guessed=False)

    def _of_sequence(self, node: fx.Node, fact: Fact, inputs: list[Fact]) -> Fact:
        name = _name_of(node)
        open_ended = self._is_open_ended(node, name, fact.sample, inputs)
        if name == "chunk" and not fact.doubtful and self._is_usually_fixed(node, len(fact.sample)):
            self.assume(node, "the result of chunk()", length=len(fact.sample))
            open_ended = False
        if isinstance(fact.sample, torch.Size):  # its items are integers whatever the tensor is
            return Fact(fact.sample, open_ended=open_ended)
        return fact._replace(open_ended=open_ended)

    def _is_open_ended(self, node: fx.Node, name: str, sample: Any, inputs: list[Fact]) -> bool:
        if isinstance(sample, (range, str, list)) and name != "meshgrid":  # a run-time list may be changed at any time
            return True
        if name in _SPLITTERS:
            sizes = node.args[1] if name == "split" and len(node.args) > 1 else None
            known = self._assembled(sizes)
            return known is None or known.open_ended or not isinstance(known.sample, (tuple, list))
        if any(fact.open_ended or (fact.doubtful and isinstance(sample, torch.Size)) for fact in inputs):
            return True
        return node.target in (operator.getitem, operator.mul) and len(inputs) > (
            node.target is operator.getitem and isinstance(node.args[0], fx.Node)
        )

    def _is_usually_fixed(self, node: fx.Node, length: int) -> bool:
        """`chunk` gives fewer pieces of a short dimension, which is likely only of a batch or of an argument's own."""
        given: tuple[Any, ...] = (*node.args, *node.kwargs.values(), 0)
        source, count, dim = given[:3]
        return count == length and dim != 0 and source not in self.objects and isinstance(dim, int)
