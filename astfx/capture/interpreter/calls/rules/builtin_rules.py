"""What Python's builtins do while tracing."""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, fx, nn

from astfx import structures
from astfx.capture.builder import folding, lifting, queries
from astfx.capture.builder.side_effects import attribute_state
from astfx.capture.interpreter.calls import native_calls, opaque, recording, sourceless, stateful
from astfx.capture.interpreter.calls.rules import third_party
from astfx.capture.interpreter.calls.rules.registry import RULES, Rule, rule
from astfx.capture.interpreter.control import (
    exit_stacks,
    forks,
    generators,
    iteration,
    iterators,
    loops,
    reductions,
    zipping,
)
from astfx.capture.interpreter.expressions import attributes, containers, items, operators, prelude
from astfx.capture.state import call_stack, native, objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, Choice, GraphValue
from astfx.ir import checks, ops
from astfx.rewriting import is_rewritten
from astfx.runtime import plain
from astfx.structures import DYNAMIC, LITERALS
from astfx.value import Value

_LEGACY_TENSOR_TYPE = type(torch.FloatTensor)
_MISSING = object()


def _conversion(convert: Value, *methods: str) -> None:
    @rule(convert, distribute=True)
    def converted(trace: Trace, value: Value = _MISSING, /, *args: Value, **kwargs: Value) -> Value:
        if value is _MISSING:
            return native.run(convert, **kwargs)
        if type(value) is GraphValue and not args and trace.values.is_a(value.node, convert):
            return value
        if not structures.is_atom(value) and not isinstance(value, DYNAMIC):
            if method := objects.python_method(value, *methods):
                return trace.call(method, value, *args)
        if convert is hash:
            trace.twins.identify(value)
        if trace.depends_on_graph((value, args)):
            result = lifting.call(trace, convert, value, *args, **kwargs)
            if convert in (str, repr, format):
                trace.removable.add(result.node)
            return result
        with trace.paused():
            return native.run(convert, value, *args, **kwargs)


for _convert, *_methods in (
    (int, "__int__", "__index__"),
    (float, "__float__"),
    (complex,),
    (str,),
    (repr,),
    (format,),
    (round, "__round__"),
    (operator.index, "__index__"),
    (hash,),
):
    _conversion(_convert, *_methods)


@rule(bool, operator.truth, distribute=True, takes_optional_keys=True)
def _bool(trace: Trace, value: Value = False) -> Value:
    if not isinstance(value, DYNAMIC):
        value = forks.truth(trace, value)
    if type(value) is GraphValue and trace.values.is_a(value.node, bool):
        return value
    return value if type(value) is bool else lifting.call(trace, bool, value)


@rule(len, distribute=True, takes_optional_keys=True)
def _len(trace: Trace, value: Value) -> Value:
    if trace.entries(value) is not None:
        return trace.stager.method(value, "__len__")()
    trace.python.note_measured(value)
    if type(value) is GraphValue and (length := queries.length_of(trace, value)) is not None:
        return length
    if isinstance(value, DYNAMIC):
        return lifting.call(trace, len, value)
    value = attribute_state.up_to_date(trace, value)
    method = objects.python_method(value, "__len__")
    if isinstance(value, nn.Module):
        attributes.note_members(trace, value)
    return (
        native.run(len, value) if method is None or objects.package_of(method) == "torch" else trace.call(method, value)
    )


def _classes(wanted: Value) -> list[Value]:
    if isinstance(wanted, tuple) or hasattr(wanted, "__args__") and not isinstance(wanted, type):
        return [cls for part in (wanted if isinstance(wanted, tuple) else wanted.__args__) for cls in _classes(part)]
    return [wanted]


def _is_tensor_subclass(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, Tensor) and cls is not Tensor


