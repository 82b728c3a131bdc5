import pytest
import torch

from tests.normalizing.programs import PROGRAMS
from tests.normalizing.support import Lowered, assert_same


@pytest.mark.parametrize("carries_may_grow", [False, True], ids=["fixed", "growing"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_normal_form_agrees_with_eager(name, carries_may_grow):
    build, calls = PROGRAMS[name]
    lowered, model = Lowered(build(), calls()[0], carries_may_grow=carries_may_grow), build()
    for own, given in zip(calls(), calls()):
        with torch.no_grad():
            assert_same((lowered(*given), given), (model(*own), own))
