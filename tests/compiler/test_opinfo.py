"""Operators on the samples of PyTorch's own OpInfo database, many to a program, on the host."""

import math

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from helpers import assert_matches, stitch

SAMPLES = 4
FAMILIES = {
    "unary": """abs acos asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor frac isfinite isinf
        isnan lgamma log log10 log1p logit nan_to_num neg reciprocal round rsqrt sign sin sinc
        sqrt square tan trunc""",
    "binary": """add atan2 clamp copysign div eq floor_divide fmax fmod ge hypot lerp logaddexp
        logical_and lt maximum mul pow remainder rsub sub where xlogy addcmul masked_fill""",
    "integers": """add bitwise_and bitwise_left_shift bitwise_not bitwise_right_shift bitwise_xor
        cumsum div floor_divide fmod matmul pow remainder sum argmax max""",
    "activations": """nn.celu nn.elu nn.gelu nn.glu nn.hardshrink nn.hardsigmoid nn.hardswish
        nn.hardtanh nn.leaky_relu nn.logsigmoid nn.mish nn.prelu nn.relu6 nn.selu nn.silu
        nn.softmin nn.softplus nn.softshrink nn.threshold log_softmax softmax""",
    "reductions": """all amax aminmax any argmax argmin count_nonzero linalg.vector_norm logsumexp
        max mean min nansum prod std sum var_mean trace cdist""",
    "scans and norms": """cummax cummin cumprod cumsum logcumsumexp diff nn.batch_norm nn.group_norm
        nn.instance_norm nn.layer_norm nn.local_response_norm nn.normalize nn.rms_norm""",
    "views": """broadcast_to cat chunk diag diag_embed diagonal expand flatten flip movedim
        permute repeat roll rot90 select_scatter slice_scatter split squeeze stack tile tril triu
        unbind unflatten unfold nn.channel_shuffle nn.pixel_shuffle nn.pixel_unshuffle""",
    "indexing": """gather index_add index_copy index_fill index_put index_select scatter scatter_add
        take take_along_dim nn.embedding""",
    "products": """addmm addmv baddbmm bmm dot einsum inner kron matmul mv outer tensordot
        nn.bilinear nn.linear nn.scaled_dot_product_attention""",
    "convolutions": """nn.conv1d nn.conv2d nn.conv3d nn.conv_transpose1d nn.conv_transpose2d
        nn.conv_transpose3d nn.unfold""",
    "pooling": """nn.adaptive_avg_pool1d nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d
        nn.adaptive_max_pool1d nn.adaptive_max_pool2d nn.adaptive_max_pool3d nn.avg_pool1d
        nn.avg_pool2d nn.avg_pool3d nn.max_pool1d nn.max_pool2d nn.max_pool3d""",
    "resampling": "nn.interpolate nn.pad",
    "losses": """nn.binary_cross_entropy nn.binary_cross_entropy_with_logits
        nn.cosine_embedding_loss
        nn.cross_entropy nn.hinge_embedding_loss nn.huber_loss nn.kl_div nn.l1_loss
        nn.margin_ranking_loss nn.mse_loss nn.nll_loss nn.pairwise_distance nn.poisson_nll_loss
        nn.smooth_l1_loss nn.soft_margin_loss nn.triplet_margin_loss""",
}


class Calls(nn.Module):
    def __init__(self, calls):
        super().__init__()

        def run(tensors):
            for name, (op, slots) in calls.items():
                args, kwargs = pytree.tree_map_only(Slot, lambda s: tensors[s.position], slots)
                yield name, op(*args, **kwargs)

        self.run = run

    def forward(self, _batch, tensors):
        return dict(self.run(tensors))


class Slot:
    def __init__(self, tensors, tensor):
        self.position = len(tensors)
        tensors.append(tensor.detach().clone())


def is_ordinary(info, sample):
    """Leaves out empty tensors, dropout, writes to arguments, and the forms that fall back."""
    if info.name == "scatter" and "reduce" in sample.kwargs:
        return False
    if info.name == "cdist" and sample.args[1] not in (1, 2, math.inf):
        return False
    if sample.kwargs.get("dropout_p") or sample.kwargs.get("max_norm") is not None:
        return False
    given = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    given = [leaf for leaf in given if torch.is_tensor(leaf)]
    if info.name == "index_put" and any(tensor.dtype == torch.bool for tensor in given):
        return False
    before = [tensor.clone() for tensor in given]
    results = pytree.tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
    is_pure = all(a.equal(b) or a.isnan().any() for a, b in zip(before, given, strict=True))
    return is_pure and all(0 < tensor.numel() < 50_000 for tensor in (*given, *results))


def chosen(family):
    """Calls spread evenly over each operator's samples, and the tensors that they take."""
    with torch.backends.__allow_nonbracketed_mutation():  # or it freezes the flags for later tests
        from torch.testing._internal.common_methods_invocations import op_db

    dtype = torch.int32 if family == "integers" else torch.float32
    calls, tensors = {}, []
    for name in FAMILIES[family].replace("nn.", "nn.functional.").split():
        infos = [info for info in op_db if info.name == name and dtype in info.dtypes]
        assert infos, name
        for info in infos:
            # The database's attention seeds PyTorch for its dropout, which a forward may not do.
            op = (
                torch.nn.functional.scaled_dot_product_attention if "attention" in name else info.op
            )
            samples = list(info.sample_inputs("cpu", dtype))
            spread = samples[:: -(len(samples) // (2 * SAMPLES) or 1)]
            ordinary = [sample for sample in spread if is_ordinary(info, sample)]
            for number, sample in enumerate(ordinary[:: -(-len(ordinary) // SAMPLES) or 1]):
                parts = ((sample.input, *sample.args), sample.kwargs)
                slots = pytree.tree_map_only(torch.Tensor, lambda t: Slot(tensors, t), parts)
                calls[f"{name} {info.variant_test_name} {number}"] = (op, slots)
    return calls, tensors


@pytest.mark.xdist_group("opinfo")  # the database takes seconds to import
@pytest.mark.parametrize("family", FAMILIES)
def test_samples(tmp_path, strict, family):
    calls, tensors = chosen(family)
    module, batch = Calls(calls), torch.zeros(1009)
    made = stitch(tmp_path, module, batch, tensors)
    left = [
        (s.node.call["operator"], s.node.reason) for s in made.plan.steps if s.kind == "fallback"
    ]
    original, drop_in = made.instances()
    assert_matches(drop_in(batch, tensors), original(batch, tensors), 1e-4)
    assert not left, set(left)
