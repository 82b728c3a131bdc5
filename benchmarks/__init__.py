"""Measures astfx beside torch's own tracers: `python -m benchmarks` for speed, `benchmarks.coverage` for reach."""
