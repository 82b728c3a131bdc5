"""Holds what astfx infers about each operator's result against eager mode, over torch's OpInfo database.

Run `python -m benchmarks.operators --help`, or call `sweep`.
"""

from benchmarks.operators.outcomes import Outcome, Verdict
from benchmarks.operators.running import operator_names, sweep

__all__ = ["Outcome", "Verdict", "operator_names", "sweep"]
