"""Every use of a private name of torch, so that a new torch release means reading one place."""
