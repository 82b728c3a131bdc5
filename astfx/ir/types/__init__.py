"""The types of a graph's values, for annotating it. Ask `Types`; `hints` has the vocabulary of its answers."""

from astfx.ir.types.inference import Types

__all__ = ["Types"]
