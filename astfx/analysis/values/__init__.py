"""What is known about the values of a graph's nodes while it is built. Ask through `Values`.

`declarations` has what the tracer has said about nodes. From that, `types` infers a type for each node at once, and
`inference` and `devices` work out ranks, lengths, dtypes and devices on demand. `assumptions` keeps track of which
guards the answers need.
"""

from astfx.analysis.values.queries import Values

__all__ = ["Values"]
