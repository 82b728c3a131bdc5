"""The operators that astfx takes apart itself, since torch.onnx's translation would be wrong, slow or missing.

Each function takes the operator's arguments, and may return NotImplemented to leave the call to torch.onnx.
`python -m benchmarks.operators --onnx` finds the operators that need one.

| Module | Operators |
| --- | --- |
| `pointwise` | arithmetic and logic on each element |
| `reductions` | sums, norms and distances |
| `ordering` | what sorts, searches or counts |
| `indexing` | views, copies and scatters |
| `layers` | pooling, resizing, attention, normalization and losses |
| `iterative` | scans and linear systems, which need a loop |
| `complexes` | what moves complex numbers, and the real FFTs |
"""

from __future__ import annotations

from astfx.lowering.onnx.decompositions import complexes, indexing, layers, ordering, pointwise, reductions
from astfx.lowering.onnx.decompositions.common import Table

DECOMPOSITIONS: Table = {
    name: decomposition
    for module in (pointwise, reductions, ordering, indexing, layers, complexes)
    for name, decomposition in module.TABLE.items()
}
