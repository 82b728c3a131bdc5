"""A released import path. The code is in `astfx.lowering`."""
