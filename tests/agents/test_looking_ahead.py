"""`generate()` learns a step late that it should stop, and nothing can tell."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch.utils import _pytree as pytree

from helpers import Function
from stitch_agents import stitch, summary
from stitch_agents.serving.repeats import Repeat
from stitch_agents.serving.stand_ins import LateStop
from stitch_runtime import FallbackWarning

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 2, "pad_token_id": 0, "eos_token_id": 5}


class Witness:
    """A logits processor, a stopping criterion and a streamer, which notes all that it sees."""

    def __init__(self):
        self.seen = []

    def process(self, ids, scores):
        self.seen.append((ids, scores))
        return scores

    def stop(self, ids, _, **__):
        self.seen.append(ids)
        return torch.full([len(ids)], ids.shape[1] == 11, device=ids.device)

    def put(self, tokens):
        self.seen.append(tokens)

    def end(self):
        self.seen.append(-1)


def all_that_shows(model, seed, cache):
    torch.manual_seed(seed)
    witness, ids = Witness(), torch.tensor([[0, 7, 8, 9], [6, 7, 3, 4]], device=DEVICE)
    made = model.generate(
        ids,
        attention_mask=(ids > 0).long(),
        do_sample=True,
        max_new_tokens=12,
        logits_processor=[witness.process],
        stopping_criteria=[witness.stop],
        streamer=witness if seed % 2 else None,
        return_dict_in_generate=True,
        output_scores=True,
        cache_implementation=cache,
        disable_compile=True,
    )
    (layer,) = next(value for value in made.values() if isinstance(value, hf.Cache)).layers
    kept = (layer.keys.view(-1), layer.values, layer.get_seq_length())
    return made.sequences, made.scores, kept, witness.seen, torch.rand(3, device=DEVICE)


@pytest.mark.parametrize("cache", [None, "static"])
def test_an_early_stop_leaves_all_as_eager_does(cache, scripted_programs, monkeypatch):
    torch.manual_seed(0)
    eager = hf.LlamaForCausalLM(hf.LlamaConfig(**CONFIG)).eval().to(DEVICE)
    model, waits, settle = stitch(copy.deepcopy(eager)), [], LateStop.settle
    monkeypatch.setattr(LateStop, "settle", lambda stop: settle(waits.append(1) or stop))
    tokens = 0
    for seed in range(1, 7):  # the first has a streamer, which the rehearsal must leave alone
        got, want = (pytree.tree_leaves(all_that_shows(m, seed, cache)) for m in (model, eager))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
        tokens += want[0].shape[1] - 4
    assert summary(model).cuda_calls == summary(model).calls == tokens
    assert len(waits) > tokens - 6  # each step but the prefills, and some that were dropped


def test_a_streamers_change_counts_at_once_and_a_rehearsal_draws_nothing(scripted_programs):
    eager = hf.LlamaForCausalLM(hf.LlamaConfig(**CONFIG)).eval().to(DEVICE)
    eager.model.norm.register_forward_hook(lambda _, __, y: y + torch.randn_like(y))

    def scores(model):
        def put(_):
            model.lm_head.weight.data.neg_()

        torch.manual_seed(0)
        ids, streamer = torch.tensor([[6, 7, 3]], device=DEVICE), SimpleNamespace(put=put, end=list)
        call = {"output_logits": True, "return_dict_in_generate": True, "streamer": streamer}
        return model.generate(ids, min_new_tokens=4, max_new_tokens=4, **call).logits

    model = stitch(copy.deepcopy(eager))
    torch.testing.assert_close(scores(model), scores(eager), rtol=1e-4, atol=1e-5)
    assert summary(model).cuda_calls == 4


def test_repeated_steps_leave_all_as_eager_does(scripted_programs, monkeypatch):
    """They end where a window fills, at a buffer's end, at a comparison, and on an early stop."""
    torch.manual_seed(0)
    config = hf.MistralConfig(**CONFIG, num_key_value_heads=2, sliding_window=30)
    eager = hf.MistralForCausalLM(config).eval().to(DEVICE)
    model, repeats, run = stitch(copy.deepcopy(eager)), [], Repeat.run
    monkeypatch.setattr(Repeat, "run", lambda *given: repeats.append(1) or run(*given))
    monkeypatch.setattr("stitch_agents.serving.buffers.GRANULE", 16)
    ids = torch.tensor([[0, 7, 8], [6, 7, 3]], device=DEVICE)

    def outcome(model, least, **more):
        torch.manual_seed(least)
        call = {"output_scores": True, "return_dict_in_generate": True, "do_sample": True} | more
        made = model.generate(
            ids, attention_mask=(ids > 0).long(), min_new_tokens=least, max_new_tokens=31, **call
        )
        (layer,) = next(value for value in made.values() if isinstance(value, hf.Cache)).layers
        kept = (layer.keys, layer.values, layer.get_seq_length())
        assert layer.keys.is_contiguous() or layer.keys.shape[2] == 29  # a full window is a slice
        return made.sequences, made.scores, kept, torch.rand(3, device=DEVICE)

    def meddling(model):
        """So the model's own guards cannot be skipped."""

        def process(ids, scores):
            model.model.norm.variance_epsilon = 1e-6 if ids.shape[1] < 9 else 1.0
            return scores

        return outcome(model, 9, logits_processor=[process], eos_token_id=[*range(1, 16)])

    for least in (31, 1, 2, 3):
        got, want = (outcome(each, least, eos_token_id=[4, 5]) for each in (model, eager))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert len(repeats) > summary(model).calls // 2
    torch.testing.assert_close(meddling(model), meddling(eager), rtol=1e-4, atol=1e-5)


def test_a_forward_that_calls_generate_has_its_decoder_served(scripted_programs):
    decoder = hf.LlamaForCausalLM(hf.LlamaConfig(**CONFIG)).eval().to(DEVICE)
    model = Function(lambda self, ids: self.lm.generate(ids, max_new_tokens=1), lm=decoder)
    expected = model(ids := torch.tensor([[6, 7, 3]], device=DEVICE))
    assert torch.equal(stitch(model)(ids), expected)
    assert summary(model).cuda_calls == summary(model).calls == 1


def test_hidden_states_are_served_once_the_library_has_set_up_its_hooks(
    scripted_programs, monkeypatch
):
    monkeypatch.setattr("stitch_runtime.dropin.strict", lambda: False)
    eager = hf.LlamaModel(hf.LlamaConfig(**CONFIG, use_cache=False)).eval().to(DEVICE)
    model, ids = stitch(copy.deepcopy(eager)), torch.tensor([[6, 7, 3]], device=DEVICE)
    with pytest.warns(FallbackWarning):
        model(ids, output_hidden_states=True)
    for wanted in (True, False, True):
        got, want = (each(ids, output_hidden_states=wanted).to_tuple() for each in (model, eager))
        torch.testing.assert_close(got, want)
    assert summary(model).cuda_calls == 3
