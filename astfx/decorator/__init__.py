"""`@astfx.trace`: calls run a graph, which is traced at the first call and again whenever it no longer holds."""

from astfx.decorator.wrapping import graph_of, trace

__all__ = ["graph_of", "trace"]
