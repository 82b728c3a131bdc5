"""Other people's tools, each doing its job on a model that torch.fx refuses."""
