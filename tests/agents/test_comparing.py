import math

import pytest
import torch
from torch.utils import _pytree as pytree

from stitch_agents.verifier import compare, regions
from stitch_agents.verifier.observation import outputs_of


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_many_tensors_at_once_are_measured_as_each_alone(dtype, device):
    compared = []
    for scale in (1, 1e-30, 1e30, 0):
        for place, value in ((0, 0.5), (0, math.nan), (1, math.inf), (2, math.nan), (2, -math.inf)):
            truth = torch.randn(5, 3, 7, dtype=torch.float64, device=device).mT * scale
            each = ((truth * 1.001).to(dtype).contiguous(), truth, truth.to(dtype, copy=True))
            each[place][3, 4, 1] = value * scale
            compared.append(each)
    found = compare.measure_each(compared)
    assert sum(distance.is_overflowed for distance in found) == 8
    for distance, each in zip(found, compared, strict=True):
        (alone,) = compare._measure(*(tensor[None] for tensor in each), spreads=False)
        assert (distance.error, distance.peak) == pytest.approx((alone.error, alone.peak), rel=1e-9)
        assert distance.position == alone.position


def test_the_first_changed_tensor_is_named_and_a_nan_is_no_change():
    before = {"a": torch.tensor([1, math.nan]), "b": torch.ones(2), "c": torch.ones(2)}
    assert compare.first_changed(before, before) is None
    for other in (torch.tensor([1.0, 2]), torch.ones(1), torch.ones(2).double()):
        assert compare.first_changed(before | {"c": other}, before) == "c"
    assert compare.first_changed({"a": before["a"], "c": torch.zeros(2)}, before) == "b"


def test_a_steps_region_reaches_back_to_what_it_reads_and_no_further():
    names = ("x", "qkv", "rope", "rope:view", "scores", "keys", "keys@transposed", "shaped")
    bases = (0, 1, 2, 2, 4, 5, 6, 7)
    tensors = [(name, "bfloat16", base) for name, base in zip(names, bases, strict=True)]
    follows = {"qkv": "x", "rope": "qkv", "scores": "rope", "keys": "rope", "shaped": "scores"}
    nearest = {name: frozenset([given]) for name, given in follows.items()}
    uses = [([0], [1]), ([1], [2]), ([3], [4]), ([0], [5]), ([5], [6]), ([], [7])]
    assert regions.recomputed(nearest, tensors, uses) == {"keys": {"qkv", "rope"}}


def test_a_result_type_that_is_registered_without_keys_has_its_parts_named():
    """As those of diffusers are."""

    class Output(dict):
        pass

    pytree.register_pytree_node(Output, lambda out: ([*out.values()], [*out]), lambda *_: None)
    x = torch.ones(1)
    assert outputs_of((Output(sample=x, more=[2]),)) == {
        "output[0]['sample']": x,
        "output[0]['more'][0]": 2,
    }
