"""What a finished graph needs in order to run. Nothing here knows about rewriting or capture.

The modules beside this one are the graph itself: its nodes' functions, its code, copying and saving. Saved graphs name
several of them, so they never move. The packages build on them: `effects`, `types`, `lowering` and `drawing`.
"""
