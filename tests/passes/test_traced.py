"""The passes on what the tracer really produces."""

import ast
import copy
import pickle

import pytest
import torch
from torch import nn

import astfx
from astfx.passes import LoweringError
from tests.ir.building import GATED_INPUTS, assert_agree
from tests.ir.test_lowering import exported, from_source
from tests.passes.test_split import shatter

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))


class Branch(Base):
    def forward(self, x):
        assert x.dim() == 2, "a batch of rows"
        y = self.first(x)
        if x.sum() > 0:
            y += self.second(y)
        return y * 2 if self.training else y


class Exits(Base):
    def forward(self, x):
        if x.sum() > 10:
            return self.first(x)
        if x.sum() > 0 and x.max() < 2:
            return self.second(x)
        elif x.min() < -100:
            raise_to = 2
        else:
            raise_to = 3
        return x**raise_to


class Rows(Base):
    def forward(self, x):
        state = x[0]
        for i in range(x.size(0)):
            state = self.first(state) + x[i]
        for row in x:
            state = state + row
        return state


class Search(Base):
    def forward(self, x):
        steps = 0
        while steps < 6:
            x = x.abs() * 2
            steps += 1
            if x.sum() > 200:
                break
            if x.sum() == 48:
                return x / steps
        return x * steps


class Counting(Base):
    def forward(self, x):
        with torch.no_grad():
            self.total += x.sum(0)
        return x + self.total


class Choosing(Base):
    def forward(self, x):
        y, z = x.sin(), x.cos()
        chosen = (y if x.sum() > 0 else z).clone()
        chosen[:, int(x[0].argmax())] = 0.5
        if x.sum() > 10:
            scale = 1
        elif x.sum() > 0:
            scale = 2
        else:
            scale = 3
        return chosen * scale


def without_dead_code(module):
    astfx.eliminate_dead_code(module)
    return module


@pytest.mark.parametrize("model", [Branch, Exits, Rows, Search, Counting, Choosing])
@pytest.mark.parametrize("example", [None, (GATED_INPUTS[0],)], ids=["blind", "example"])
def test_every_pass_keeps_the_meaning(model, example):
    module = astfx.symbolic_trace(model(), example_args=example)
    for change in (
        without_dead_code,
        shatter,
        from_source,
        torch.jit.script,
        lambda module: torch.jit.script(shatter(module)),
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: astfx.apply_pass(module, torch.fx.symbolic_trace),
        *([exported] if example else []),
    ):
        assert_agree(change(copy.deepcopy(module)), model())


def test_a_loop_over_a_size_is_printed_as_for():
    source = astfx.to_source(astfx.symbolic_trace(Rows(), example_args=(GATED_INPUTS[0],)))
    assert sum(isinstance(node, ast.For) for node in ast.walk(ast.parse(source))) == 2


def test_an_annotated_local_types_the_cut():
    def forward(x):
        sizes: list[int] = x.long()[0].tolist()
        return x * sizes[0]

    split = shatter(astfx.symbolic_trace(forward))
    assert_agree(torch.jit.script(split), forward)


def test_a_module_inside_a_branch_is_cut_before_the_branch():
    module = astfx.symbolic_trace(nn.Sequential(Branch(), Branch()))
    split = astfx.split_at_modules(module, ["1.second"])
    assert module.get_submodule("1.second") in set(split.submod_1.modules()) - set(split.submod_0.modules())
    assert_agree(split, module)


def test_export_of_a_return_from_a_loop_over_a_dynamic_size():
    def forward(x):
        for i in range(x.size(0)):
            if x[i].max() > 1:
                return x[i] * (i + 1)
        return x.sum(0)

    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(astfx.symbolic_trace(forward), (GATED_INPUTS[0],), dynamic_shapes=sizes)
    assert_agree(program.module(), forward, [torch.ones(3, 4), torch.arange(8.0).view(4, 2)])


def test_export_binds_keywords_by_name():
    def forward(x, scale=None, shift=None):
        return x if shift is None else x + shift

    x = GATED_INPUTS[0]
    program = torch.export.export(astfx.symbolic_trace(forward), (x,), {"shift": x + 1})
    torch.testing.assert_close(program.module()(x, shift=x), x * 2)


def test_a_tensor_is_tested_after_a_write_to_it():
    def forward(x):
        total = x.sum()
        chosen = x.size(0) > 0 and total
        total.zero_()
        return x + 1 if chosen else x - 1

    module = astfx.symbolic_trace(forward)
    assert shatter(module)(torch.ones(2)).tolist() == [0, 0]
    with pytest.raises(LoweringError, match="depending on the path"):
        torch.jit.script(module)


def test_a_test_that_no_write_can_reach_is_still_a_bool():
    def forward(x):
        y = x * 2
        done = x.size(0) > 0 and y.sum() > 0
        y -= 5
        return y + 1 if done else y - 1

    assert torch.jit.script(astfx.symbolic_trace(forward))(torch.ones(2)).tolist() == [-2, -2]


def test_a_write_through_an_alias_that_no_schema_declares_is_kept():
    def forward(x):
        y = x * 1
        if x.sum() > 0:
            y.dequantize().add_(1)
        return y

    assert without_dead_code(astfx.symbolic_trace(forward))(torch.ones(2)).tolist() == [2, 2]
