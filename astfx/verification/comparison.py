"""Holds a proxy-traced graph against the model on one example. Only copies of either are run."""

from __future__ import annotations

import contextlib
import copy
import io
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx, nn

from astfx import structures
from astfx.ir import copying
from astfx.ir.graph import state_of
from astfx.torch_private import modules
from astfx.verification.snapshot import Snapshot, attributes_of, is_foreign

Seen = dict[str, Any]

_SEEDS = (0x5EED, 0xA57F)  # any two: a draw that was frozen under one shows under the other
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)
_DEEPEST = 8  # how far objects are compared, which also ends a cycle


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Run(NamedTuple):
    error: Exception | None
    seen: Seen


def brief(error: BaseException) -> str:
    """An error on one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def find_difference(root: Callable[..., Any], traced: fx.GraphModule, example: Example) -> str | None:
    """Why the graph cannot stand in for the model, or None if the example shows no reason."""
    try:
        model, graph = _copy(root), _copy(traced)
        _copy(example)
    except Exception as error:
        return f"it could not be checked, because copying failed with {brief(error)}"
    shared, original = Snapshot(root, example), _state(root)
    shared.copy_tensors_shared_with(model)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):  # fx prints a graph's errors
            warnings.simplefilter("ignore")
            for where, seed in _calls(model, graph):
                expected = _run(model, example, seed)
                if shared.changed():
                    return "the model writes to a global, a class or a closure, which the graph may not do"
                found = _compare(expected, _run(graph, example, seed)) or _compare_state(original, model, graph)
                if found:
                    return found + where
    finally:
        shared.restore()
    return None


def _calls(model: Any, graph: nn.Module) -> Iterator[tuple[str, int]]:
    """Switches both to the other mode half-way."""
    yield from zip(("", " on the second call"), _SEEDS)
    if isinstance(model, nn.Module):
        training = not model.training
        model.train(training)
        graph.train(training)
        yield from ((f" after {'train' if training else 'eval'}()", seed + 1) for seed in _SEEDS)


def _copy(value: Any) -> Any:
    holder, memo = nn.Module(), dict[Any, Any]()
    vars(holder)["value"] = value
    copying.prepare_memo(holder, memo)
    return copy.deepcopy(value, memo)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def _run(function: Any, example: Example, seed: int) -> _Run:
    example, printed = _copy(example), io.StringIO()
    _seed(seed)
    with torch.inference_mode(False), torch.enable_grad(), contextlib.redirect_stdout(printed):
        inputs = {path: value for path, value in _arguments(example) if torch.is_tensor(value) and value.requires_grad}
        try:
            result = function(*example.args, **example.kwargs)
        except Exception as error:
            return _Run(error, {})
        outputs = dict(_leaves(result, "the result"))
        seen = {**outputs, **dict(_arguments(example)), "what is printed": printed.getvalue()}
        seen["the use of random numbers"] = (random.random(), np.random.random(), torch.rand(()).item())
        if isinstance(function, nn.Module):
            inputs.update(function.named_parameters())
        return _Run(None, seen | _gradients(outputs, inputs))


def _arguments(example: Example) -> Iterator[tuple[str, Any]]:
    for name, value in (*enumerate(example.args), *example.kwargs.items()):
        yield from _leaves(value, f"argument {name}")


def _gradients(outputs: Seen, inputs: dict[str, torch.Tensor]) -> Seen:
    roots = {path: value for path, value in outputs.items() if torch.is_tensor(value) and value.requires_grad}
    inputs = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    seen: Seen = {"which results need gradients": list(roots)}
    if not roots or not inputs:
        return seen
    try:
        # A plain sum would hide a difference behind a softmax or a normalisation.
        weights = [torch.rand_like(root) for root in roots.values()]
        gradients = torch.autograd.grad(list(roots.values()), list(inputs.values()), weights, allow_unused=True)
    except RuntimeError:
        return seen | {"whether backward works": False}
    return seen | {f"the gradient of {name}": each for name, each in zip(inputs, gradients) if each is not None}


def _leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (torch.Tensor, *_SCALARS)):
        yield path, value
        return
    if isinstance(value, np.ndarray):
        yield path, value.tolist()
        return
    yield f"the type of {path}", type(value).__qualname__
    if depth == _DEEPEST or callable(value):
        return
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}[{key!r}]", depth + 1)
    elif not is_foreign(type(value).__module__) or type(value).__name__ == "SimpleNamespace":
        for name, item in attributes_of(value).items():
            yield from _leaves(item, f"{path}.{name}", depth + 1)
    elif structures.container_base(type(value)):
        yield f"the size of {path}", len(value)


def _state(root: Any) -> Seen:
    seen: Seen = {}
    for prefix, module in root.named_modules(prefix="self") if isinstance(root, nn.Module) else ():
        own = {name: value for name, value in state_of(module).items() if name not in modules.BOOKKEEPING}
        for name, value in {**own, **modules.parameters(module), **modules.buffers(module)}.items():
            if not name.startswith("_astfx"):
                seen.update(_leaves(value, f"{prefix}.{name}"))
    return seen


def _compare_state(original: Seen, model: Any, graph: nn.Module) -> str | None:
    """What the graph lacks, the model must not change. It may have constants of its own."""
    expected, found = _state(model), original | _state(graph)
    return _first_difference(expected, {key: found[key] for key in found if key in expected or key in original})


def _compare(expected: _Run, found: _Run) -> str | None:
    if type(found.error) is type(expected.error):
        return _first_difference(expected.seen, found.seen)
    if found.error:
        return f"the graph raises {brief(found.error)}"
    return f"the graph does not raise {type(expected.error).__name__} as the model does"


def _first_difference(expected: Seen, found: Seen) -> str | None:
    for key in {**expected, **found}:
        if key not in expected or key not in found or not _same(expected[key], found[key]):
            return f"{key} differs from eager"
    return None


def _is_nan(value: Any) -> bool:
    return bool(value != value)


def _same(expected: Any, found: Any) -> bool:
    if not (torch.is_tensor(expected) and torch.is_tensor(found)):
        return type(expected) is type(found) and bool(expected == found or (_is_nan(expected) and _is_nan(found)))
    try:
        torch.testing.assert_close(found, expected, equal_nan=True)
    except (AssertionError, RuntimeError, TypeError):
        return False
    return True
