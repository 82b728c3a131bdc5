"""With no trace running, a rewritten function does what the original does, step for step."""

import collections
import contextlib
import dataclasses
import inspect

import pytest

from astfx.rewriting import rewrite, rewritten

CASES = []
COUNTER = 0


def case(function):
    CASES.append(function)
    return function


class Loud:
    """A value that logs each time its truth is asked for."""

    def __init__(self, log, value):
        self.log, self.value = log, value

    def __bool__(self):
        self.log(("bool", self.value))
        return bool(self.value)


@dataclasses.dataclass
class Point:
    x: object
    y: object


class Manager:
    def __init__(self, log, suppress=False, fail=False):
        self.log, self.suppress, self.fail = log, suppress, fail

    def __enter__(self):
        self.log("enter")
        return 1, (2, 3)

    def __exit__(self, kind, error, traceback):
        self.log(("exit", kind))
        if self.fail:
            raise KeyError("exit")
        return self.suppress


@case
def branches(n, log):
    if n == 0:
        return "zero"
    elif log(n) == 1:
        if n > 5:
            log("never")
    elif n == 2:
        log("two")
    else:
        return
    log("after")
    return n


@case
def loops(n, log):
    for i in range(3):
        for j in range(3):
            if j == n:
                break
            if i == n:
                continue
            log((i, j))
        else:
            if i == 1:
                continue
            if n == 3 and i == 2:
                break
        log(i)
    else:
        log("exhausted")
    while log(n) < 3:
        n += 1
        if n == 2:
            return "two"
    else:
        log("done")


@case
def stop_iteration_escapes_a_while_test(n, log):
    items = iter(range(1, n))
    while next(items):
        log("round")
    else:
        log("else")


@case
def stop_iteration_escapes_a_comprehension(n, log):
    items = iter(range(n))
    return [next(items) for _ in range(2)]


@case
def handlers(n, log):
    try:
        if n == 0:
            return "body"
        log([1, 2][n] / (n - 1) if n < 3 else n)
    except ZeroDivisionError as error:
        log(str(error))
    except:
        log("bare")
        raise
    else:
        log("else")
    finally:
        log("finally")
    return "end"


@case
def finally_overrides(n, log):
    for i in range(3):
        try:
            if i == n:
                raise KeyError(i)
            return i
        finally:
            if i < 2:
                continue
            for _ in range(2):
                break
            log("last")


@case
def exception_in_an_elif_test_is_caught_inside_an_arm(n, log):
    if n < 3:
        try:
            if n == 0:
                log("first")
            elif 1 / (n - 1):
                log("second")
        except ZeroDivisionError:
            log("caught")
    else:
        log("outer else")


@case
def managers(n, log):
    with Manager(log, suppress=n == 1) as (a, (b, c)), Manager(log, fail=n in (1, 2) and bool(c)):
        if n < 3:
            return a + b + c
    return "fell through"


@case
def not_a_manager(n, log):
    with n:
        log("inside")


@case
def short_circuits(n, log):
    first = (Loud(log, n) and Loud(log, n - 1) and Loud(log, n - 2)).value
    second = (Loud(log, n) or Loud(log, n - 1)).value
    if not (Loud(log, n) and (Loud(log, n - 1) or Loud(log, n - 2))):
        log("arm")
    return first, second, log(0) < log(n) <= log(2) != n, log("yes") if Loud(log, n) else log("no")


