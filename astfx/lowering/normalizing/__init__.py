"""`normalize`: a graph in the normal form that the back ends for torch.export and ONNX take."""

from astfx.lowering.normalizing.pipeline import normalize
from astfx.lowering.normalizing.results import Normalized, State

__all__ = ["Normalized", "State", "normalize"]
