"""The state of one attempt at tracing: its graph, the model's Python, and the ways to give up."""

from __future__ import annotations

import contextlib
import enum
import gc
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Final, Literal, NoReturn, Protocol, TypeAlias

import numpy as np
from torch import fx, nn

from astfx import structures
from astfx.capture.state import call_stack, fixes, signals, tensors
from astfx.capture.state.arguments import Arguments
from astfx.capture.state.entries import Entries
from astfx.capture.state.exceptions import Errors
from astfx.capture.state.journal import Changes, Contents, Escaped, Homes, Journal, LastStore, Mark, PathFact, Slot
from astfx.capture.state.notes import Note, NoteKind
from astfx.capture.state.options import Options
from astfx.capture.state.plan import Plan
from astfx.capture.state.provenance import Past, Provenance
from astfx.capture.state.python_objects import PythonObjects
from astfx.capture.state.reads import Reads
from astfx.capture.state.recorder import Recorder
from astfx.capture.state.signals import Signal, TraceError, Unsupported
from astfx.capture.state.twins import Twins
from astfx.capture.state.values import UNBOUND, Choice, GraphValue, MaybeUnbound, Poison, VarArgs
from astfx.errors import Location
from astfx.ir import checks, ops
from astfx.runtime import protocol
from astfx.runtime.active import ACTIVE
from astfx.torch_private import tracing
from astfx.value import Value

_UNBOUND_LOCAL = (
    "cannot access local variable {!r} where it is not associated with a value"
    if sys.version_info >= (3, 11)
    else "local variable {!r} referenced before assignment"
)


Setting = Literal["grad", "autocast", "other settings"]
GRAD: Final = "grad"
AUTOCAST: Final = "autocast"
SETTINGS: Final = "other settings"

StoreKey: TypeAlias = Hashable
"""A key of `Trace.last_stores`. Value slot's key can be one, so the type is no narrower.

| Key | Entry | Written by |
| --- | --- | --- |
| a `Setting` | None once the model has changed it, or the grad mode if that is known | `calls/settings`, `contexts` |
| `(id(owner), name)` of state | the attribute's value | `side_effects/attribute_state` |
| `(id(stand_in), name)` of an argument | the attribute's value, in a tuple of one | `side_effects/arguments` |
| the `key` of a global or closure variable | its value, in a tuple of one | `side_effects/write_through` |
| the key of a variable's copy for handlers | its value, in a tuple of one | `control/saved_variables` |
"""

_MAY_STAND_FOR_ANOTHER = frozenset(
    {list, MaybeUnbound, Choice, Poison, np.ndarray, *structures.DICT_VIEWS, *weakref.ProxyTypes}
)


class Known(enum.Enum):
    """Together with a subject, the key of a path fact."""

    TRUTH = "for a node: the truth of its value"
    IS_NONE = "for a node: whether its value is None"
    GUARDED = "for an expression's key from `ConstantEvaluator`: True once it has its guard"
    VIEW = "for the id of a view of an array that has escaped: the view's graph value"
    BUILDING = "for an object's id: True while it is being lifted, which shows a cycle"


FactKey: TypeAlias = fx.Node | tuple[Known, Hashable]
"""A key of `Trace.path_facts`. Under a node itself stands its plain value."""


