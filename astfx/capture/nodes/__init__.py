"""The trace, and the way between the model's values and nodes in both directions."""
