"""From a finished trace to a GraphModule."""
