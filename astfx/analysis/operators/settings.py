"""Which of torch's functions read or change a setting of the process or the thread, such as autocast or TF32.

torch has hundreds of these, no tag for them, and more in each release. It does name them consistently, so they are
recognised by their module and their name.
"""

from __future__ import annotations

import re
import sys
import types

from astfx.analysis.operators.row import Does
from astfx.analysis.operators.table import OPERATION_ERRORS, Columns

DEVICE_MODULES = tuple(f"torch.{name}" for name in "cuda xpu mps mtia accelerator".split())
_MODULES = re.compile(rf"torch$|(torch\.(_C|_tensor_str|backends|amp|cpu)|{'|'.join(DEVICE_MODULES)})(\.|$)")

_OF_THE_MACHINE = r"device_(name|capability|properties|module)|arch_list|gencode_flags|cpu_capability|file_path"
_GETTER = re.compile(rf"_*(get_(?!{_OF_THE_MACHINE}|rng_state)|are_|current_device)|.*_(enabled|allowed)$")
_SETTER = re.compile(
    r"_*(set|enable|disable|use|allow|preferred|push_saved|pop_saved)_(?!rng_state)|.*(_set[_A-Z]|_nesting$|_workspace_size$)"
)


def of_setting(function: object) -> Columns | None:
    """The row of a getter or a setter. None for any other function."""
    if not isinstance(function, (types.FunctionType, types.BuiltinFunctionType)):
        return None
    name, home = function.__name__, str(function.__module__)
    if not _MODULES.match(home) or getattr(sys.modules.get(home), name, None) is not function:
        return None
    if _SETTER.match(name):
        return {"does": Does.SWITCH_MODE, "raises": OPERATION_ERRORS}
    if _GETTER.match(name):
        result = bool if name.endswith(("_enabled", "_allowed")) else None
        return {"does": Does.NOTHING, "reads_setting": True, "result": result, "raises": OPERATION_ERRORS}
    return None
