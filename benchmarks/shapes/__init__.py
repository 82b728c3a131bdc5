"""Holds the notes of `astfx.propagate_shapes` against real runs. Run `python -m benchmarks.shapes --help`."""
