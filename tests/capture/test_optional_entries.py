"""Dicts and lists in which some entries are there on some paths only."""

import collections
import copy
import dataclasses
import inspect
import types

import pytest
import torch
from torch import nn

from tests.capture.comparing import MIXED, NEGATIVE, POSITIVE, Cases, agree, operations

plain, escaping = Cases(), Cases()
CONTAINER_NODES = {"dict", "list", "present_items", "rebuild", "call_starred"}


def step(x, mask=None, *, scale=1):
    return x * scale if mask is None else x * mask * scale


def spell(**given):
    """Tells the keywords and their order apart, without a container in the graph."""
    total = 0
    for name, value in given.items():
        total = total * 7 + ord(name[0]) + value
    return total


def sometimes(x):
    inputs = {"x": x}
    if x.sum() > 0:
        inputs["mask"] = x.abs()
    if x.max() > 2:
        inputs["scale"] = 3
    return inputs


@plain
def absent_keyword_takes_its_default(x):
    return step(**sometimes(x))


@plain
def passed_through_a_wrapper(x):
    def wrapper(*args, **kwargs):
        kwargs.pop("scale", None)
        return step(*args, **kwargs)

    return wrapper(**sometimes(x))


@plain
def optional_keyword_of_an_operation(x):
    options = {}
    if x.sum() > 0:
        options["alpha"] = 3
    return torch.add(x, x, **options)


@plain
def optional_keyword_clashes_with_a_given_one(x):
    return step(**sometimes(-x), mask=x)


@plain
def required_parameter_is_missing_on_one_path(x):
    def needs(x, mask, scale=1):
        return x * mask * scale

    return needs(**sometimes(x))


@plain
def call_does_not_fit_with_or_without_the_keyword(x):
    def needs(x, bias, **more):
        return x + bias

    return x if x.shape[0] < 5 else needs(**sometimes(x))


@plain
def reads(x):
    inputs = sometimes(x)
    return "mask" in inputs, len(inputs), inputs.get("scale", 5), inputs.setdefault("mask", x), inputs.pop("mask")


@plain
def missing_key_raises(x):
    return sometimes(x)["mask"]


@plain
def aliases_see_the_same_keys(x):
    inputs = sometimes(x)
    alias, copied = inputs, inputs.copy()
    alias.pop("mask", None)
    copied["scale"] = 4
    return spell(**inputs), spell(**copied), alias is inputs


@plain
def assigned_key_keeps_its_place_where_it_had_one(x):
    inputs = sometimes(x)
    inputs["last"] = 1
    inputs["mask"] = 2
    return spell(**inputs)


@plain
def arms_add_keys_in_different_orders(x):
    table = {}
    if x.sum() > 0:
        table["a"], table["b"], table["c"] = x, 2, 3
    else:
        table["c"], table["a"] = 4, -x
    if x.max() > 2:
        table["b"] = table.pop("a")
        table["a"] = 5
    return spell(**table), len(table)


@plain
def each_arm_assigns_an_optional_key(x):
    inputs = sometimes(x)
    inputs["last"] = 1
    if x.min() < -1:
        inputs["mask"] = 2
    else:
        inputs["other"] = 3
        inputs["mask"] = 4
    return spell(**{**inputs}), len(inputs)


@plain
def keys_change_in_a_loop(x):
    inputs = {"x": x}
    while inputs["x"].abs().max() > 0.5:
        if inputs["x"].sum() > 3:
            inputs["scale"] = 0.5
        else:
            inputs.pop("scale", None)
        inputs["x"] = step(**inputs) / 2
    return inputs["x"], "scale" in inputs


@plain
def loop_moves_a_key_to_the_end(x):
    table = {"a": x, "b": 1}
    while table["a"].abs().max() > 0.5:
        table["a"] = table.pop("a") / 2
    return spell(**table)


@plain
def loop_assigns_an_optional_key_again(x):
    table, mask = {"x": x}, x.abs() if x.sum() > 0 else None
    while table["x"].abs().max() > 0.5:
        if mask is not None:
            table["mask"] = mask
        table["count"] = table.get("count", 0) + 1
        table["x"] = table["x"] / 2
    return spell(**table)


@plain
def absent_number_is_not_computed_with(x):
    table = {}
    if x.sum() > 0:
        table["rows"] = x.shape[0]
    if x.max() > 2:
        table["rows"] = 1
    return table["rows"] + 1 if "rows" in table else 0


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


class Pipeline(list):
    def __call__(self, x):
        for each in self:
            x = each(x) + 1
        return x


