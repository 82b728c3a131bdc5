"""Turn any PyTorch model into a torch.fx.GraphModule by rewriting its source."""