def _none_apart(apply: Rule) -> Rule:
    """For a question about the type of a value that is None on some paths. It has a plain answer on each."""

    def ask(trace: Trace, value: Value, /, *args: Value, **kwargs: Value) -> Value:
        def answer(about: Value) -> Value:
            return apply(trace, about, *args, **kwargs)

        if type(value) is not GraphValue or not queries.is_optional(trace, value):
            return answer(value)
        is_given = operators.binary(trace, "is_not", value, None)
        return forks.branch(trace, is_given, lambda: answer(value), lambda: answer(None))

    return ask


@rule(isinstance, distribute=True, takes_optional_keys=True)
@_none_apart
def _isinstance(trace: Trace, value: Value, wanted: Value) -> Value:
    wanted = trace.resolve(wanted)
    if type(value) is not GraphValue and not isinstance(wanted, GraphValue):
        if isinstance(value, Tensor):
            with trace.paused():
                return native.run(isinstance, value, wanted)
        return native.run(isinstance, value, wanted)
    classes = [] if isinstance(wanted, GraphValue) else _classes(wanted)
    if any(cls is object or (cls is fx.Proxy and third_party.hears_of_tracing(trace)) for cls in classes):
        return True
    if classes and all(cls is fx.Proxy for cls in classes):
        return False
    classes = [Tensor if cls is torch.autograd.Variable else cls for cls in classes]  # it has every tensor for its own
    known_type = queries.type_of(trace, value) if classes else None
    special = [cls for cls in classes if _is_tensor_subclass(cls) or isinstance(cls, _LEGACY_TENSOR_TYPE)]
    if known_type is not None:
        is_known = native.run(issubclass, known_type, tuple(cls for cls in classes if cls not in special))
        if is_known or known_type is not Tensor or not special:
            return is_known
    test = lifting.removable_call(trace, isinstance, value, wanted)
    are_subclasses = all(map(_is_tensor_subclass, special))
    if known_type is Tensor and are_subclasses and not (trace.tensors.has_subclasses or trace.tensors.makes_parameters):
        is_one = isinstance(trace.values.peek_object(value.node), wanted)
        trace.make_foldable(test.node, is_one, f"whether a tensor is a {special[0].__name__}")
    return test


@rule(torch.is_tensor)
def _is_tensor(trace: Trace, value: Value) -> Value:
    return RULES[isinstance](trace, value, Tensor)


@rule(type, distribute=True, takes_optional_keys=True)
@_none_apart
def _type(trace: Trace, value: Value, *rest: Value, **kwargs: Value) -> Value:
    if rest or type(value) is not GraphValue:
        return native.run(type, value, *rest, **kwargs)
    known_type = queries.type_of(trace, value)
    if known_type is not Tensor:
        return known_type or lifting.removable_call(trace, type, value)
    if trace.tensors.has_subclasses:
        return lifting.removable_call(trace, type, value)
    # Most uses, such as `type(x) is tuple`, come out the same for all of these classes, and so leave no node.
    classes = tuple(dict.fromkeys([Tensor, nn.Parameter, *_subclasses_in_sight()]))
    names = tuple([f"{cls.__module__}.{cls.__qualname__}" for cls in classes])
    return Choice(lifting.removable_call(trace, ops.class_position, value, names), classes, [trace.site()])


def _subclasses_in_sight() -> list[type]:
    """The subclasses of Tensor that the running function spells, or that its module has among its globals."""
    frame = next(iter(call_stack.user_frames()), None)
    names = () if frame is None else {*frame.f_globals, *frame.f_code.co_names, *frame.f_code.co_consts}
    return [cls for cls in structures.walk(Tensor, type.__subclasses__) if cls.__name__ in names]


@rule(callable, distribute=True)
def _callable(trace: Trace, value: Value) -> Value:
    if type(value) is not GraphValue:
        return callable(value)
    known_type = queries.type_of(trace, value)
    return (
        lifting.removable_call(trace, callable, value)
        if known_type is None
        else objects.class_attribute(known_type, "__call__") is not UNBOUND
    )


