"""The one table of operators. Whatever astfx knows about a function or a method, it looks up here.

`row` says what a row holds, and `table` has the rows that are written out. `lookup` finds the row for a node, and has
`derivation` fill in from torch's schemas and tags whatever the table leaves open. The other modules hold the small
rules that rows name.
"""

from astfx.analysis.operators.lookup import row_of, row_of_attribute, row_of_function, row_of_method
from astfx.analysis.operators.row import NO_ROW, Device, Does, Form, Metadata, Operator

__all__ = [
    "NO_ROW",
    "Device",
    "Does",
    "Form",
    "Metadata",
    "Operator",
    "row_of",
    "row_of_attribute",
    "row_of_function",
    "row_of_method",
]
