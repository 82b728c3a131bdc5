"""What can be known about nodes without running them: their types, ranks, dtypes, devices, effects and aliases."""
