"""One trace from end to end: its entry points, its inputs and outputs, and the retries in between."""
