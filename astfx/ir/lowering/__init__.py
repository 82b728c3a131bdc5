"""A graph as Python source, as TorchScript, and under torch.export.

These belong to `ir` because torch asks the GraphModule itself for them. It imports them only then.
"""
