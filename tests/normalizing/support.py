"""Runs a graph in normal form under the rules of a target, and fails if it breaks one of them."""

import copy
import math
import operator

import torch
from torch import fx

import astfx
from astfx import structures
from astfx.analysis.execution import run_node, with_values
from astfx.ir import checks, modes, ops
from astfx.ir.regions import If, While, all_graphs, region_of
from astfx.ir.tree import fetch
from astfx.lowering.inputs import flatten
from astfx.lowering.layouts import split
from astfx.lowering.normalizing import normalize

NUMBERS = (bool, int, float)
ON_NUMBERS = {
    *(getattr(operator, name) for name in "add sub mul truediv floordiv mod neg eq ne lt le gt ge and_ or_".split()),
    *(getattr(torch, name) for name in "sym_not sym_min sym_max sym_float sym_int".split()),
    *(math.floor, math.ceil, checks.check, modes.enter_mode, modes.exit_mode, ops.rebuild, torch.Size),
}


class NotNormal(BaseException):
    """No `except Exception` may take it for an error of the model's."""


def require(holds, what):
    if not holds:
        raise NotNormal(what)


def form_of(value, with_sizes):
    require(isinstance(value, (torch.Tensor, *NUMBERS)), f"a {type(value).__name__} crosses a border")
    if not isinstance(value, torch.Tensor):
        return type(value)
    return value.dtype, value.shape if with_sizes else value.ndim


def copied(values):
    return [each.clone(memory_format=torch.contiguous_format) if torch.is_tensor(each) else each for each in values]


class Target:
    """Results of regions are copies, as they are under torch.export."""

    def __init__(self, carries_may_grow):
        self.carries_may_grow, self.forms = carries_may_grow, {}

    def run(self, module, args):
        values = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
        for node in module.graph.nodes:
            if node.op == "placeholder":
                continue
            args, kwargs = with_values((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if (region := region_of(node, module)) is not None:
                require(type(args[0]) is bool or form_of(args[0], True) == (torch.bool, ()), "a test is no bool")
                values[node] = self.region(node, region, args[0], args[1:])
                continue
            values[node] = run_node(node, args, kwargs, lambda path: fetch(module, path))
            on_tensors = any(map(torch.is_tensor, structures.leaves((args, kwargs, values[node]))))
            require(on_tensors or node.op == "get_attr" or node.target in (*ON_NUMBERS, operator.getitem), node.target)

    def body(self, module, args):
        versions = [each._version for each in args if torch.is_tensor(each)]
        results = self.run(module, args)
        require(versions == [each._version for each in args if torch.is_tensor(each)], "a region writes to an operand")
        return copied(results)

    def region(self, node, region, test, operands):
        for each in operands:
            isinstance(each, torch.nn.Module) or callable(each) or form_of(each, False)
        if isinstance(region, If):
            results = self.body(region.then if test else region.orelse, operands)
            forms = [form_of(each, False) for each in results]
            require(self.forms.setdefault(node, forms) == forms, "the arms give different types")
            return results
        require(isinstance(region, While), "a region of another kind")
        carried, fixed = copied(operands[: region.carried]), operands[region.carried :]
        forms = [form_of(each, not self.carries_may_grow) for each in carried]
        while test:
            test, *carried = self.body(region.body, [*carried, *fixed])
            require([form_of(each, not self.carries_may_grow) for each in carried] == forms, "a carried value changes")
        return carried


class Lowered:
    """A model in normal form, which takes the model's own arguments."""

    def __init__(self, model, args, kwargs=None, dynamic_shapes=None, **options):
        with torch.no_grad():
            if not isinstance(model, fx.GraphModule):
                model = astfx.symbolic_trace(
                    model, example_args=copy.deepcopy(args), example_kwargs=copy.deepcopy(kwargs)
                )
            flat = flatten(model, args, kwargs or {}, dynamic_shapes)
            self.normal = normalize(flat.module, flat.args, {}, flat.declaration, **options)
        self.target = Target(options.get("carries_may_grow", False))
        self.state = [each.value.clone() for each in self.normal.state] if options.get("state") == "io" else []
        self.numbers = [path for path, each in zip(flat.layout.paths(), flat.inputs) if type(each.example) is int]

    def __call__(self, *args, **kwargs):
        with torch.no_grad():
            result = self.target.run(self.normal.module, [*split((args, kwargs), self.numbers)[1], *self.state])
        if self.state:
            result, *self.state = result
        return result

    def count(self, what):
        """How many regions of a class, or calls of a target, there are at any depth."""
        found = [
            (region_of(node, part), node.target) for part in all_graphs(self.normal.module) for node in part.graph.nodes
        ]
        return sum(type(region) is what or target == what for region, target in found)


def assert_same(got, wanted):
    """A Python number may have become a tensor without axes, or a float."""
    got, wanted = list(structures.leaves(got)), list(structures.leaves(wanted))
    assert len(got) == len(wanted)
    for a, b in zip(got, wanted):
        if isinstance(b, NUMBERS):
            assert torch.as_tensor(a).shape == () and math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-6)
        else:
            torch.testing.assert_close(a, b, atol=1e-5, rtol=1e-4, equal_nan=True)
