"""Which functions of a file `astfx rewrite` changes: all that a model may run, except the provably harmless."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from astfx.rewriting import torch_names
from astfx.rewriting.definitions import Definitions, Meaning, variables_of
from astfx.rewriting.harmless import Prover
from astfx.rewriting.scopes import CONTROL_STATEMENTS, called_name, is_control_expression, is_generator, parameters

# A Proxy answers these wrongly or not at all, so a stored function spells them out.
_SPELLED_BUILTINS = frozenset(
    "len int float bool min max sum any all range enumerate zip reversed list tuple map sorted "
    "isinstance hasattr getattr type print".split()
)
_BEYOND_PROXIES = (
    *CONTROL_STATEMENTS,
    *(ast.Is, ast.IsNot, ast.In, ast.NotIn, ast.Not, ast.Assert, ast.AugAssign, ast.Starred, ast.FormattedValue),
)
# What handles files, text and command lines, and so does not make a function part of a model.
_HOUSEKEEPING_MODULES = frozenset(
    "argparse base64 configparser csv glob gzip hashlib importlib io json logging os pathlib pickle re shlex shutil "
    "string subprocess sys tarfile tempfile textwrap tomllib typing urllib warnings yaml zipfile".split()
)
_HOUSEKEEPING_BUILTINS = frozenset(
    ["open", "str", "bytes", "repr", "format", "dict", "set", "frozenset", "super", "__file__", "__name__"]
    + [name for name, value in vars(builtins).items() if isinstance(value, type) and issubclass(value, BaseException)]
)
# Strings, lists and dicts have the names that are taken out here too.
_TENSOR_WORDS = (torch_names.OPERATIONS | torch_names.TENSOR_ATTRIBUTES | {"size"}) - {"split", "sort", "values"}
# As decorators, these set a mode of torch's around the call.
_MODES = frozenset("no_grad enable_grad set_grad_enabled inference_mode autocast".split())
# These decorators compile a function's source themselves, or ask that it be kept out of graphs.
_HANDS_OFF = frozenset(
    "script script_method script_if_tracing _script_if_tracing interface jit njit wrap "
    "custom_op triton_op register_fake overload _overload _overload_method traceable".split()
)
_COMPILERS = frozenset({"script", "script_if_tracing", "_script_if_tracing"})  # these also compile what it calls
# Building, loading and printing a model are no part of its graph.
_SETUP = (
    "__init__ __new__ __post_init__ __init_subclass__ __del__ __getstate__ __setstate__ __repr__ __str__ extra_repr "
    "reset_* *init_weights* _load_from_state_dict"
).split()
_STACK_READERS = frozenset({"_getframe", "currentframe"})  # they would see the decorator's frame


def is_spelled_callee(name: str) -> bool:
    """Whether a stored function calls this dotted name through the runtime."""
    return name in _SPELLED_BUILTINS or name == "torch.Size" or name.startswith("random.")


class Function(NamedTuple):
    name: str  # qualified
    node: ast.FunctionDef
    owner: ast.ClassDef | None


class Chosen(NamedTuple):
    name: str
    node: ast.FunctionDef
    mode_decorator: ast.expr | None  # the outermost decorator such as `torch.no_grad()`


class Selection(NamedTuple):
    functions: list[Chosen]  # in source order
    matched: set[str]  # the patterns that named a function, whether or not it needs rewriting


def select(module: ast.Module, patterns: Sequence[str]) -> Selection:
    """The functions to rewrite, out of those that `patterns` name, or out of all if there are none."""
    functions = list(_functions_in(module))
    scripted = _scripted_names(module, {name: node for name, node, _ in functions})
    definitions = Definitions(module)
    prover = Prover(definitions)
    selection = Selection([], set())
    for function in functions:
        name, node, owner = function
        is_incidental = not _takes_a_value(name, node) or any(fnmatchcase(node.name, it) for it in _SETUP)
        # A pattern for its class is not enough to choose an incidental function.
        selection.matched.update(_matching(name, patterns, by_class=True))
        is_named = _matching(name, patterns, by_class=not is_incidental) if patterns else not is_incidental
        if not is_named or name in scripted or _is_hands_off(node):
            continue
        mode = _mode_decorator(node, definitions)
        is_needed = mode or not (prover.is_harmless(node, owner) or _is_housekeeping(function, definitions))
        if is_needed and _can_be_wrapped(node):
            selection.functions.append(Chosen(name, node, mode))
    return selection


def _functions_in(node: ast.AST, prefix: str = "", owner: ast.ClassDef | None = None) -> Iterator[Function]:
    """Each function and method. Nested functions go with their parent."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield Function(prefix + child.name, child, owner)
        elif isinstance(child, ast.ClassDef):
            if not _is_hands_off(child):
                yield from _functions_in(child, f"{prefix}{child.name}.", child)
        elif not isinstance(child, (ast.AsyncFunctionDef, ast.expr)):
            yield from _functions_in(child, prefix, owner)


