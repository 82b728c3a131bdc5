"""The comparison that the other tests and the coverage run rest on does notice differences."""

from types import SimpleNamespace

import pytest
import torch

from astfx.verification.values import Criteria, difference

X = torch.tensor([1.0, 2.0])


@pytest.mark.parametrize(
    "result, expected",
    [
        (X + 0.01, X),
        (X * 2e-9, X * 1e-9),
        (X[None], X),
        (X.double(), X),
        (X, X * torch.nan),
        ([X], [X, X]),
        ([SimpleNamespace(keys=-X)], [SimpleNamespace(keys=X)]),
    ],
)
@pytest.mark.parametrize("types", [True, False])
def test_tensors_that_differ(result, expected, types):
    assert difference(result, expected, Criteria(results_only=not types))
    assert not difference(expected, expected, Criteria(results_only=not types))


@pytest.mark.parametrize("result, expected", [([X], (X,)), ({"a": X}, {"b": X}), ((X, 1), (X, 2))])
def test_containers_and_plain_values_count_only_with_types(result, expected):
    assert difference(result, expected)
    assert not difference(result, expected, Criteria(results_only=True))
