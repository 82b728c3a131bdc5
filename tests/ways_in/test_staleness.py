"""The decorator notices a change to anything that its trace has read, however it read it."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import astfx
from tests.capture.comparing import POSITIVE


@dataclasses.dataclass
class Settings:
    alpha: float = 1.0


class Changeable(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.layers, self.heads = nn.ModuleList([nn.Linear(4, 4)]), nn.ModuleDict()
        self.prompts = nn.ParameterList([torch.ones(4)])
        self.settings, self.compute = Settings(), compute
        self.layers[0].weight.multiplier = 1

    def forward(self, x):
        return x * self.compute(self)


def add_layer(model):
    model.layers.append(nn.Linear(4, 4))


def add_head(model):
    model.heads["new"] = nn.Tanh()


def add_prompt(model):
    model.prompts.append(torch.rand(4))


def change_setting(model):
    model.settings.alpha = 3.0


def change_multiplier(model):
    model.layers[0].weight.multiplier = 2


READS = {
    "parameters": (lambda model: sum(each.sum() for each in model.parameters()), add_layer),
    "modules": (lambda model: sum(isinstance(each, nn.Linear) for each in model.modules()), add_layer),
    "named_children": (lambda model: len(list(model.layers.named_children())), add_layer),
    "in_module_dict": (lambda model: 2 if "new" in model.heads else 1, add_head),
    "last_of_parameter_list": (lambda model: model.prompts[-1], add_prompt),
    "loop_over_parameter_list": (lambda model: sum(each for each in model.prompts), add_prompt),
    "vars": (lambda model: dict(**vars(model.settings))["alpha"], change_setting),
    "copy": (lambda model: copy.copy(model.settings).alpha, change_setting),
    "deepcopy": (lambda model: copy.deepcopy(model.settings).alpha, change_setting),
    "attribute_of_a_parameter": (lambda model: model.layers[0].weight.multiplier, change_multiplier),
}


@pytest.mark.parametrize(("compute", "change"), READS.values(), ids=READS)
def test_decorator_traces_again_after_a_change(compute, change):
    model = astfx.trace(Changeable(compute))
    model(POSITIVE)
    change(model)
    torch.testing.assert_close(model(POSITIVE), POSITIVE * compute(model))
