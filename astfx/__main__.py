"""`python -m astfx`."""

import sys

from astfx.cli import main

if __name__ == "__main__":
    sys.exit(main())
