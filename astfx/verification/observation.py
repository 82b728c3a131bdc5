"""Makes one call and notes all that the promise covers, and compares two such observations."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from astfx import isolation, structures
from astfx.ir.graph import state_of
from astfx.ir.regions import Region
from astfx.randomness import generators_restored
from astfx.torch_private import modules, threads
from astfx.verification import origins, process, values
from astfx.verification.calls import Call
from astfx.verification.values import Criteria, Leaves, Mismatch

EXCEPTION, BACKWARD_ERROR = "the exception", "the error of the backward pass"

State = dict[str, Leaves]
"""The leaves of each attribute, under its name."""


class Observation(NamedTuple):
    error: Exception | None
    result: Leaves
    """The result, and the arguments as the call left them."""
    gradients: Leaves
    output: Leaves
    """What was printed, and torch's settings afterwards."""
    draws: Leaves


def observe(
    function: Callable[..., Any],
    call: Call,
    seed: int,
    weights: Mapping[str, Tensor] | None,
    during: AbstractContextManager[Any] | None = None,
) -> Observation:
    """Make the call under this seed, inside `during`. It may change its arguments and the function's state.

    Gradients are taken for the arguments and the `weights`, unless those are None.
    """
    inputs = {
        path: leaf for path, leaf in values.flatten(call.named(), values.itself).items() if isinstance(leaf, Tensor)
    }
    result = error = None
    with generators_restored(), isolation.settings_restored(), isolation.captured_output() as printed:
        process.seed(seed)
        try:
            with during or contextlib.nullcontext():
                result = function(*call.args, **call.kwargs)
        except Exception as raised:
            error = raised
            threads.close_checkpoints(raised)
        settings = isolation.settings()
        leaves = values.flatten({"the result": result, **call.named()})
        gradients = {} if weights is None else _gradients(result, inputs | dict(weights))
        output = {"what is printed": values.normalized(printed.getvalue()), **settings}
        return Observation(error, leaves, gradients, output, process.next_draws())


def _gradients(result: Any, inputs: dict[str, Tensor]) -> Leaves:
    outputs = [each for each in structures.walk(result) if isinstance(each, Tensor) and each.requires_grad]
    inputs = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if not outputs or not inputs:
        return {}
    try:
        with torch.enable_grad():
            losses = [_loss(output, index) for index, output in enumerate(outputs)]
        found = _backward(losses, list(inputs.values()))
    except Exception as error:
        return {BACKWARD_ERROR: type(error)}
    return {f"the gradient of {name}": each.detach() for name, each in zip(inputs, found) if each is not None}


def _loss(output: Tensor, index: int) -> Tensor:
    """A weighted sum. A plain one would hide a difference behind a softmax or a normalisation."""
    flat = torch.cat([part.flatten() for part in output.unbind()]) if output.is_nested else output.to_dense().flatten()
    flat = torch.view_as_real(flat.resolve_conj()).flatten() if flat.is_complex() else flat
    if flat.is_meta:
        return flat.sum()
    weights = torch.rand(len(flat), generator=torch.Generator().manual_seed(index), device="cpu") * 2 - 0.5
    return (flat * weights.to(flat)).sum()