def _matching(qualname: str, patterns: Sequence[str], by_class: bool) -> set[str]:
    """The patterns that name the function, with or without its classes, or `by_class` name a class around it."""
    parts = qualname.split(".")
    ends = range(1, len(parts) + 1) if by_class else [len(parts)]
    names = [".".join(parts[start:end]) for end in ends for start in range(end)]
    return {pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names)}


def _takes_a_value(qualname: str, function: ast.FunctionDef) -> bool:
    """Whether the function can be handed a Proxy, which is how it learns that it is being traced."""
    has_instance = "." in qualname and "staticmethod" not in _decorators(function)
    return function.args.vararg is not None or len(parameters(function)) > has_instance


def _scripted_names(module: ast.Module, functions: dict[str, ast.FunctionDef]) -> set[str]:
    """The file's functions that TorchScript compiles when the file is imported, which it could not once rewritten."""
    pending = [name for name, function in functions.items() if _COMPILERS & _decorators(function)]
    for statement in module.body:
        call = statement.value if isinstance(statement, (ast.Assign, ast.Expr)) else None
        if isinstance(call, ast.Call) and call.args and _dotted(call.func).rpartition(".")[2] in _COMPILERS:
            pending.append(_dotted(call.args[0]))
    found: set[str] = set()
    while pending:
        name = pending.pop()
        if name in functions and name not in found:
            found.add(name)
            pending += filter(None, map(called_name, ast.walk(functions[name])))
    return found


def _can_be_wrapped(function: ast.FunctionDef) -> bool:
    if any(isinstance(node, ast.Attribute) and node.attr in _STACK_READERS for node in _body_nodes(function)):
        return False
    # Behind `traceable`, decorators such as `torch.no_grad()` would no longer recognise a generator function.
    return not is_generator(function)


def _mode_decorator(function: ast.FunctionDef, definitions: Definitions) -> ast.expr | None:
    for decorator in function.decorator_list:
        path = definitions.meaning(decorator.func if isinstance(decorator, ast.Call) else decorator)
        if isinstance(path, str) and path.startswith("torch.") and path.rpartition(".")[2] in _MODES:
            return decorator
    return None


def _is_housekeeping(function: Function, definitions: Definitions) -> bool:
    """Whether this is straight-line code outside any module, which only shuffles files, text and containers.

    A model may still call it. The caller is then rewritten, since the call is unproven, and astfx traces both.
    """
    if function.owner is not None and _may_be_a_module(function.owner, definitions):
        return False
    variables = variables_of(function.node)
    for node in _body_nodes(function.node):
        if isinstance(node, _BEYOND_PROXIES) or is_control_expression(node):
            return False
        if isinstance(node, ast.BinOp) and not (_is_text(node.left) or _is_text(node.right)):
            return False
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            return False
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            return False
        if isinstance(node, ast.Attribute) and node.attr in _TENSOR_WORDS and not definitions.meaning(node, variables):
            return False
        if isinstance(node, ast.Name) and node.id not in variables:
            is_builtin = node.id in _HOUSEKEEPING_BUILTINS and not definitions.defines(node.id)
            if not is_builtin and not _is_housekeeping_global(definitions.meaning(node), definitions):
                return False
    return True


def _is_housekeeping_global(meaning: Meaning, definitions: Definitions) -> bool:
    """Whether a global is a literal, one of the modules above, or what one of them made, such as a logger."""
    if isinstance(meaning, ast.Call):
        meaning = definitions.meaning(meaning.func)
    if isinstance(meaning, str):
        return meaning.partition(".")[0] in _HOUSEKEEPING_MODULES
    return isinstance(meaning, ast.Constant)


def _may_be_a_module(cls: ast.ClassDef, definitions: Definitions) -> bool:
    for relative in definitions.family(cls):
        if any(isinstance(member, ast.FunctionDef) and member.name == "forward" for member in relative.body):
            return True
        for base in relative.bases:
            path = definitions.meaning(base)
            is_builtin = isinstance(base, ast.Name) and hasattr(builtins, base.id) and not definitions.defines(base.id)
            is_standard = isinstance(path, str) and path.partition(".")[0] in sys.stdlib_module_names
            if not (is_builtin or is_standard or isinstance(path, ast.ClassDef)):
                return True
    return False


def _is_text(node: ast.expr) -> bool:
    while isinstance(node, ast.BinOp):  # `root / "data" / name`
        if _is_text(node.right):
            return True
        node = node.left
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _body_nodes(function: ast.FunctionDef) -> Iterator[ast.AST]:
    return (node for statement in function.body for node in ast.walk(statement))


def _is_hands_off(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    return bool(_HANDS_OFF & _decorators(definition))


def _decorators(definition: ast.FunctionDef | ast.ClassDef) -> set[str]:
    """The last part of each decorator's name."""
    decorators = (node.func if isinstance(node, ast.Call) else node for node in definition.decorator_list)
    return {_dotted(decorator).rpartition(".")[2] for decorator in decorators}


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"
