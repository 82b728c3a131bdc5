"""What particular functions do while tracing. Each module here adds its own to `RULES`."""

from astfx.capture.calls.rules import builtin_rules, library_rules, module_rules, torch_rules  # noqa: F401
from astfx.capture.calls.rules.registry import RULES

__all__ = ["RULES"]
