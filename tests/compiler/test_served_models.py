"""Small copies of models that people serve are captured and lowered whole, at batch 1 too."""

import pytest
import torch
import transformers
from torch.nn import functional as F

from helpers import Function, assert_matches, kinds, planned, stitch
from stitch_compiler.errors import CaptureError

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


def llama():
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, use_cache=False)
    return Function(lambda m, x: m.net(x).logits, net=transformers.LlamaForCausalLM(config))


def test_a_llama_at_batch_1_serves_every_batch():
    made = planned(llama().bfloat16(), torch.randint(32, (1, 8)))
    assert "fallback" not in kinds(made)
    assert made.assumptions.limits["batch"][0] <= 1 and made.assumptions.conditions == []


def test_bert_with_a_padding_mask():
    net = transformers.BertModel(transformers.BertConfig(**SIZES)).bfloat16()
    module = Function(lambda m, x, mask: m.net(x, mask).last_hidden_state, net=net)
    made = planned(module, torch.randint(32, (1, 8)), (torch.arange(8) < 6).long()[None])
    assert "fallback" not in kinds(made)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * 2 if len(x) == 1 else x + 1,
        lambda _, x: x.squeeze() + 1,
        lambda _, x: x[1:].sum(0) + x,
        lambda _, x: x.expand(2, 5) + 1 if len(x) < 2 else x + 1,
    ],
)
def test_a_forward_that_does_something_else_at_batch_1_is_compiled_for_that(function):
    assert ("inputs[0]", 0) not in planned(Function(function), torch.randn(1, 5)).captured.axes


def test_such_a_size_cannot_be_asked_to_vary():
    module = Function(lambda _, x: x.squeeze() + 1)
    with pytest.raises(CaptureError, match="does something else where a size"):
        planned(module, torch.randn(3, 1), axes={("inputs[0]", 1): "length"})


def test_attention_for_one_query_keeps_its_scores_in_float32(tmp_path, device, strict):
    """In float16 these two scores are equal."""
    module = Function(lambda _, q, k, v: F.scaled_dot_product_attention(q, k, v, scale=1.0))
    q, k, v = torch.ones(1, 2, 1, 16), torch.full((1, 2, 8, 16), 256.0), torch.zeros(1, 2, 8, 16)
    k[:, :, 0, 0], v[:, :, 0] = 257, 1
    _, drop_in = stitch(tmp_path, module, q.half(), k.half(), v.half()).instances(device)
    given = [x.half().to(device) for x in (q, k, v)]
    assert_matches(drop_in(*given).cpu(), module(q, k, v).half())


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, at, new: cache.index_copy_(1, at, new),
        lambda cache, at, new: cache.__setitem__((slice(None), at), new),
    ],
)
def test_a_decode_step_has_the_batch_size_of_its_cache(write):
    def function(m, x, at):
        write(m.cache, at, x)
        return m.cache.sum(1)

    module = Function(function)
    module.register_buffer("cache", torch.zeros(1, 8, 4))
    assert planned(module, torch.randn(1, 1, 4), torch.tensor([3])).graph.sizes == []
