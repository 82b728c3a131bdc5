"""Which functions of a file `astfx rewrite` changes: those that stock torch.fx would refuse or get wrong."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from astfx.rewriting.scopes import CONTROL_STATEMENTS, is_control_expression

# A Proxy answers these wrongly or not at all, so a stored function spells them out.
SPELLED_BUILTINS = frozenset(
    "len int float bool min max sum any all range enumerate zip reversed list tuple map sorted "
    "isinstance hasattr getattr type print".split()
)
_SPELLED_OPERATORS = (ast.Is, ast.IsNot, ast.In, ast.NotIn, ast.Not)

# Stock tracing freezes the result of these when no argument is a Proxy, or refuses a Proxy for a size.
_TORCH_SOURCES = frozenset(
    "tensor as_tensor asarray scalar_tensor from_numpy zeros ones empty full eye arange linspace logspace "
    "Tensor FloatTensor LongTensor tril_indices triu_indices hann_window hamming_window "
    "rand randn randint randperm normal bernoulli multinomial poisson rand_like randn_like randint_like".split()
)
# These decorators compile a function's source themselves, or ask that it be kept out of graphs.
_HANDS_OFF = frozenset(
    "script script_method script_if_tracing _script_if_tracing interface jit njit wrap "
    "overload _overload _overload_method traceable".split()
)
_STACK_READERS = frozenset({"_getframe", "currentframe"})  # they would see the decorator's frame


def is_spelled_callee(name: str) -> bool:
    return name in SPELLED_BUILTINS or name == "torch.Size" or name.startswith("random.")


def functions_in(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each function and method with its qualified name, in source order. Nested functions go with their parent."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            if not _is_hands_off(child):
                yield from functions_in(child, f"{prefix}{child.name}.")
        elif not isinstance(child, (ast.AsyncFunctionDef, ast.expr)):
            yield from functions_in(child, prefix)


def matching_patterns(qualname: str, patterns: Sequence[str]) -> set[str]:
    """The patterns that name the function, with or without its classes, or name a class around it."""
    parts = qualname.split(".")
    # Building a model is no part of its graph, so an `__init__` has to be asked for itself.
    ends = [len(parts)] if parts[-1] == "__init__" else range(1, len(parts) + 1)
    names = [".".join(parts[start:end]) for end in ends for start in range(end)]
    return {pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names)}


def needs_rewriting(function: ast.FunctionDef) -> bool:
    if _is_hands_off(function):
        return False
    needed = False
    for statement in function.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute) and node.attr in _STACK_READERS:
                return False
            needed = needed or _is_beyond_proxies(node)
    return needed


def _is_beyond_proxies(node: ast.AST) -> bool:
    if isinstance(node, (ast.Attribute, ast.Subscript)):
        return not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.keyword):
        return node.arg is None
    if isinstance(node, ast.Dict):
        return None in node.keys
    if isinstance(node, ast.Call):
        name = _dotted(node.func)
        is_source = name.startswith("torch.") and name.rpartition(".")[2] in _TORCH_SOURCES
        return is_source or is_spelled_callee(name) or ".random." in name
    kinds = (*CONTROL_STATEMENTS, *_SPELLED_OPERATORS, ast.Assert, ast.AugAssign, ast.Starred, ast.FormattedValue)
    return isinstance(node, kinds) or is_control_expression(node)


def _is_hands_off(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    decorators = (node.func if isinstance(node, ast.Call) else node for node in definition.decorator_list)
    return any(_dotted(decorator).rpartition(".")[2] in _HANDS_OFF for decorator in decorators)


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"