@case
def walruses(n, log):
    if n and (half := n // 2):
        log(half)
    elif (other := n + 10) > 10:
        log(other)
    squares = [last for i in range(n) if (last := i * i) != 1]
    while (n := n - 1) > 0:
        log(n)
    return squares, (lambda k: k and (m := k + 1) and m)(n), half


@case
def comprehensions(n, log):
    pairs = [(i, j) for i in range(n) if i != 1 for j in range(i) if j or i]
    lazy = (log(a) for a, _ in pairs)
    log("before")
    return {a: b for a, b in pairs}, {a for a, *_ in pairs}, list(lazy), [[k for k in range(i)] for i in range(n)]


@case
def generators(n, log):
    def inner():
        try:
            while (yield "ask"):
                if (yield "first"):
                    log("sent")
                elif (yield "second"):
                    return "early"
                log(n and (yield "third"))
        finally:
            log("closed")

    running = inner()
    log(next(running))
    for step in range(6):
        log(running.send(step != n))
    running.close()


@case
def asserts(n, log):
    assert n, log("message")
    assert n > 1 and n != 2
    return n


@case
def declarations(n, log):
    global COUNTER
    COUNTER = 0
    total = 0

    def add(k=n if n else 7):
        nonlocal total
        total += k

    add()
    n and (COUNTER := n)
    if n == 2:
        del total
    return total, COUNTER


@case
def patterns(n, log):
    subjects = [None, 1, "ab", [1], (1, 2, 3, 4), collections.deque([0, 5, 6]), {"k": 1, "z": 2}, Point(n, [n]), 2.5]
    for subject in subjects:
        match subject:
            case None | 1:
                log("constant")
            case [only]:
                log(only)
            case [0 | 1 as first, *middle, last] if last > n + 2:
                log((first, middle, last))
            case {"k": value, **rest}:
                log((value, rest))
            case Point(0, y=[inner]) | Point(x=1, y=inner):
                log(inner)
            case float(number):
                match n:
                    case 3:
                        return number
            case _:
                log("other")


@case
def patterns_on_unusual_containers(n, log):
    class MappingFirst(collections.UserDict, collections.abc.Sequence):
        pass

    class SequenceFirst(collections.UserList, collections.abc.Mapping):
        pass

    unsized = [kind.register(type("Unsized", (), {})) for kind in (collections.abc.Mapping, collections.abc.Sequence)]
    subject = [MappingFirst, SequenceFirst, *unsized][n]()
    match subject:
        case [*_]:
            log("sequence")
    match subject:
        case {}:
            log("mapping")


@case
def displays_and_unpacking(n, log):
    a, (b, *c) = d = log(n), range(n)
    e = [*c, a], (*c,), {a, *c}, {a: 1, **{"k": 2}, "z": b}
    a, b = b, a
    return a, b, c, d, e, max(*d[1], 0, **{"key": abs}), f"{a!r:>{n + 2}} {b=} {'x' if n else 'y'}{c!s}"


@case
def stores(n, log):
    point, items = Point(1, [2]), [0, 1, 2]
    log(point).x += n
    log(items)[log(n)] -= 1
    point.y[0], items[1:] = items[0], [7]
    alias = items
    alias += [n]
    del items[0], point.y
    return vars(point), items, -n, ~n, not n, n**2 // 2 % 5 << 1 | 1 ^ n & 3, n in items, n is not None


@case
def raising(n, log):
    try:
        raise KeyError if n else ValueError("zero")
    except KeyError as error:
        raise TypeError(n) from (error if n > 1 else None)


@case
def variables_are_only_the_users(n, log):
    if n:
        extra = 1
    return sorted(locals()), n and sorted(vars()), dir(), n and eval("n + 1")


@case
def reserved_names_are_the_users_too(n, log):
    _f, _fx, _round, _subject, _value, _masked0 = range(6)
    while n:
        n -= 1
        match n:
            case 1:
                a, b = c = _value, _masked0
                log((a, b, c))
    return _f, _fx, _round, _subject, _value


@case
def nested_classes_and_private_names(n, log):
    class Base:
        def size(self):
            return 1

    class Derived(Base):
        __hidden = 5

        def size(self):
            return n and super().size() + self.__hidden

    @contextlib.contextmanager
    def managed():
        "Documented."
        if n:
            yield Derived

    log((managed.__doc__, managed.__name__, Derived.__qualname__))
    with managed() as cls:
        return rewritten(cls.size)(cls())


def outcome(function, n):
    events = []

    def log(event):
        events.append(repr(event))
        return event

    try:
        return events, function(n, log)
    except NameError:  # an unbound variable that is read in a generated lambda is no UnboundLocalError
        return events, NameError
    except Exception as error:
        return events, type(error), str(error).partition("\n")[0], type(error.__cause__)


def plain(function, load):
    """`function` without pytest's rewritten asserts."""
    return load(source_of(function), **globals())[function.__name__]


def source_of(function):
    return inspect.getsource(function).removeprefix("@case\n")


@pytest.mark.parametrize("function", CASES)
def test_rewritten_in_memory(function, load):
    original = plain(function, load)
    for n in range(4):
        assert outcome(rewritten(original), n) == outcome(original, n)


@pytest.mark.parametrize("function", CASES)
def test_stored(function, load):
    original = plain(function, load)
    source = rewrite(source_of(function))
    stored = load(source, **globals())[function.__name__]
    with_stage_2 = rewritten(stored.__astfx_traceable__)
    assert rewrite(source) == source
    for n in range(4):
        assert outcome(stored, n) == outcome(original, n)
        assert outcome(with_stage_2, n) == outcome(original, n)
