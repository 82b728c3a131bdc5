"""Which functions of a file `astfx rewrite` changes: those that stock torch.fx would refuse or get wrong."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from astfx.rewriting.scopes import CONTROL_STATEMENTS, called_name, is_control_expression, is_generator, parameters

# A Proxy answers these wrongly or not at all, so a stored function spells them out.
SPELLED_BUILTINS = frozenset(
    "len int float bool min max sum any all range enumerate zip reversed list tuple map sorted "
    "isinstance hasattr getattr type print".split()
)
_SPELLED_OPERATORS = (ast.Is, ast.IsNot, ast.In, ast.NotIn, ast.Not)

# Stock tracing freezes the result of these when no argument is a Proxy, or refuses a Proxy for a size.
_TORCH_SOURCES = frozenset(
    "tensor as_tensor asarray scalar_tensor from_numpy zeros ones empty full eye arange linspace logspace "
    "Tensor FloatTensor LongTensor tril_indices triu_indices hann_window hamming_window finfo iinfo "
    "rand randn randint randperm normal bernoulli multinomial poisson rand_like randn_like randint_like".split()
)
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
    return name in SPELLED_BUILTINS or name == "torch.Size" or name.startswith("random.")


class Selection(NamedTuple):
    functions: list[tuple[str, ast.FunctionDef]]  # with their qualified names, in source order
    matched: set[str]  # the patterns that named a function, whether or not it needs rewriting


def select(module: ast.Module, patterns: Sequence[str]) -> Selection:
    """The functions to rewrite, out of those that `patterns` name, or out of all if there are none."""
    functions = list(_functions_in(module))
    scripted = _scripted_names(module, dict(functions))
    selection = Selection([], set())
    for name, function in functions:
        is_incidental = not _takes_a_value(name, function) or any(fnmatchcase(function.name, it) for it in _SETUP)
        # A pattern for its class is not enough to choose an incidental function.
        selection.matched.update(_matching(name, patterns, by_class=True))
        is_chosen = _matching(name, patterns, by_class=not is_incidental) if patterns else not is_incidental
        if is_chosen and name not in scripted and _needs_rewriting(function):
            selection.functions.append((name, function))
    return selection


def _functions_in(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each function and method with its qualified name. Nested functions go with their parent."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            if not _is_hands_off(child):
                yield from _functions_in(child, f"{prefix}{child.name}.")
        elif not isinstance(child, (ast.AsyncFunctionDef, ast.expr)):
            yield from _functions_in(child, prefix)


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


def _needs_rewriting(function: ast.FunctionDef) -> bool:
    if _is_hands_off(function):
        return False
    needed = False
    for statement in function.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute) and node.attr in _STACK_READERS:
                return False
            needed = needed or _is_beyond_proxies(node)
    # Behind `traceable`, decorators such as `torch.no_grad()` would no longer recognise a generator function.
    return needed and not is_generator(function)


def _is_beyond_proxies(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return not isinstance(node.ctx, ast.Load) or node.attr == "training"
    if isinstance(node, ast.Subscript):
        return not isinstance(node.ctx, ast.Load) or _cuts_own_tensor(node)
    if isinstance(node, ast.keyword):
        return node.arg is None
    if isinstance(node, ast.Dict):
        return None in node.keys
    if isinstance(node, ast.Call):
        return _is_callee_beyond_proxies(_dotted(node.func))
    kinds = (*CONTROL_STATEMENTS, *_SPELLED_OPERATORS, ast.Assert, ast.AugAssign, ast.Starred, ast.FormattedValue)
    return isinstance(node, kinds) or is_control_expression(node)


def _cuts_own_tensor(node: ast.Subscript) -> bool:
    """A buffer is a real tensor, which refuses a Proxy for a bound."""
    slices = (each for each in ast.walk(node.slice) if isinstance(each, ast.Slice))
    may_be_proxy = any(isinstance(bound, (ast.Name, ast.Call)) for each in slices for bound in (each.lower, each.upper))
    return may_be_proxy and _dotted(node.value).startswith("self.")


def _is_callee_beyond_proxies(name: str) -> bool:
    *owners, last = name.split(".")
    is_source = name.startswith("torch.") and last in _TORCH_SOURCES
    changes_state = owners[:1] == ["self"] and len(owners) > 1 and last.endswith("_") and not last.endswith("__")
    is_class = (owners[-1] if owners and last == "apply" else last)[0].isupper()  # or an autograd.Function
    return is_source or changes_state or is_class or is_spelled_callee(name) or ".random." in name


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
