"""A released import path, which pickled tracers name."""
