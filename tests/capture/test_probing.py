"""The tracer's questions about an object do not run that object's own code, and the model's reads run all of it."""

import torch
from torch import nn

import astfx
from tests.capture.comparing import POSITIVE, Cases, agree

case = Cases()


class Injected(type):
    def __getattr__(cls, name):
        if name == "scale":
            return 3
        raise LookupError(name)


class Settings(metaclass=Injected):
    pass


class Picky(metaclass=Injected):
    """It raises an error that no `hasattr` swallows at every question that the model does not ask."""

    def __init__(self):
        self.factor, self.calls = 2, 0

    def _object(self, *args):
        raise LookupError(args)

    __getattr__ = __hash__ = __eq__ = __bool__ = __len__ = _object
    __self__ = __globals__ = __code__ = __wrapped__ = property(_object)

    def __call__(self, x):
        return x * self.factor * Settings.scale

    def __getitem__(self, index):
        return self.factor + index

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return None


PICKY, OTHER = Picky(), Picky()


@astfx.wrap
def scaled(x, by):
    return x * by.factor


@case
def called(x):
    return PICKY(x) + isinstance(PICKY, Settings) + PICKY[1]


@case
def made_and_entered(x):
    with Picky() as made:
        return made(x)


@case
def chosen(x):
    return (PICKY if x.sum() > 0 else OTHER)(x)


@case
def handed_to_a_wrapped_function(x):
    return scaled(x, PICKY)


@case
class OwnGetattribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("offset", torch.ones(4))

    def __getattribute__(self, name):
        return super().__getattribute__(name)

    def forward(self, x):
        return self.layer(x) + self.offset + hasattr(self, "missing") + getattr(self, "absent", 2)


@case
class Watched(OwnGetattribute):
    """The tracer has a class of this name too, which must not make the error look like its own."""


class FallsBack:
    @property
    def scale(self):
        return self.config.scale

    def __getattr__(self, name):
        if name == "scale":
            return 4
        raise AttributeError(name)


@case
def getattr_after_a_property_that_raises(x):
    return x * FallsBack().scale


@case.each
def test_agrees(model, calls, options):
    agree(model, *calls, **options)


def test_state_of_such_an_object():
    picky = Picky()

    def model(x):
        picky.calls += 1
        return x * picky.calls

    graph = astfx.symbolic_trace(model)
    assert picky.calls == 0
    assert [torch.equal(graph(POSITIVE), POSITIVE * count) for count in (1, 2)] == [True, True]