def _by_name(apply: Rule) -> Rule:
    def with_plain_name(trace: Trace, owner: Value, name: Value, *rest: Value) -> Value:
        name = folding.decide(trace, name)
        if type(name) is Choice:
            return forks.over_options(trace, name, lambda option: with_plain_name(trace, owner, option, *rest))
        if not isinstance(name, (str, GraphValue)):
            native.throw(TypeError(f"attribute name must be string, not {type(name).__name__!r}"))
        return apply(trace, owner, folding.require(trace, name, "the name of an attribute"), *rest)

    return with_plain_name


def _getattr(trace: Trace, owner: Value, name: str, *default: Value) -> Value:
    return attributes.get_or(trace, owner, name, *default) if default else attributes.get(trace, owner, name)


RULES[getattr], RULES[hasattr] = _by_name(_getattr), _by_name(attributes.has)
RULES[setattr] = _by_name(attributes.assign)
RULES[delattr] = _by_name(lambda trace, owner, name: attributes.assign(trace, owner, name, UNBOUND))


@rule(id, distribute=True)
def _id(trace: Trace, value: Value) -> Value:
    """The stand-in for an argument is a copy, and the caller's object is another on each call."""
    trace.twins.identify(value)
    if (origin := trace.arguments.origins.get(id(value))) is not None:
        return trace.compute(id, origin.node)
    return native_calls.by_arguments(trace, id, value)


@rule(super)
def _super(trace: Trace, *args: Value) -> Value:
    args = args or _implicit_arguments(sys._getframe(1))
    if len(args) != 2 or not isinstance(args[1], GraphValue):
        return native.run(super, *args)
    instance = trace.resolve(args[1], keeps_optional_keys=True)
    if type(instance) is Choice:
        return forks.over_options(trace, instance, lambda option: _super(trace, args[0], option))
    if type(instance) is not GraphValue:
        return native.run(super, args[0], instance)
    cls = attributes.python_class(trace, instance)
    if cls is None or not issubclass(cls, args[0]):
        trace.unsupported("super() is given an object whose class is not known", instance)
    return attributes.SuperOfGraphValue(args[0], instance, cls)


def _implicit_arguments(frame: types.FrameType) -> tuple[Value, Value]:
    """The class and the object that a bare `super()` takes from its caller."""
    code, variables = frame.f_code, frame.f_locals
    if not code.co_argcount or not {"__class__", code.co_varnames[0]}.issubset(variables):
        native.throw(RuntimeError("super(): no arguments"))
    return variables["__class__"], variables[code.co_varnames[0]]


@rule(vars)
def _vars(trace: Trace, *owner: Value) -> Value:
    return attributes.get(trace, owner[0], "__dict__") if owner else sys._getframe(1).f_locals


@rule(dir)
def _dir(trace: Trace, *owner: Value) -> Value:
    if not owner:
        return sorted(sys._getframe(1).f_locals)
    if isinstance(trace.resolve(owner[0]), DYNAMIC):
        return lifting.call(trace, dir, *owner)
    if structures.own_dict(owner[0]) or id(owner[0]) in trace.plan.state_names:
        table = attribute_state.up_to_date(trace, attributes.get(trace, owner[0], "__dict__"))
        if type(table) is GraphValue:  # the object has moved into the graph
            return lifting.call(trace, dir, *owner)
    with trace.paused():
        return trace.provenance.new(native.run(dir, *owner))


@rule(list, distribute=True, takes_optional_keys=True)
def _list(trace: Trace, iterable: Value = ()) -> Value:
    return loops.collect(trace, iterable)


def _frozen(cls: type) -> None:
    @rule(cls, distribute=True, takes_optional_keys=True)
    def make(trace: Trace, iterable: Value = ()) -> Value:
        if type(iterable) is cls:
            return iterable
        collected = loops.collect(trace, iterable)
        if isinstance(collected, GraphValue) or (cls is not tuple and items.is_open(collected)):
            return lifting.removable_call(trace, cls, collected)
        return native.run(cls, collected)


