"""What rewritten code subscripts or assigns to in place of the model's own object."""

from __future__ import annotations

from astfx.capture.interpreter.expressions import attributes, items, operators
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND
from astfx.runtime import plain
from astfx.value import Value


class _Augmented:
    """What the target of `a.b += c` or `a[b] += c` reads as, so that the operator comes here too."""

    def __init__(self, trace: Trace, value: Value) -> None:
        self.trace, self.value = trace, value


for _name in plain.BINARY:
    if _name.startswith("i") and _name not in ("is_", "is_not", "in"):
        setattr(
            _Augmented,
            f"__{_name}__",
            lambda self, other, name=_name: operators.binary(self.trace, name, self.value, other),
        )


class Subscripted:
    __slots__ = ("_augmented", "_container", "_trace")

    def __init__(self, trace: Trace, container: Value, augmented: bool) -> None:
        self._trace, self._container, self._augmented = trace, container, augmented

    def __getitem__(self, key: Value) -> Value:
        value = items.get(self._trace, self._container, key)
        return _Augmented(self._trace, value) if self._augmented else value

    def __setitem__(self, key: Value, value: Value) -> None:
        items.assign(self._trace, self._container, key, value)

    def __delitem__(self, key: Value) -> None:
        items.assign(self._trace, self._container, key, UNBOUND)


class Assigned:
    def __init__(self, trace: Trace, owner: Value) -> None:
        object.__setattr__(self, "target", (trace, owner))

    def __getattribute__(self, name: str) -> Value:
        trace, owner = object.__getattribute__(self, "target")
        return _Augmented(trace, attributes.get(trace, owner, name))

    def __setattr__(self, name: str, value: Value) -> None:
        trace, owner = object.__getattribute__(self, "target")
        attributes.assign(trace, owner, name, value)

    def __delattr__(self, name: str) -> None:
        setattr(self, name, UNBOUND)
