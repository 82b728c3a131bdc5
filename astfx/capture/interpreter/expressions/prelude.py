"""Builtins and parts of torch, said in plain Python. The tracer rewrites and enters these like the model's own code.

So they need no staging of their own. For `any(t.sum() > 0 for t in xs)`, a rule calls `trace.call(any_of, ...)`, and
the `if item: return True` below becomes a branch with an early exit, as it would in the user's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from astfx.torch_private.modules import Hook
from astfx.value import Value


def any_of(items: Iterable[Value]) -> bool:
    for item in items:
        if item:
            return True
    return False


def all_of(items: Iterable[Value]) -> bool:
    for item in items:
        if not item:
            return False
    return True


def keywords_of(parts: list[dict[str, Value]]) -> dict[str, Value]:
    joined = {}
    for part in parts:
        joined.update(part)
    if len(joined) != sum([len(part) for part in parts]):
        raise TypeError("a call got multiple values for a keyword argument")
    return joined


def filtered(keep: Callable[[Value], Value] | None, items: Iterable[Value]) -> Iterator[Value]:
    for item in items:
        if item if keep is None else keep(item):
            yield item


def chained(iterables: Iterable[Iterable[Value]]) -> Iterator[Value]:
    for items in iterables:
        yield from items


def zipped(iterators: tuple[Iterator[Value], ...], strict: bool) -> Iterator[tuple[Value, ...]]:
    """`zip` with one iterator in several places, so that each item is taken before the next is asked for."""
    for first in iterators[0]:
        row = [first]
        for iterator in iterators[1:]:
            for item in iterator:
                row.append(item)
                break
            else:
                if strict:
                    raise ValueError("zip() arguments differ in length")
                return
        yield tuple(row)


def reduced(combine: Callable[[Value, Value], Value], items: list[Value]) -> Value:
    if not items:
        raise TypeError("reduce() of empty iterable with no initial value")
    result = items[0]
    for item in items[1:]:
        result = combine(result, item)
    return result


def best(items: list[Value], key: Callable[[Value], Value], beats: Callable[[Value, Value], Value]) -> Value:
    """`min` or `max` with a key."""
    if not items:
        raise ValueError("arg is an empty sequence")
    winner = items[0]
    score = key(winner)
    for item in items[1:]:
        other = key(item)
        if beats(other, score):
            winner, score = item, other
    return winner


def contains(items: Iterable[Value], wanted: Value) -> bool:
    for item in items:
        if item is wanted or item == wanted:
            return True
    return False


def call_with_hooks(
    module: Value,
    forward: Callable[..., Value],
    before: list[Hook],
    after: list[Hook],
    args: tuple[Value, ...],
    kwargs: dict[str, Value],
) -> Value:
    """`nn.Module.__call__`, without backward hooks."""
    result, started = None, 0

    def run() -> Value:
        nonlocal args, kwargs, result, started
        for hook in before:
            changed = hook.function(module, args, kwargs) if hook.with_kwargs else hook.function(module, args)
            if changed is None:
                continue
            if hook.with_kwargs:
                args, kwargs = changed
            else:
                args = changed if isinstance(changed, tuple) else (changed,)
        result = forward(*args, **kwargs)
        for hook in after:
            started += 1
            result = _after_hook(hook, module, args, kwargs, result)
        return result

    if not [hook for hook in after if hook.always_call]:
        return run()
    try:
        return run()
    except Exception:
        for position, hook in enumerate(after):
            if hook.always_call and position >= started:
                try:
                    result = _after_hook(hook, module, args, kwargs, result)
                except Exception:  # the first error is the one that the caller gets
                    pass
        raise


def _after_hook(hook: Hook, module: Value, args: tuple[Value, ...], kwargs: dict[str, Value], result: Value) -> Value:
    changed = hook.function(module, args, kwargs, result) if hook.with_kwargs else hook.function(module, args, result)
    return result if changed is None else changed


def cond(
    test: Value, if_true: Callable[..., Value], if_false: Callable[..., Value], operands: Iterable[Value]
) -> Value:
    """`torch.cond`"""
    return if_true(*operands) if test else if_false(*operands)


def while_loop(test: Callable[..., Value], body: Callable[..., Value], carried: Iterable[Value]) -> Value:
    """`torch.while_loop`"""
    carried = tuple(carried)
    while test(*carried):
        carried = tuple(body(*carried))
    return carried
