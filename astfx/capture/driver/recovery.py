"""What the next attempt does differently when this one has met something unsupported.

The steps are tried in order, and each gives up more than the one before. Say that `forward` calls `helper`, which needs
`int(x.sum())` as a plain number:

1. Without an example, assume that the root's `*args` and `**kwargs` are empty, in case they were the cause.
2. If the trouble lies deep inside a library, keep the call into that library opaque.
3. If an abstract value was missing, take such values from a run of the example, under guards.
4. Specialize the line in `helper`: the graph holds for the example's sum, and a guard rejects any other.
5. Keep `helper` opaque. If that is not enough, its caller comes next, and so on outwards. The root never is.

A step applies only if it adds to the plan, so the same trouble moves on to the next step when it comes again. When none
applies, the trace is refused. `strict` rules out all that specializes or keeps opaque.
"""

from __future__ import annotations

import inspect
import itertools
import types
from collections.abc import Callable, Sequence

from torch import nn

from astfx.capture.state import objects
from astfx.capture.state.blocks import StagedRegion
from astfx.capture.state.options import Options
from astfx.capture.state.plan import Plan
from astfx.capture.state.signals import Callee, TraceError, Unsupported
from astfx.rewriting import is_rewritten

_SHALLOW = 3  # trouble deeper than this many calls into a library is its own planning
_INSEPARABLE = frozenset(
    "__init__ __post_init__ __new__ __enter__ __exit__ __setattr__ __getattribute__ __getattr__ __call__".split()
)


class Recovery:
    """Each step adds to the plan and says so, or does not apply."""

    def __init__(self, plan: Plan, options: Options, root_function: Callable[..., object], model: nn.Module) -> None:
        self._plan, self._options, self._root = plan, options, root_function
        self._model = model

    def apply(self, signal: Unsupported, lacked_abstract_values: bool) -> bool:
        """Take the first step that applies, and say whether there was one."""
        return (
            self._assume_no_extra_arguments()
            or self._keep_planning_opaque(signal)
            or (lacked_abstract_values and self._observe_example(signal))
            or self._specialize(signal)
            or self._keep_opaque(signal)
        )

    def other_options(self, signal: Unsupported) -> str:
        """For a signal that no step applies to: how to trace so that one would, or "" if there is no such way."""
        options = self._options
        if options.strict and any(code is not None for code in self._separable_callees(signal)):
            return "leave out strict=True"
        if all(site in self._plan.specialized for site in signal.sites):
            return ""
        missing = ["give an example"] * (not options.has_example) + ["leave out strict=True"] * options.strict
        return f"{' and '.join(missing)}, for a graph that is specialized to the example"

    def specialize_all(self, regions: Sequence[StagedRegion]) -> bool:
        """For `control_flow="specialize"`. Says whether there were branches or loops left."""
        sites = [staged.site for staged in regions if staged.kind in ("if", "switch", "while")]
        if sites and not self._options.has_example:
            raise TraceError(
                'control_flow="specialize" needs an example to choose a path here', sites[0], fix="pass example_args"
            )
        new = [site for site in sites if site is not None and site not in self._plan.specialized]
        if sites and not new:
            raise TraceError("this control flow cannot be specialized", sites[0], fix='use control_flow="keep"')
        self._plan.specialized.update(dict.fromkeys(new, ""))
        return bool(new)

    def _assume_no_extra_arguments(self) -> bool:
        if self._options.has_example or self._plan.no_extra_arguments or not _has_stars(self._root):
            return False
        self._plan.no_extra_arguments = True
        return True

    def _keep_planning_opaque(self, signal: Unsupported) -> bool:
        """Specializing a library's own planning takes many attempts, for a narrow graph."""
        entry, depth = _library_entry(signal.callees)
        return depth > _SHALLOW and self._keep_first_opaque([entry], signal)

    def _observe_example(self, signal: Unsupported) -> bool:
        if not self._options.has_example or self._plan.observes_facts or not (signal.sites or signal.callees):
            return False
        self._plan.observes_facts = True
        return True

    def _specialize(self, signal: Unsupported) -> bool:
        sites = [site for site in signal.sites if site not in self._plan.specialized]
        if self._options.strict or not self._options.has_example or not sites:
            return False
        self._plan.specialized.update(dict.fromkeys(sites, signal.error.reason))
        return True

    def _keep_opaque(self, signal: Unsupported) -> bool:
        return self._keep_first_opaque(self._separable_callees(signal), signal)

    def _separable_callees(self, signal: Unsupported) -> list[types.CodeType | None]:
        codes = [code for code, _ in signal.callees if self._can_stay_opaque(code)]
        return [_library_entry(signal.callees)[0], *codes]

    def _keep_first_opaque(self, codes: Sequence[types.CodeType | None], signal: Unsupported) -> bool:
        code = next((code for code in codes if code is not None and code not in self._plan.opaque), None)
        if code is None or self._options.strict:
            return False
        # What a sharded block gives stays unknown, so the trouble would move outwards until nothing is left to trace.
        if objects.holds_distributed(self._model):
            return False
        self._plan.opaque[code] = signal.error.reason
        return True

    def _can_stay_opaque(self, code: types.CodeType) -> bool:
        is_wrapper = bool(set(code.co_freevars) - {"__class__"})  # many functions may share its code
        roots = [self._root]
        while hasattr(roots[-1], "__wrapped__"):
            roots.append(roots[-1].__wrapped__)
        is_root = any(code is getattr(root, "__code__", None) for root in roots)
        return _is_separable(code) and not is_wrapper and not is_root and code.co_name != "<lambda>"


def _is_separable(code: types.CodeType) -> bool:
    """Whether one node can stand for a call of it."""
    return code.co_name not in _INSEPARABLE and not code.co_flags & inspect.CO_GENERATOR and not is_rewritten(code)


def _library_entry(callees: Sequence[Callee]) -> tuple[types.CodeType | None, int]:
    """The function through which the model called into another package, and how many calls deep the trouble lies.

    Its helpers pass around objects of their own, so one opaque helper would only move the trouble to the next.
    """
    outside = [callee for callee in callees if not objects.is_standard(callee.package)]
    inside = list(itertools.takewhile(lambda callee: callee.package == outside[0].package, outside))
    if not 1 < len(inside) < len(outside) or any(code.co_name == "forward" for code, _ in inside):
        return None, 0
    code, package = inside[-1]
    return (code if _is_separable(code) and package != "torch" else None), len(inside)


def _has_stars(function: Callable[..., object]) -> bool:
    return any(
        each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in inspect.signature(function).parameters.values()
    )
