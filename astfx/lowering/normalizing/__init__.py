"""`normalize`: a graph in the normal form that the back ends for torch.export and ONNX take.

The normal form is a GraphModule that runs like any other, and has only this:

- Calls of torch's operators and layers, on tensors, numbers and literals. A function that could not be traced stays one
  call of `ops.call`. Objects appear only where the result is put together, with `ops.rebuild`.
- Arithmetic, comparisons and rounding of Python's numbers, which come from `size` and `item`.
- `checks.check(holds, error, text)`, where `holds` is a bool, or a `bool` tensor without axes. So is a region's test.
- `If` and `While`. Tensors and numbers cross their borders, and layers enter. Arms give results of equal type, dtype
  and rank, and a carried value keeps those. Unless `carries_may_grow`, it keeps its sizes too.
- In-place writes, but not to a region's operands. It makes no difference whether a result of a region is a copy.
- `enter_mode` and `exit_mode`, where they change autocast, the default device or whether gradients are on.

| Module | Job |
| --- | --- |
| `pipeline` | the passes in their order, and further attempts after a refusal |
| `specializing` | a traced graph to `blocks`, without its Python |
| `liveness` | drops what no result, check or state needs |
| `aliasing` | refuses a write that would have to reach across a copy |
| `state` | what outlives a call, as buffers or as inputs and outputs |
| `writes` | a region's writes become its results |
| `growth` | a carried tensor that grows becomes a buffer and a length |
| `assembly` | `blocks` to a GraphModule |
"""

from astfx.lowering.normalizing.pipeline import normalize
from astfx.lowering.normalizing.results import Normalized, State

__all__ = ["Normalized", "State", "normalize"]
