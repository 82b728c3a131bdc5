"""Random programs, run eagerly and through every way into astfx. `python -m tests.programs --help` has the options."""
