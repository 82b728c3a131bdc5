"""Builds the graph: values become node arguments, tests are folded under guards, and blocks become a GraphModule."""
