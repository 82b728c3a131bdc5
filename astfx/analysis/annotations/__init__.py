"""The types of a graph's values, for annotating it. Ask `Types`; `hints` has the vocabulary of its answers."""

from astfx.analysis.annotations.inference import Types

__all__ = ["Types"]
