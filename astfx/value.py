"""The two kinds of thing that astfx passes around, which must not be mixed up.

A *value* is whatever a variable of the user's program holds: a tensor, a list, a module, or while tracing the
`GraphValue` that stands for one. A *node argument*, `torch.fx.node.Argument`, is what stands in a node's `args`: nodes
and literals, nested in tuples, lists, dicts and slices. `capture.builder.lifting` turns the first into the second, and
`Trace.value_of` goes back.
"""

from typing import Any, TypeAlias

Value: TypeAlias = Any
"""A value of the user's program. Its type is theirs to choose, so no checker can know it."""
