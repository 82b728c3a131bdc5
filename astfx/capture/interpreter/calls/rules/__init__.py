"""What particular functions do while tracing. Each module here adds its own to `RULES`."""

from astfx.capture.interpreter.calls.rules import (
    builtin_rules,  # noqa: F401
    library_rules,  # noqa: F401
    module_rules,  # noqa: F401
    script_rules,  # noqa: F401
    third_party,  # noqa: F401
    torch_rules,  # noqa: F401
)
from astfx.capture.interpreter.calls.rules.registry import RULES

__all__ = ["RULES"]
