"""What a finished graph needs in order to run, be copied and be saved. Nothing here knows about capture.

Saved graphs name several of these modules, so they never move. `effects`, `types`, `lowering` and `drawing` only keep
released import paths working; their code is in `astfx.analysis`, `astfx.lowering` and `astfx.passes`.
"""
