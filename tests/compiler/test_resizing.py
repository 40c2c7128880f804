"""Interpolation and adaptive pooling, at sizes that round and at run-time sizes."""

import pytest
import torch
from torch.nn import functional as F

from helpers import Function, assert_matches, kinds, planned, stitch
from stitch_runtime import StitchError

MODES = {
    1: ("nearest", "nearest-exact", "linear"),
    2: ("nearest", "nearest-exact", "bilinear", "bicubic"),
    3: ("nearest", "nearest-exact", "trilinear"),
}


def test_scale_factors_that_barely_change_a_size(check):
    """Where PyTorch's devices disagree, it runs the operator, so both get their own result."""

    def function(_, x):
        images = {1: x[:, :, 0, :, 0], 2: x[:, :, 0], 3: x}
        return {
            f"{mode} {factors}": F.interpolate(images[rank], scale_factor=factors, mode=mode)
            for rank, modes in MODES.items()
            for mode in modes
            for factors in ((1.25, 1.5, 1)[:rank], (2.2, 0.7, 1.5)[:rank])
        } | {"41": F.interpolate(images[1], scale_factor=41)}

    check(function, torch.randn(2, 1, 3, 3, 4), batches=(), whole=False)


def test_an_axis_that_keeps_its_size_is_copied_by_a_kernel():
    module = Function(lambda _, x: F.interpolate(x, scale_factor=(1.25, 1.5)))
    assert kinds(planned(module, torch.randn(2, 3, 3, 4))) == ["kernel"]


def test_run_time_sizes(tmp_path, device, strict):
    def function(_, x):
        image, length = x[:, None], x.shape[2]
        return {
            "pools": (F.adaptive_avg_pool1d(x, 3), *F.adaptive_max_pool1d(x, 4, True)),
            "images": (F.adaptive_avg_pool2d(image, (2, None)), F.adaptive_max_pool2d(image, 5)),
            "area": F.interpolate(x, scale_factor=0.5, mode="area"),
            "halved": (F.max_pool1d(x, 2), F.avg_pool1d(x, 2), x[..., 1:] * 2),
            "factors": [
                F.interpolate(x, scale_factor=factor, mode=mode)
                for mode in MODES[1]
                for factor in (0.5, 1.25, 2)
            ],
            "sizes": [F.interpolate(image, (4, 9), mode=mode) for mode in MODES[2]],
            "corners": F.interpolate(x, length + 3, mode="linear", align_corners=True),
        }

    axes = {("inputs[0]", 2): "length"}
    made = stitch(tmp_path, Function(function), torch.randn(2, 3, 10), axes=axes)
    assert set(kinds(made.plan)) == {"kernel"}
    original, drop_in = made.instances(device)
    for length in (2, 3, 4, 6, 7, 11, 33):
        x = torch.randn(1, 3, length, device=device)
        assert_matches(drop_in(x), original(x))


def test_a_size_that_python_rounds_otherwise_is_not_served(tmp_path, strict):
    module = Function(lambda _, x: F.interpolate(x, scale_factor=0.29))
    axes = {("inputs[0]", 2): "length"}
    original, drop_in = stitch(tmp_path, module, torch.randn(2, 3, 50), axes=axes).instances()
    assert_matches(drop_in(x := torch.randn(2, 3, 101)), original(x))
    with pytest.raises(StitchError, match="condition"):
        drop_in(torch.randn(2, 3, 100))  # 100 * 0.29 < 29
