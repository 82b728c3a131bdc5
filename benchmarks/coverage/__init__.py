"""Which unmodified library models each tracer captures correctly."""
