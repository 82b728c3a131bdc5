"""A graph as Python source, as TorchScript, and under torch.export."""
