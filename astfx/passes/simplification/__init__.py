"""`simplify`: the same graph with less bookkeeping.

`driver` walks each graph once from top to bottom. It notes in `facts` what each node shows, and replaces a node if one
of the `rules` knows its value. `regions` puts a decided arm in its region's place, and `guards` merges guards.
"""

from astfx.passes.simplification.driver import simplify

__all__ = ["simplify"]
