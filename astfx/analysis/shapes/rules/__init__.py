"""Exact sizes for the operations that most graphs consist of.

torch's fake kernels answer for the example's path only, at several milliseconds a call, and `kernels` then has to test
each answer. A rule gives what holds at every size: `x[:8]` has the length `Min(8, n)`. It may assume that the call
succeeds, and it leaves dtypes and devices to torch. Where it does not apply it raises, and the kernel is asked.
"""

from astfx.analysis.shapes.rules import computing, creating, indexing, layers, views  # noqa: F401
from astfx.analysis.shapes.rules.call import RULES, Call

__all__ = ["RULES", "Call"]
