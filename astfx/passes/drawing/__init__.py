"""A graph as a picture. `picture` decides what is shown, `dot` spells it for Graphviz, and `files` writes it."""

from astfx.passes.drawing.files import draw

__all__ = ["draw"]
