"""What a finished graph needs in order to run. Nothing here knows about rewriting or capture."""
