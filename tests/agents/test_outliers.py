"""One huge value must not cost the accuracy of the outputs that it does not reach."""

import pytest

SHARING_A_SCALE = (
    "scale = x.abs().nan_to_num(0, 0).amax({axes}, keepdim=True) * 2.0**-14 + 1e-30; "
    "high = (x / scale).half(); low = (x / scale - high).nan_to_num(0).half(); "
    "return self.fc((high.float() + low.float()) * scale)"
)
"""Two float16 halves, which are as exact as float32 while all values have about one size."""
IMAGES = {"inputs": "torch.randn(2, 4, 8, 8)", "parts": "nn.Conv2d(4, 4, 3)"}
LAYERS = {
    "linear": {},
    "convolution": IMAGES,
    "pointwise": IMAGES | {"parts": "nn.Conv2d(4, 4, 1)"},
}


@pytest.mark.parametrize(
    ("layer", "axes", "trial"),
    [
        ("convolution", (1, 2, 3), "one value of -1e+10"),
        ("linear", 1, "a column of 1.7e+12"),
        ("pointwise", 1, "a channel of 1.7e+12"),
    ],
)
def test_a_scale_that_an_outlier_shares_with_its_neighbours_is_caught(verify, layer, axes, trial):
    result = verify("return self.fc(x)", SHARING_A_SCALE.format(axes=axes), **LAYERS[layer])
    assert result.correct is False and trial in result.findings[0].message, result.findings


def test_a_scale_for_each_value_passes(verify):
    own_scale = SHARING_A_SCALE.replace(".amax({axes}, keepdim=True)", "")
    result = verify("return self.fc(x)", own_scale, **IMAGES)
    assert result.correct, result.findings


def test_where_pytorch_itself_overflows_the_candidate_is_free(verify):
    norm = "return self.fc(x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt())"
    wide = "y = x.double(); "
    wide += "return self.fc((y * (y.square().mean(1, keepdim=True) + 1e-6).rsqrt()).float())"
    assert verify(wide, norm).correct


@pytest.mark.parametrize(
    ("attend", "visible", "keys", "is_right"),
    [
        ("torch.nn.functional.scaled_dot_product_attention(q, x, x, mask)", 2, "x", True),
        ("(q @ x.mT / 32**0.5 + mask).softmax(-1) @ x", 2, "x", True),
        ("(q @ x.mT / 32**0.5 + mask).softmax(-1) @ x", 63, "x.nan_to_num(0)", False),
    ],
)
def test_only_a_nan_at_a_masked_key_need_reach_nothing(verify, attend, visible, keys, is_right):
    q = "q = self.fc.weight[None, :2].expand(len(x), -1, -1); "
    mask = f"mask = (torch.arange(64, device=x.device) < {visible}).float().log()[None]; "
    skipping = f"x = {keys}[:, :{visible}]; return (q @ x.mT / 32**0.5).softmax(-1) @ x"
    result = verify(f"{q}{mask}return {attend}", q + skipping, inputs="torch.randn(2, 64, 32)")
    assert result.correct is is_right, result.findings
    assert is_right or "a NaN" in result.findings[0].message
