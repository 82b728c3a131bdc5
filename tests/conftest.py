import os

# A bug in astfx must fail the test that meets it, and not pass as a refusal or an opaque call.
os.environ["ASTFX_FATAL_BUGS"] = "1"
