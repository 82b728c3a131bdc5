"""Calls. `policy` decides what happens to each, and `dispatch` hands it to one of the other modules."""
