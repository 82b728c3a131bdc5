"""The shape of every node, in symbols, for all the sizes that a declaration allows.

`declare` reads `dynamic_shapes`, and `analyse` gives the `Shapes` of a graph under it. The analysis is an abstract
interpretation: `interpreter` and `control_flow` walk the graphs, `values` are what nodes hold, and `facts` are what the
tests on the current path have shown. `plain` computes Python's operations. A tensor operation takes its sizes from one
of the `rules` if it has one, and else from torch's fake kernel, whose assumptions `kernels` puts to the test.
"""

from astfx.analysis.shapes.declaration import Attribute, Axis, Declaration, DeclaredInput, Item, declare
from astfx.analysis.shapes.notes import SIGNATURE, Signature
from astfx.analysis.shapes.results import Shapes, analyse

__all__ = [
    "SIGNATURE",
    "Attribute",
    "Axis",
    "Declaration",
    "DeclaredInput",
    "Item",
    "Shapes",
    "Signature",
    "analyse",
    "declare",
]