@plain
def list_gains_objects_on_some_paths(x):
    steps = Pipeline([Scale(2)])
    if x.sum() > 0:
        steps.append(Scale(x))
    steps.append(Scale(3))
    if x.max() > 2:
        steps.append(Scale(5))
    return steps(x), len(steps)


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Its fields that are not None are also its items."""

    first: object = None
    second: object = None

    def __setattr__(self, name, value):
        if name in [field.name for field in dataclasses.fields(self)] and value is not None:
            super().__setitem__(name, value)
        super().__setattr__(name, value)

    def get(self, key, default=None):
        return super().get(key.lower(), default)


@plain
def subclass_mirrors_its_optional_fields(x):
    made = Output(x if x.sum() > 0 else None, -x)
    return made.get("FIRST", x * 2), len(made)


@plain
def choice_loses_its_none(x):
    scale = Scale(2) if x.sum() > 0 else Scale(x)
    if x.max() > 2:
        scale = None
    if scale is None:
        scale = Scale(7)
    while x.abs().max() > 0.5:
        scale = Scale(scale.factor * 0.5) if x.sum() > 1 else scale
        x = x / 2
    return scale(x)


@plain.each
def test_no_container_is_left(model, calls, options):
    assert CONTAINER_NODES.isdisjoint(operations(agree(model, *calls, **options)))


@escaping
def returned_with_its_order(x):
    inputs = sometimes(x)
    inputs["last"] = 1
    inputs["mask"] = 2
    return inputs, list(inputs)


@escaping
def changed_while_it_is_iterated(x):
    inputs = sometimes(x)
    for name in inputs:
        if x.min() < -2.9:
            inputs[name + "_"] = 1
    return inputs


@escaping
def loop_swaps_two_keys_in_some_iterations(x):
    table = {"a": x, "b": 1}
    while table["a"].abs().max() > 0.5:
        if table["a"].sum() > 3:
            table["a"] = table.pop("a")
        elif table["a"].sum() > 0:
            table["b"] = table.pop("b")
        table["a"] = table["a"] / 2
    return spell(**table)


@escaping
def list_is_indexed(x):
    steps = [Scale(2)]
    if x.sum() > 0:
        steps.append(Scale(x))
    return steps[-1].factor


class Doubling(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)

    def get(self, key, default=None):
        return super().get(key, default) + 1


@escaping
def super_of_an_object_in_the_graph(x):
    table = Doubling()
    for index in range(x.shape[0]):
        dict.__setitem__(table, index, x[index])
    if x.sum() > 0:
        table["new"] = x
    return table.get("new", 0), table.get(0)


@escaping.each
def test_container_that_moves_into_the_graph(model, calls, options):
    assert not CONTAINER_NODES.isdisjoint(operations(agree(model, *calls, **options)))


def test_optional_keyword_enters_its_callee_once():
    class Layer(nn.Linear):
        def forward(self, x, mask=None, scale=1):
            return step(super().forward(x), mask, scale=scale).tanh()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer(4, 4)

        def forward(self, x):
            return self.layer(**sometimes(x))

    assert operations(agree(Model)).count("tanh") == 1


def test_type_of_a_tensor_is_known_after_a_buffer_or_parameter_is_made():
    def model(x):
        y = nn.Buffer(x.detach() + 1) + nn.Parameter(x.detach(), requires_grad=False)
        return {"torch": torch.sin, "numpy": torch.cos}[type(x).__module__.split(".")[0]](y)

    assert "cos" not in operations(agree(model))


def test_vars_of_an_object_with_an_optional_attribute():
    def model(x):
        state = types.SimpleNamespace(first=x)
        if x.sum() > 0:
            state.second = 2
        return list(vars(state)), "second" in vars(state), state.__dict__.get("second")

    agree(model, POSITIVE, NEGATIVE)


def test_keyword_that_is_given_twice_names_the_callee():
    def model(x):
        return step(x, scale=2, **{"scale": 3}) if x.sum() < 0 else x

    with pytest.raises(TypeError, match=r"\.step\(\) got multiple values for keyword argument 'scale'"):
        agree(model, POSITIVE, NEGATIVE)(NEGATIVE)


def test_objects_that_python_compares_by_their_contents():
    def model(x):
        state = types.SimpleNamespace(rows=len(x))
        if x.sum() > 0:
            state.more = 1
        window = collections.deque([len(x)])
        return state == types.SimpleNamespace(rows=3), window == collections.deque([3]), slice(len(x)) != slice(3)

    agree(model, POSITIVE, NEGATIVE)


def test_hint_to_the_compiler_leaves_no_node():
    def model(x):
        y = x + 1
        torch._dynamo.mark_static_address(y)
        return y

    assert operations(agree(model)) == ["add"]


def test_type_of_an_optional_tensor_is_known_on_each_path():
    def model(x):
        mask = x.abs() if x.sum() > 0 else None
        if isinstance(mask, dict) or type(mask) is tuple:
            mask = mask[0]
        return x * mask if isinstance(mask, torch.Tensor) else x

    assert {"isinstance", "type"}.isdisjoint(operations(agree(model, POSITIVE, NEGATIVE, MIXED)))


def test_listing_or_copying_a_dict_leaves_its_keys_known():
    def model(x):
        inputs = sometimes(x)
        names, twin = (set(inputs.keys()), list(inputs)), copy.copy(inputs)
        twin["scale"] = 3
        return step(**inputs) + step(**twin), sorted(names[0]), names[1]

    assert "call_starred" not in operations(agree(model, POSITIVE, NEGATIVE, MIXED))


def test_signature_of_a_function_that_a_branch_has_chosen():
    def model(x):
        chosen = step if x.sum() > 0 else spell
        return x * len(inspect.signature(chosen).parameters)

    agree(model, POSITIVE, NEGATIVE)


def test_search_for_an_object_goes_by_its_identity():
    class Box:
        def __init__(self, held):
            self.held = held

    def model(x):
        first, second = Box(x), Box(x)
        boxes = [first]
        if x.sum() > 0:
            boxes.append(second)
        return second in boxes, second in (first, second), Box(x) in boxes

    assert CONTAINER_NODES.isdisjoint(operations(agree(model, POSITIVE, NEGATIVE)))
