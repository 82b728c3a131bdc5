"""Runs rewritten code on graph values and builds the graph. docs/architecture.md is the map."""
