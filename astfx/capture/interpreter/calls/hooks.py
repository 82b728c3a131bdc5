"""Forward hooks that the model registers while it runs. They are traced, and never reach the real modules.

    handle = self.block.register_forward_hook(lambda module, args, result: seen.append(result))
    y = self.block(x)
    handle.remove()

The first line adds a `Handle` to `trace.python.hooks`, through the journal, so that a fork can undo it. The second
finds it there and traces the lambda after the block. The third takes it out again.

A model may also install hooks at its first call and set a bool to note that it has. Then `finish` finds hooks left
over, and saves them in the plan as a `SetUp`. The next attempt starts from there, so it traces what is really the
model's second call. The graph is accepted if that call installs nothing more and records the same operations as the
first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import fx, nn

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.journal import START, Attribute, Entry, Slot
from astfx.capture.state.signals import TraceError, Unsupported
from astfx.capture.state.trace import Trace
from astfx.torch_private import modules
from astfx.torch_private.modules import Hook
from astfx.value import Value

Args = tuple[Value, ...]
Kwargs = dict[str, Value]


class _Registered(Entry):
    """The slot that holds one module's handles. It is older than any mark, so every fork undoes a change to it."""

    born = -1
    name = "the list of hooks"


class Handle(structures.Internal):
    """What `register_forward_hook` gives while tracing."""

    def __init__(self, trace: Trace, module: nn.Module, hook: Hook, is_pre: bool, prepend: bool) -> None:
        self._trace, self._module = trace, module
        self.hook, self.is_pre, self.prepend = hook, is_pre, prepend

    def holds(self) -> Iterable[object]:
        return (self.hook.function,)

    def _leave(self, handles: Iterable[Handle]) -> None:
        self._trace.journal.store(_Registered(self._trace.python.hooks, id(self._module)), tuple(handles))

    def add(self) -> Handle:
        self._leave((*_handles(self._trace, self._module), self))
        return self

    def remove(self) -> None:
        self._leave(each for each in _handles(self._trace, self._module) if each is not self)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _handles(trace: Trace, module: nn.Module) -> tuple[Handle, ...]:
    handles = trace.python.hooks.get(id(module), ())
    if type(handles) is not tuple or not all(type(each) is Handle for each in handles):
        trace.unsupported("a hook is registered on some paths only", handles)
    return handles


def register(
    trace: Trace,
    module: nn.Module,
    hook: Callable[..., Value],
    *,
    is_pre: bool,
    prepend: bool = False,
    with_kwargs: bool = False,
    always_call: bool = False,
) -> Handle:
    """What `register_forward_hook` and `register_forward_pre_hook` do while tracing."""
    return Handle(trace, module, Hook(hook, with_kwargs, always_call), is_pre, prepend).add()


def with_registered(trace: Trace, module: nn.Module, before: list[Hook], after: list[Hook]) -> None:
    """Add the hooks that this call has registered to those that the module had."""
    for handle in _handles(trace, module):
        hooks = before if handle.is_pre else after
        hooks.insert(0 if handle.prepend else len(hooks), handle.hook)


def is_traceable_around(leaf: nn.Module) -> bool:
    """Whether the user's hooks on a leaf can be traced around its node, while torch's own run inside that node.

    That has to keep their order. A pre-hook that was added after `weight_norm` reads the weight that torch's hook has
    just computed, so it cannot be moved in front. Backward hooks and those for all modules run inside the node too.
    """
    if modules.has_backward_hooks(leaf) or modules.has_global_hooks():
        return False
    before, after = (
        [objects.is_torchs(hook.function) for hook in listed(leaf)]
        for listed in (modules.pre_hooks, modules.post_hooks)
    )
    return before == sorted(before) and after == sorted(after, reverse=True)


def registered_fit_around(trace: Trace, leaf: nn.Module, stays: Callable[[Hook], bool]) -> bool:
    """The same for the hooks that this call has registered on the leaf. `stays` tells which run inside the node."""
    has_pre, has_post = (any(map(stays, listed(leaf))) for listed in (modules.pre_hooks, modules.post_hooks))
    return all(
        (handle.prepend or not has_pre)
        if handle.is_pre
        else not (handle.prepend and has_post or modules.has_backward_hooks(leaf))
        for handle in _handles(trace, leaf)
    )


class SetUp(NamedTuple):
    """What the model's first call left: handles by module id, the bools that it set, and the targets of its nodes."""

    hooks: dict[int, tuple[Handle, ...]]
    flags: list[tuple[Slot, bool]]
    operations: list[fx.node.Target]


def start(trace: Trace) -> None:
    """Begin where the first call ended, if that set up hooks."""
    if trace.plan.set_up is not None:
        trace.python.hooks.update(trace.plan.set_up.hooks)
        for slot, value in trace.plan.set_up.flags:
            trace.journal.store(slot, value)


def _operations(trace: Trace) -> list[fx.node.Target]:
    return [node.target for node in trace.own_nodes() if node not in trace.removable]


def finish(trace: Trace) -> bool:
    """Check the hooks that outlive the call. True means that the plan has got a `SetUp`, so another attempt is due."""
    left, set_up = {key: handles for key, handles in trace.python.hooks.items() if handles != ()}, trace.plan.set_up
    if set_up is None and not left:
        return False
    if set_up is None and not any(map(_holds_graph_values, left.values())):
        trace.plan.set_up = SetUp(left, _flags(trace), _operations(trace))
        return True
    if set_up is None or left != set_up.hooks or set_up.operations != _operations(trace):
        reason = "the model registers hooks that it does not remove, so its calls differ from each other"
        raise Unsupported(TraceError(reason, fix="remove them before forward returns, or register them before tracing"))
    at_start = trace.journal.touched_since(START)
    for slot, value in set_up.flags:  # `start` has set these, so they are no writes of this call's
        if slot.read() is value:
            slot.write(at_start[slot.key].before)
    return False


def _flags(trace: Trace) -> list[tuple[Slot, bool]]:
    """The bools that the call has assigned on modules, by which it may have noted that its hooks are installed."""
    return [
        (slot, after)
        for slot, _, after in trace.journal.touched_since(START).values()
        if isinstance(slot, Attribute) and isinstance(slot.owner, nn.Module) and type(after) is bool
    ]


def _holds_graph_values(handles: object) -> bool:
    """A hook that closes over a value of this call cannot serve the next. What is no tuple was merged at a fork."""
    if type(handles) is not tuple:
        return True
    return objects.holds_dynamic([objects.closed_over(handle.hook.function) for handle in handles], kinds=fx.Proxy)