_cls: type
for _cls in (tuple, frozenset, torch.Size):
    _frozen(_cls)
for _cls in (dict, set, collections.OrderedDict, collections.defaultdict, collections.deque):
    RULES[_cls] = lambda trace, /, *args, _cls=_cls, **kwargs: containers.construct(trace, _cls, args, kwargs)


@rule(range)
def _range(trace: Trace, *bounds: Value) -> Value:
    if not objects.holds_dynamic(bounds):
        return native.run(range, *bounds)
    lifted = [lifting.operand(trace, bound) for bound in bounds]
    whole = [
        each
        if trace.values.is_a_without_guard(each, int)
        else trace.emit("call_function", operator.index, (each,)).node
        for each in lifted
    ]
    return trace.compute(range, *whole)


@rule(iter)
def _iter(trace: Trace, iterable: Value, *sentinel: Value) -> Value:
    if sentinel:
        trace.unsupported("iter() with a sentinel is not supported", fix="write a while loop")
    return iteration.iterate(trace, iterable)


@rule(next, distribute=True)
def _next(trace: Trace, iterator: Value, *default: Value) -> Value:
    if type(iterator) is GraphValue:
        return lifting.call(trace, next, iterator, *default)
    if not isinstance(iterator, Iterator):
        native.throw(TypeError(f"{type(iterator).__name__!r} object is not an iterator"))
    is_new = isinstance(iterator, iterators.TracedIterator) or id(iterator) in trace.python.cursors
    if (
        not is_new
        and not (isinstance(iterator, types.GeneratorType) and is_rewritten(iterator.gi_code))
        and trace.provenance.is_outside(iterator)
    ):
        opaque.prepare(trace, objects.python_method(iterator, "__next__"), (iterator,), {})  # it outlives the call
        item = lifting.call(trace, next, trace.constant(iterator), *default)
        opaque.forget_state(trace)
        return item
    if isinstance(iterator, iterators.TracedIterator):
        source = iteration.taken_over(iterator)
    else:
        source = iteration.cursor(trace, iterator)
    if isinstance(source, generators.GeneratorIterator):
        source.use = "one"
    with _searching(source, lambda item: True):
        more = forks.truth(trace, source.has_next())
    if not default and type(more) is not bool:
        trace.emit("call_function", checks.check, (more.node, "StopIteration"))
        more = True
    item = forks.branch(trace, more, source.take, lambda: default[0] if default else native.throw(StopIteration()))
    source.end(is_exhausted=False)
    return item


def _searching(
    source: object, is_wanted: Callable[[Value], Value], stand_in: bool | None = None
) -> contextlib.AbstractContextManager[None]:
    if isinstance(source, generators.GeneratorIterator):
        return source.searched_for(is_wanted, stand_in)
    return contextlib.nullcontext()


@rule(zip)
def _zip(trace: Trace, *iterables: Value, strict: bool = False) -> Value:
    sources = [iteration.iterate(trace, each) for each in iterables]
    if len(set(sources)) < len(sources):
        return trace.call(prelude.zipped, tuple(sources), strict)
    return zipping.ZipIterator(trace, sources, strict=strict)


@rule(map)
def _map(trace: Trace, function: Value, *iterables: Value) -> Value:
    return zipping.ZipIterator(trace, [iteration.iterate(trace, each) for each in iterables], function)


@rule(enumerate)
def _enumerate(trace: Trace, iterable: Value, start: Value = 0) -> Value:
    return zipping.ZipIterator(
        trace, [iterators.RangeIterator(trace, start, None, 1), iteration.iterate(trace, iterable)]
    )