class Interpreter(protocol.Stager, Protocol):
    """How the lower layers have the higher ones do what the model's code would, so that imports go one way."""

    def torch_function(self, function: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value: ...
    def native_iter(self, value: Value) -> Iterator[Value]: ...
    def flush(self) -> None: ...
    def move(self, value: Value) -> GraphValue: ...
    def up_to_date(self, value: Value) -> Value: ...


class ExampleValues(Protocol):
    def value_of(self, node: fx.Node) -> Value: ...


class Trace(Recorder):
    stager: Interpreter
    example_run: ExampleValues

    def __init__(self, tracer: fx.Tracer, root: nn.Module, options: Options, plan: Plan) -> None:
        super().__init__(tracer, root, plan, options.max_nodes)
        self.callers_error = sys.exc_info()[1]  # what the code that started the trace is handling, if anything
        self.options, self.plan = options, plan

        # How the attempt is going
        self.failure: Signal | None = None
        self.is_outdated = False
        """Whether the plan has grown, so that this attempt is only good for finding more."""
        self.has_ended = False
        """Whether the model's code has run to its end."""
        self.recover: Callable[[BaseException], signals.Retrace | None] | None = None
        """Only a scout has this. It adds to the plan what gets round an error, or gives None if nothing does."""
        self.notes: dict[fx.Node | Note, Note] = {}
        """What `explain` will list. A note under a node counts only if the node stays."""

        # The path that is being traced
        self.open_sites: list[Location | None] = []
        """The staged constructs that the running code is inside."""
        self.path_facts: dict[FactKey, Value] = {}
        """What tests and guards have shown. `learn` journals it, and where arms disagree it is forgotten."""
        self.last_stores: dict[StoreKey, Value] = {}
        """What the graph has last put in each place that it may overwrite, which saves a read or a second write."""
        self.foldable: dict[fx.Node, str | None] = {}
        """The nodes that stay live as values, but are folded under a guard in a test, such as `self.training`.

        Each has a description for its guard. An argument has None, since its guard stands at the start of the graph.
        """
        self.implied: dict[fx.Node, dict[Hashable, tuple[Slot, Value, Value]]] = {}
        """For a merged flag, the slots that are known better where it is true, with their merged and better values."""
        self.option_tests: dict[fx.Node, list[tuple[fx.Node, list[bool]]]] = {}
        """For the selector of a Choice: each test that was made of it, and how that comes out for each option."""

        # The model's Python
        self.journal = Journal()
        self.provenance = Provenance(self.journal, root)
        self.homes = Homes()
        """Where an object lives now, by its id: in the graph, in the object that it was merged into, or in Entries."""
        self.twins = Twins()
        self.arguments, self.errors = Arguments(), Errors()
        self.python, self.tensors = PythonObjects(), tensors.Tensors()
        self.reads: Reads | None = None

    @property
    def is_scout(self) -> bool:
        """Whether this attempt only looks for what the plan lacks."""
        return self.recover is not None

    def prepare_for_error(self) -> None:
        if self.arguments.unwritten or self.arguments.variables:
            self.stager.flush()
        for watcher in self.errors.watchers:
            watcher()

    def _overflow(self) -> NoReturn:
        self.refuse(f"the graph has grown past {self.options.max_nodes} nodes", "if that is intended, raise max_nodes")

    def resolve(self, value: Value, keeps_optional_keys: bool = False) -> Value:
        """What an operation on the value really works on.

        This counts as a use: it adds the check that a variable is bound, and ends the attempt for a `Poison`. A
        dict with optional keys moves into the graph, unless the caller says that it will look at its `entries`.
        """
        while True:
            cls = type(value)
            if cls is GraphValue:
                return value
            if id(value) in self.homes:
                home = self.homes[id(value)]
                if type(home) is Entries:
                    return value if keeps_optional_keys else self.stager.move(value)
                value = home
            elif cls not in _MAY_STAND_FOR_ANOTHER:
                return value
            elif cls is list and len(value) == 1 and type(value[0]) is VarArgs:  # as a starred target has it
                return value[0].items
            elif cls is MaybeUnbound:
                value = self.require_bound(value, "UnboundLocalError", _UNBOUND_LOCAL.format(value.variable))
            elif cls is Choice and value.selector.node in self.path_facts:
                value = value.options[self.path_facts[value.selector.node]]
            elif cls in structures.DICT_VIEWS and id(viewed := gc.get_referents(value)[0]) in self.homes:
                value = self.stager.method(self.resolve(viewed), structures.DICT_VIEWS[cls])()
            elif cls in weakref.ProxyTypes:
                value = value.__repr__.__self__
            elif cls is np.ndarray and id(value.base) in self.homes:
                return self._view_of_escaped(value)
            elif cls is Poison:
                value.complain()
            else:
                return value

    def home_of(self, value: Value) -> Value:
        """The object or graph value that stands for this object now. Unlike `resolve`, it is no use of the value."""
        while id(value) in self.homes and type(self.homes[id(value)]) is not Entries:
            value = self.homes[id(value)]
        return value

    def entries(self, value: Value) -> Entries | None:
        """The contents of a dict that has optional keys or a list that has optional items; None for any other value."""
        home = self.homes.get(id(value))
        return home if type(home) is Entries else None

    def is_own(self, value: Value) -> bool:
        """Whether this call has made the object, so that nothing outside the trace can see what becomes of it."""
        return id(value) not in self.arguments.origins and not self.provenance.is_outside(value)

    def may_lack_items(self, value: Value) -> bool:
        """Whether a dict or list can be given optional entries."""
        if self.plan.containers_escape or hasattr(type(value), "__missing__"):
            return False
        return id(value) not in self.python.tables and self.is_own(value)

    def may_lack_keys(self, value: Value) -> bool:
        return issubclass(type(value), dict) and self.may_lack_items(value)

    def without_optional_entries(self) -> NoReturn:
        """Start again without them, for a use that was found too late to move the container into the graph."""
        self.plan.containers_escape = True
        self.signal(signals.Retrace("a container with optional entries is used in a way that needs it in the graph"))

    def _view_of_escaped(self, view: Value) -> GraphValue:
        if (Known.VIEW, id(view)) in self.path_facts:
            return self.path_facts[Known.VIEW, id(view)]
        offset = view.__array_interface__["data"][0] - view.base.__array_interface__["data"][0]
        base = self.resolve(view.base)
        if view.dtype.hasobject or view.dtype.names or type(base) is not GraphValue:
            self.unsupported("a view of an array is used after the array was handed to the graph", fix="copy the view")
        made = self.compute(ops.array_view, base.node, view.shape, view.dtype.str, offset, view.strides)
        self.values.declare_object(made.node, view)
        self.learn((Known.VIEW, id(view)), made)
        return made

    def require_bound(self, value: MaybeUnbound, error: str, message: str) -> Value:
        """What the variable holds, after a check that raises the named error on the paths where it is unbound."""
        flag = value.is_bound.node
        if self.path_facts.get(flag) is not True:
            self.emit("call_function", checks.check, (flag, error, message))
            self.learn(flag, True)
        return value.value

    def depends_on_graph(self, value: Value) -> bool:
        """Like `objects.holds_dynamic`, but also true of objects that only look plain, since the graph changes them."""
        return any(
            issubclass(type(each), structures.DYNAMIC)
            or id(each.base if type(each) is np.ndarray and id(each) not in self.homes else each) in self.homes
            or self.has_state(each)
            or id(self.python.tables.get(id(each))) in self.plan.state_names
            for each in structures.walk(value)
            if type(each) not in structures.LITERALS
        )

    def has_state(self, value: Value) -> bool:
        """Whether the graph assigns attributes of this object, which is no module."""
        return id(value) in self.plan.state_names and structures.is_record(value)

    def make_foldable(self, node: fx.Node, value: Value, description: str) -> None:
        """A test of the node may take it for this value, under a guard that names the description."""
        self.values.declare_object(node, value)
        self.foldable[node] = description

    def learn(self, key: FactKey, value: Value = UNBOUND) -> None:
        """Note something that holds on this path from here on; with no value, forget it."""
        self.journal.store(PathFact(self.path_facts, key), value)

    def remember(self, key: StoreKey, value: Value = UNBOUND) -> None:
        """Note what the graph has put in a place on this path; with no value, that this is no longer known."""
        self.journal.store(LastStore(self.last_stores, key), value)

    def contents(self, container: Value) -> Contents:
        slot = Contents(container, self.homes)
        slot.born = self.provenance.born(container)
        return slot

    def will_change(self, container: Value) -> None:
        """Call before a container or an array is changed, so that the change can be undone."""
        while isinstance(container, np.ndarray) and isinstance(container.base, np.ndarray):
            container = container.base
        self.note_change(self.python.tables.get(id(container)) if self.twins else None)
        self.note_change(container)
        self.journal.touch(self.contents(container))

    def note_change(self, value: Value) -> None:
        """Call before an object's items or attributes are changed."""
        self.arguments.note_change(value)
        self.poison_twins(value)

    def give_up_copy(self, name: str) -> None:
        """From the next attempt on, a dict that is assigned to state of this name escapes into the graph."""
        self.plan.escaping_dicts.add(name)
        self.is_outdated = True

    def poison_twins(self, value: Value) -> None:
        """Call before the object changes or escapes, which those that may really be the same object would miss."""
        for twin in self.twins.of(value) if self.python.copied_dicts else ():
            if id(twin) in self.python.copied_dicts:
                self.give_up_copy(self.python.copied_dicts[id(twin)][1])
        if id(value) in self.twins:
            members, poison = self.twins[id(value)]
            for twin in map(self.home_of, members):
                if twin is not value and not isinstance(twin, GraphValue):
                    self.journal.store(self.contents(twin), Escaped(poison))

    def past(self, mark: Mark) -> Past:
        return Past(self.provenance, mark, self.homes)

    def rewind(self, mark: Mark, past: Past) -> Changes:
        """Undo the changes to objects older than the mark, and say what they were. Younger ones stay as they are."""
        changes = self.journal.rewind(mark)
        young = [key for key, change in changes.items() if not past.has_slot(change.slot)]
        for key in young:
            slot, _, after = changes.pop(key)
            slot.write(after)
        return changes

    def call(self, function: Value, /, *args: Value, **kwargs: Value) -> Value:
        """Call as the model's code would."""
        return self.stager.callee(function)(*args, **kwargs)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Run plain Python on real tensors."""
        token = ACTIVE.set(None)
        try:
            with tracing.without_torch_function():
                yield
        finally:
            ACTIVE.reset(token)

    def site(self) -> Location | None:
        """The line of the model's code that is running."""
        frame = next(call_stack.user_frames(), None)
        return frame and call_stack.location_of(frame)

    def note(self, kind: NoteKind, detail: str, node: fx.Node | None = None, site: Location | None = None) -> None:
        note = Note(kind, site or self.site(), detail)
        self.notes[note if node is None else node] = note

    def signal(self, signal: Signal) -> NoReturn:
        """End the attempt. The first signal counts, even if the model's code swallows it."""
        self.failure = self.failure or signal
        raise signal

    def unsupported(
        self, reason: str, value: Value = None, fix: str = "", sites: Sequence[Location | None] = ()
    ) -> NoReturn:
        """Give up on the running code. Specializing `sites`, or else keeping a callee opaque, may get further."""
        self.signal(self._unsupported(reason, value, fix, sites))

    def specialize_line(self, reason: str, value: Value) -> None:
        """The running line needs the example's value. Only a scout comes back, and finds the line specialized."""
        signal, site = self._unsupported(reason, value, fixes.wrap(self.site()), [self.site()]), self.site()
        is_new = site not in self.plan.specialized
        if self.recover is None or self.errors.trials or self.failure or not is_new or not self.recover(signal):
            self.signal(signal)
        if site not in self.plan.specialized:  # the plan has taken another way round
            self.signal(signals.Retrace(reason))

    def _unsupported(self, reason: str, value: Value, fix: str, sites: Sequence[Location | None]) -> Unsupported:
        fix = fix or fixes.wrap(self.site(), sites)
        cause = self.cause(value) if self.recover is None else ""  # it searches the graph, and no user sees a scout's
        error = TraceError(reason, self.site(), cause, fix)
        callees = [signals.Callee.running_in(frame) for frame in call_stack.user_frames()]
        return Unsupported(error, [site for site in sites if site], callees)

    def refuse(self, reason: str, fix: str = "") -> NoReturn:
        """Give up on the whole trace."""
        self.signal(Unsupported(TraceError(reason, self.site(), fix=fix or fixes.wrap(self.site()))))
