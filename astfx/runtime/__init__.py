"""What rewritten code calls while it runs. Nothing here imports torch.

`v1` holds the names that rewritten code may spell. Each one hands over to the stager in `ACTIVE` while a trace runs,
and is plain Python otherwise. `Stager` and `Frame` are the contract that a tracer fulfils.
"""

from astfx.runtime.active import ACTIVE
from astfx.runtime.protocol import Frame, Stager

__all__ = ["ACTIVE", "Frame", "Stager"]
