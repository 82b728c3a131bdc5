"""The comparison of a graph with the eager model."""