def _backward(losses: list[Tensor], inputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    """The autograd graph is retained, since the model's state may lead into it on the next call."""
    try:
        return torch.autograd.grad(losses, inputs, allow_unused=True, retain_graph=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
    # A reentrant checkpoint works only in a backward pass that fills `.grad`.
    before = [tensor.grad for tensor in inputs]
    try:
        for tensor in inputs:
            tensor.grad = None
        torch.autograd.backward(losses, retain_graph=True)
        return tuple(tensor.grad for tensor in inputs)
    finally:
        for tensor, gradient in zip(inputs, before):
            tensor.grad = gradient


def mismatch(found: Observation, expected: Observation, criteria: Criteria) -> Mismatch | None:
    """The first way in which the graph's call differs from the model's."""
    if wrong := error_mismatch(found.error, expected.error, criteria):
        return wrong
    if criteria.results_only:
        return values.first_mismatch(_result_tensors(found, criteria), _result_tensors(expected, criteria), criteria)
    return (
        values.first_mismatch(found.result, expected.result, criteria)
        or values.first_mismatch(found.output, expected.output, criteria)
        or _gradient_mismatch(found.gradients, expected.gradients, criteria)
        or values.first_mismatch(found.draws, expected.draws, criteria)
    )


def _result_tensors(observation: Observation, criteria: Criteria) -> Leaves:
    prefixes = ("the result", "the identity of the result", "the type of the result")
    leaves = {path: leaf for path, leaf in observation.result.items() if path.startswith(prefixes)}
    return values.tensors_in_order(leaves, criteria)


def _gradient_mismatch(found: Leaves, expected: Leaves, criteria: Criteria) -> Mismatch | None:
    """A gradient that should be zero, as for the bias of attention's keys, is all rounding error.

    So each gradient is also measured against the usual size of the others.
    """
    if values.first_mismatch(found, expected, criteria) is None:
        return None
    sizes = [values.typical_magnitude(each) for each in expected.values() if isinstance(each, Tensor)]
    return values.first_mismatch(found, expected, criteria, statistics.median_high(sizes or [0.0]))


def error_mismatch(found: Exception | None, expected: Exception | None, criteria: Criteria) -> Mismatch | None:
    if found is None and expected is None:
        return None
    if found is not None and expected is not None:
        if criteria.results_only or (type(found) is type(expected) and _same_message(found, expected, criteria)):
            return None
    ours, theirs = ("nothing" if error is None else origins.brief(error) for error in (found, expected))
    return Mismatch(EXCEPTION, f"the graph raises {ours} where the model raises {theirs}")


def _same_message(found: Exception, expected: Exception, criteria: Criteria) -> bool:
    ours, theirs = (values.normalized(str(error)) for error in (found, expected))
    if criteria.exact:
        return ours == theirs
    if isinstance(expected, AssertionError):  # pytest adds to the messages of the asserts in the files that it runs
        return theirs.startswith(ours) and (bool(ours) or theirs[:7] in ("", "assert "))
    # An error that a library raises again with a fuller message keeps its first one in a graph.
    return ours == theirs or not origins.is_deliberate(expected) or type(expected.__context__) is type(expected)


def attributes_by_name(root: nn.Module) -> dict[str, Any]:
    """The parameters, buffers and plain attributes of all modules in the tree, by qualified name."""
    found: dict[str, Any] = {}
    pending, entered = [("self", root)], set()
    for prefix, module in pending:
        if id(module) in entered or isinstance(module, Region):
            continue
        entered.add(id(module))
        own = state_of(module) if isinstance(module, fx.GraphModule) else vars(module)
        own = {name: item for name, item in own.items() if name == "training" or name not in modules.BOOKKEEPING}
        own |= {**modules.parameters(module), **modules.buffers(module)}
        found |= {f"{prefix}.{name}": item for name, item in own.items() if not isinstance(item, Region)}
        pending += [(f"{prefix}.{name}", child) for name, child in module.named_children()]
    return {name: item for name, item in found.items() if "._astfx" not in name}


def state(attributes: Mapping[str, Any], keep: Callable[[Tensor], Tensor] = values.frozen) -> State:
    return {name: values.flatten({name: item}, keep) for name, item in attributes.items()}


def changed(before: State, after: State) -> list[str]:
    return [name for name in before | after if not values.are_identical(before.get(name, {}), after.get(name, {}))]


def state_mismatch(found: State, expected: State, names: list[str], criteria: Criteria) -> Mismatch | None:
    """The first of these attributes in which the graph differs from the model."""
    for name in names:
        if name not in found or name not in expected:
            changer, leaves = ("graph", found[name]) if name in found else ("model", expected.get(name, {}))
            if leaves:
                return Mismatch(values.root_path(leaves), f"only the {changer} sets it")
        elif wrong := values.first_mismatch(found[name], expected[name], criteria):
            return wrong
    return None