@rule(reversed)
def _reversed(trace: Trace, sequence: Value) -> Value:
    sequence = trace.resolve(sequence)
    if type(sequence) is range:
        return iteration.iterate(trace, sequence[::-1])
    if isinstance(sequence, Tensor) or (
        type(sequence) is GraphValue and trace.values.is_a(sequence.node, Tensor, presume=True)
    ):
        return recording.method(trace, sequence, "flip", (0,), {})  # a tensor, and no iterator
    if type(sequence) is GraphValue and not trace.values.is_a(
        sequence.node, torch.Size, tuple, list, range, str, presume=True
    ):
        sequence = sequence if queries.length_of(trace, sequence) else lifting.call(trace, ops.sequence, sequence)
    if isinstance(sequence, (*DYNAMIC, list, tuple)):
        return iterators.IndexIterator(
            trace, sequence, folding.decide(trace, trace.call(len, sequence)), backwards=True
        )
    if method := objects.python_method(sequence, "__reversed__"):
        return trace.call(method, sequence)
    if isinstance(sequence, nn.Module):
        return iteration.iterate(trace, loops.collect(trace, sequence)[::-1])
    return native.run(reversed, sequence)


RULES[filter] = lambda trace, keep, iterable: trace.call(prelude.filtered, keep, iterable)


def _test_of_all(builtin: Callable[..., bool], in_python: Callable[..., bool]) -> None:
    @rule(builtin, distribute=True)
    def test(trace: Trace, iterable: Value) -> Value:
        if type(iterable) in (list, tuple) and all(type(item) in LITERALS for item in iterable):
            return builtin(iterable)
        if isinstance(iterable, DYNAMIC):
            return lifting.call(trace, builtin, iterable)
        source = iteration.iterate(trace, iterable) if isinstance(iterable, types.GeneratorType) else iterable
        stops_at = builtin is any
        with _searching(source, lambda item: item if stops_at else operators.unary(trace, "not_", item), stops_at):
            return trace.call(in_python, source)


_test_of_all(any, prelude.any_of)
_test_of_all(all, prelude.all_of)


@rule(sum)
def _sum(trace: Trace, iterable: Value, /, start: Value = 0) -> Value:
    rest = trace.resolve(iterable)
    if reductions.must_interleave(trace, rest):
        return reductions.interleaved(
            trace, rest, functools.partial(operators.binary, trace, "add"), lambda: start, start
        )
    if isinstance(rest, types.GeneratorType):
        (start,), rest = reductions.fold_leading(trace, rest, operator.add, [start])
    collected = loops.collect(trace, rest)
    if isinstance(collected, GraphValue):
        total = lifting.call(trace, sum, collected, start)
        if trace.values.peek_items(collected.node) is not None:
            trace.values.declare_unknown(total.node)  # of no items, it is `start`
        return total
    if not objects.holds_dynamic((collected, start)) and all(map(structures.is_atom, collected)):
        return native.run(sum, collected, start)
    return functools.reduce(lambda total, item: operators.binary(trace, "add", total, item), collected, start)


def _extreme(builtin: Callable[..., Value], beats: Callable[[Value, Value], Value]) -> None:
    @rule(builtin)
    def extreme(trace: Trace, *args: Value, key: Value = None, **default: Value) -> Value:
        if len(args) == 1 and reductions.must_interleave(trace, args[0]):
            return one_by_one(trace, args[0], key, default)
        collected = reductions.collect(trace, args[0]) if len(args) == 1 else list(args)
        if key is not None:
            is_empty = operators.unary(trace, "not_", collected) if default else False
            return forks.branch(
                trace, is_empty, lambda: default["default"], lambda: trace.call(prelude.best, collected, key, beats)
            )
        if not objects.holds_dynamic(collected):
            return native.run(builtin, collected, **default)
        if isinstance(collected, GraphValue) or len(collected) == 1:
            return lifting.call(trace, builtin, collected, **default)
        return lifting.call(trace, builtin, *collected)

    def one_by_one(trace: Trace, generator: Value, key: Value, default: dict[str, Value]) -> Value:
        def scored(item: Value) -> tuple[Value, Value]:
            return item, item if key is None else trace.call(key, item)

        def better(best: tuple[Value, Value], other: tuple[Value, Value]) -> Value:
            return forks.branch(trace, trace.call(beats, other[1], best[1]), lambda: other, lambda: best)

        def if_empty() -> tuple[Value, ...]:
            return (native.run(builtin, (), **default),) * 2

        return reductions.interleaved(trace, generator, better, if_empty, prepare=scored)[0]


