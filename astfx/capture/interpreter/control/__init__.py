"""Control flow: branches, loops, exits, `try` and `with`."""
