import logging
import os

import torch  # noqa: F401  (it sets up the logger that is changed below)

# A bug in astfx must fail the test that meets it, and not pass as a refusal or an opaque call.
os.environ["ASTFX_FATAL_BUGS"] = "1"

# pytest gives a handler to each logger that does not propagate. On this one, that switches on torch's structured
# tracing, which slows every export.
logging.getLogger("torch.__trace").propagate = True
