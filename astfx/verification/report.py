"""What a comparison found."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from astfx.errors import Location
from astfx.verification.calls import Call

_MOST_LINES = 8  # of each list in the text; `to_dict` has them all


class Difference(NamedTuple):
    what: str
    """What differs, such as "the result[0]" or "the gradient of linear.weight"."""
    detail: str
    label: str
    """How the call was chosen, such as "the example" or "the opposite signs"."""
    call: Call
    module: str | None = None
    """The qualified name of the module in which the two part. It is "" for the root."""
    location: Location | None = None

    def __str__(self) -> str:
        lines = [f"{self.what} differs from eager: {self.detail}", f"Call: {self.label} {self.call}"]
        if self.location or self.module:
            inside = f" in the module {self.module}" if self.module else ""
            lines.append(f"They part{inside}" + (f" at {self.location}" if self.location else ""))
        return "\n".join([*lines, *([f"    {self.location.text}"] if self.location and self.location.text else [])])


class Remark(NamedTuple):
    """Why a call could not be compared."""

    call: str
    reason: str


class Arm(NamedTuple):
    """An arm of a branch, or the body of a loop."""

    name: str
    """The qualified name of its graph, such as "if_0.then"."""
    kind: str
    test: Location | None
    """The line of the `if`, `while` or `for`."""
    start: Location | None
    """The line of its first operation, if it has any."""
    ran: bool

    def describe(self) -> str:
        place = self.start or self.test
        if place is None:
            return f"the {self.kind} {self.name}"
        return f"{place}: {place.text}" + ("" if self.start else f"  (its {self.kind} that computes nothing)")


@dataclass(repr=False)
class Report:
    """The result of `verify`. `str()` gives it as text, and `to_dict()` as JSON data. It is true if `ok` is."""

    name: str
    difference: Difference | None = None
    compared: list[str] = field(default_factory=list)
    """The calls on which the two agree."""
    limits: list[Remark] = field(default_factory=list)
    """The made-up calls that the graph refuses with a GuardError."""
    skipped: list[Remark] = field(default_factory=list)
    """The calls that prove nothing, mostly because the model itself cannot take them."""
    arms: list[Arm] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    obstacle: str = ""
    """Why the example, or another call that was asked for, could not be compared."""

    @property
    def ok(self) -> bool:
        """Whether the two were compared, and agree."""
        return self.status == "agrees"

    @property
    def status(self) -> str:
        """One of "agrees", "differs" and "unchecked"."""
        return "differs" if self.difference else "unchecked" if self.obstacle or not self.compared else "agrees"

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data."""
        found = self.difference
        difference = found and {
            "what": found.what,
            "detail": found.detail,
            "call": f"{found.label} {found.call}",
            "module": found.module,
            **_place(found.location),
        }
        return {
            "name": self.name,
            "ok": self.ok,
            "status": self.status,
            "difference": difference,
            "obstacle": self.obstacle or None,
            "compared": list(self.compared),
            "limits": [each._asdict() for each in self.limits],
            "skipped": [each._asdict() for each in self.skipped],
            "arms": [
                {"name": arm.name, "kind": arm.kind, "ran": arm.ran, **_place(arm.start or arm.test)}
                | {"test": _place(arm.test)}
                for arm in self.arms
            ],
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        count = len(self.compared)
        if self.difference:
            return "\n".join([f"{self.name}: {self.difference}", *self.notes])
        if not self.ok:
            return f"{self.name}: could not be checked, because {self.obstacle}"
        lines = [f"{self.name}: agrees with eager on {count} call{'' if count == 1 else 's'}", *self.notes]
        if self.arms:
            missed = Counter(arm.describe() for arm in self.arms if not arm.ran)
            lines.append(f"Arms and loop bodies that ran: {len(self.arms) - missed.total()} of {len(self.arms)}")
            repeated = [text + (f"  (in {times} places)" if times > 1 else "") for text, times in missed.items()]
            lines += _section("Never ran, so not checked:", repeated)
        refusals = {each.reason: each.call for each in reversed(self.limits)}
        lines += _section("The graph refuses:", [f"{call}: {reason}" for reason, call in reversed(refusals.items())])
        if self.skipped:
            lines.append(f"Made-up calls that prove nothing, since the model cannot take them: {len(self.skipped)}")
        return "\n".join(lines)


def _section(title: str, items: list[str]) -> list[str]:
    more = [f"and {len(items) - _MOST_LINES} more"] if len(items) > _MOST_LINES else []
    return [title, *(f"  {item}" for item in [*items[:_MOST_LINES], *more])] if items else []


def _place(location: Location | None) -> dict[str, Any]:
    if location is None:
        return {"file": "", "line": 0, "source": ""}
    return {"file": location.file, "line": location.line, "source": location.text}
