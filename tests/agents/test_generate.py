"""`generate()` on tiny models of transformers, after `stitch(model)`."""

import copy
from functools import partial

import pytest
import torch
import transformers as hf
from torch.profiler import ProfilerActivity, profile

from stitch_agents import stitch, summary

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Weights this large make each token depend on those before it.
DECODER = TOKENS | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
WHISPER = {"num_mel_bins": 8, "d_model": 32, "max_source_positions": 10, "init_std": 0.3}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}

MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | {"num_hidden_layers": 2})),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8)),
    "gemma3": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(**DECODER, head_dim=8, sliding_window=4, tie_word_embeddings=False)
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**TOKENS, n_embd=32, n_layer=1, n_head=4, initializer_range=0.3)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**TOKENS, **T5, decoder_start_token_id=0)
    ),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(**TOKENS, **WHISPER, decoder_start_token_id=1, begin_suppress_tokens=None)
    ),
}
SIX_TOKENS = {"max_new_tokens": 6, "min_new_tokens": 6}
SIX_TOKENS |= {"return_dict_in_generate": True, "output_logits": True}
assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)


@pytest.fixture(autouse=True)
def one_comparison(monkeypatch):
    """A later one with eager PyTorch would show in the profile."""
    monkeypatch.setattr("stitch_agents.serving.backend.RECHECK_FACTOR", 1000)


def models(name, out):
    eager = MODELS[name]().eval().to(DEVICE)
    return eager, stitch(copy.deepcopy(eager), out=out)


def prompts(batch, length):
    """The first of several is padded on the left."""
    ids = torch.randint(3, 64, (batch, length), device=DEVICE)
    mask = torch.ones_like(ids)
    mask[0, :2] = batch == 1
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_same_tokens(eager, model, **call):
    def generate(which, **more):
        torch.manual_seed(1)
        made = which.generate(**SIX_TOKENS | call | more)
        return made["sequences"], made["logits"]

    expected = generate(eager, disable_compile=True)
    assert_close(generate(model), expected)
    with profile(activities=[ProfilerActivity.CPU]) as recorded:  # now that nothing is traced
        assert_close(generate(model), expected)
    words = ("mm", "mm_fallback", "matmul", "linear", "attention", "convolution")
    assert not any(event.name.endswith(words) for event in recorded.events())
    assert summary(model).cuda_calls == summary(model).calls


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "gpt2", "mixtral", "t5", "whisper"])
def test_greedy_tokens_are_eagers_with_no_matmul_in_pytorch(name, served, tmp_path):
    eager, model = models(name, tmp_path)
    audio = {"input_features": torch.randn(3, 8, 20, device=DEVICE)}
    assert_same_tokens(eager, model, **audio if name == "whisper" else prompts(3, 6))


def test_two_programs_serve_other_batches_and_lengths_sampling_and_beams(served, tmp_path):
    eager, model = models("llama", tmp_path)
    assert_same_tokens(eager, model, **prompts(2, 4))  # as many as it has heads, of either kind
    assert_same_tokens(eager, model, **prompts(5, 19), do_sample=True, top_k=8)
    assert_same_tokens(eager, model, **prompts(3, 7), num_beams=3)
    assert len([*tmp_path.glob("*.cu")]) == 2


def test_a_static_cache_of_any_length_and_a_single_prompt(served, tmp_path):
    eager, model = models("llama", tmp_path)
    for length in (5, 12, 30):
        assert_same_tokens(eager, model, **prompts(1, length), cache_implementation="static")
    # The cache's length is an integer in prefill, and is left open once it has changed.
    assert len([*tmp_path.glob("*.cu")]) == 3