_extreme(min, operator.lt)
_extreme(max, operator.gt)


@rule(sorted)
def _sorted(trace: Trace, iterable: Value, /, *, key: Value = None, reverse: Value = False) -> Value:
    collected = loops.collect(trace, iterable)
    reverse = folding.require(trace, reverse, "the direction of a sort")
    keys = collected if key is None else loops.collect(trace, _map(trace, key, collected))
    if not objects.holds_dynamic(keys):
        order = native.run(sorted, range(len(keys)), key=keys.__getitem__, reverse=reverse)
        return trace.provenance.new([collected[index] for index in order])
    order = lifting.call(trace, ops.sorting_order, keys, reverse)
    if not isinstance(collected, GraphValue):
        order = [lifting.removable_call(trace, operator.getitem, order, index) for index in range(len(collected))]
        collected = tuple(collected)
    return loops.collect(trace, _map(trace, functools.partial(operator.getitem, collected), order))


@rule(functools.reduce)
def _reduce(trace: Trace, combine: Value, iterable: Value, *initial: Value) -> Value:
    so_far, rest = list(initial), trace.resolve(iterable)
    if reductions.must_interleave(trace, rest):
        if_empty = functools.partial(native.run, functools.reduce, operator.add, ())
        return reductions.interleaved(trace, rest, functools.partial(trace.call, combine), if_empty, *initial)
    if isinstance(rest, types.GeneratorType):
        so_far, rest = reductions.fold_leading(trace, rest, combine, so_far)
    collected = loops.collect(trace, rest)
    return trace.call(
        prelude.reduced, combine, operators.binary(trace, "add", so_far, collected) if so_far else collected
    )


@rule(inspect.getattr_static(contextlib.ExitStack, "_push_exit_callback"))
def _push_exit_callback(trace: Trace, stack: Value, callback: Value, is_sync: bool = True) -> None:
    """All the ways to register with an ExitStack end here."""
    trace.call(attributes.get(trace, attributes.get(trace, stack, "_exit_callbacks"), "append"), (is_sync, callback))
    exit_stacks.note_callback(trace, stack, callback)


RULES[eval], RULES[exec] = (functools.partial(sourceless.evaluate, run) for run in (eval, exec))


@rule(print)
def _print(trace: Trace, *args: Value, **kwargs: Value) -> None:
    if kwargs.get("file") is None and "stdout" in trace.python.written.get(id(sys), ()):  # it has been redirected
        if sys.stdout is None:
            return
        kwargs["file"] = sys.stdout
    if (standard := stateful.standard_stream(trace, kwargs.get("file"))) is not None:
        kwargs["file"] = standard
    recording.function(trace, builtins.print, args, kwargs)


for _name in plain.BINARY.keys() - {"in", "not in"}:
    RULES[plain.BINARY[_name]] = lambda trace, left, right, _name=_name: operators.binary(trace, _name, left, right)
for _name, _function in {**plain.UNARY, "abs": operator.abs}.items():
    RULES[_function] = lambda trace, operand, _name=_name: operators.unary(trace, _name, operand)
RULES[abs] = RULES[operator.abs]
RULES[operator.contains] = lambda trace, container, item: operators.binary(trace, "in", item, container)
RULES[operator.getitem], RULES[operator.setitem] = items.get, items.assign
RULES[operator.delitem] = lambda trace, container, key: items.assign(trace, container, key, UNBOUND)
