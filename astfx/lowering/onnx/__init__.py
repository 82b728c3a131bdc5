"""The back end for ONNX: a graph in normal form becomes ONNX operators, `If` and `Loop`.

The graph runs once, on fake tensors, and torch.onnx translates each ATen operator as it is called. It does not pass
through torch.export, whose loops cannot carry a tensor that grows, and which would trace it three more times.

| Module | Job |
| --- | --- |
| `model` | the inputs, the outputs and the state; the finished model |
| `interpreter` | runs the nodes of a graph, and makes `If` and `Loop` of its regions |
| `operators` | takes each ATen operator apart until torch.onnx has a translation |
| `decompositions` | the operators that astfx takes apart itself |
| `dtypes` | finds a dtype that a translation's operators do not take |
| `kernels` | the sizes of an operator's results |
| `memory` | views and in-place writes, neither of which ONNX has |
| `sizes` | the symbols, and what is assumed of them |
| `writer`, `numbers` | the ONNX graphs under construction, with their checks; arithmetic on sizes |
| `optimizing` | what makes the finished model smaller and faster |
| `tokens` | keeps the checks of a graph that goes through `torch.onnx.export` instead |

Importing any other than `tokens` needs the `onnx` extra.
"""
