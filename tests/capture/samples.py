"""Inputs and base classes that the models of several files use."""

import copy

import torch
from torch import nn

from tests.capture.comparing import BATCHES, ramp

WITH_GRADIENTS = [x.clone().requires_grad_() for x in BATCHES]
IMAGES = [ramp(2, 2, 4, 4).sin(), ramp(1, 2, 5, 7).cos(), ramp(3, 2, 6, 3).sin()]
SEQUENCES = [ramp(3, 2, 4).sin(), ramp(5, 1, 4).cos(), ramp(2, 4, 4).sin()]


class Stateful(nn.Module):
    """A module whose attributes are fresh copies of `initial`."""

    initial = {}

    def __init__(self):
        super().__init__()
        for name, value in copy.deepcopy(self.initial).items():
            setattr(self, name, value)


class StudentAndTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 4), nn.Linear(4, 4)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("table", torch.ones(4))
        self.n, self.log, self.plain = 0, [], torch.ones(4)
