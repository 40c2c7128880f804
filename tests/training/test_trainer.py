"""The trainer's own workings, on a tiny model with random weights."""

import copy
import json
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file

from helpers import edit
from stitch_agents.jobs import JobError
from stitch_agents.training import stages
from stitch_agents.training.folder import read_lines, write_lines
from stitch_agents.training.pipeline import Pipeline
from stitch_server.cli import invoke
from training_cases import MODEL, recipe

pytestmark = pytest.mark.xdist_group("training")


def tiny_model(kind="llama", vocab_size=50, **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=vocab_size, **sizes, **heads, **more)
    return AutoModelForCausalLM.from_config(config)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from transformers import AutoTokenizer

    path = tmp_path_factory.mktemp("tiny")
    words = ["const int64_t float void step the and"]
    tokenizer = AutoTokenizer.from_pretrained(MODEL).train_new_from_iterator(words, 300)
    tokenizer.save_pretrained(path)
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(path)
    return path


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_shared_prefixes_and_windows_change_no_result(kind):
    from peft import LoraConfig, get_peft_model
    from trl.trainer.utils import add_fused_lm_head

    from stitch_agents.training.trainer.prefixes import share_prefixes
    from stitch_agents.training.trainer.windows import score_replies_only

    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    plain = get_peft_model(tiny_model(kind), lora)
    packed = copy.deepcopy(plain)
    share_prefixes(packed.get_base_model())
    score_replies_only(packed)
    ids = torch.tensor([[0, 0, 5, 6, 7, 8], [5, 6, 7, 9, 3, 4], [0, 0, 5, 6, 7, 8], [0, *[9] * 5]])
    given = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    labels = ids.masked_fill(torch.arange(6) < torch.tensor([[3], [4], [5], [3]]), -100)
    seen, lengths = [], []
    for model in (plain, packed):
        add_fused_lm_head(model.get_base_model())
        model.get_input_embeddings().register_forward_hook(lambda *a: lengths.append(a[2].numel()))
        loss = model(**given, labels=labels, fused_lm_head=True).log_probs.sum(1)
        loss.square().sum().backward()
        gradients = [p.grad for p in model.parameters() if p.requires_grad]
        seen.append((loss, gradients, model.generate(**given, max_new_tokens=4, do_sample=False)))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-3)
    assert (lengths[0], lengths[len(lengths) // 2]) == (24 * 16, 12 * 16)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("sampled", [False, True])
def test_the_graphs_decoding_gives_the_tokens_of_generate(kind, sampled):
    from peft import LoraConfig, get_peft_model

    from stitch_agents.training.trainer.decoding import decode_in_a_graph

    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain = get_peft_model(tiny_model(kind), lora).to(device)
    decode_in_a_graph(graphed := copy.deepcopy(plain))
    ids = torch.tensor([[0, 0, 5, 6], [5, 6, 7, 9], [0, 0, 5, 6], [0, 9, 9, 9]], device=device)
    given = {"input_ids": ids, "attention_mask": (ids > 0).long(), "max_new_tokens": 30}
    given |= {"do_sample": sampled, "eos_token_id": [*range(1, 5)], "pad_token_id": 0}
    replies = []
    for model in (plain, graphed):
        torch.manual_seed(0)
        replies.append(model.generate(**given).tolist())
    assert replies[0] == replies[1] and "generate" in vars(graphed)
    assert len({row.count(0) for row in replies[0]}) > 1


def test_a_sliding_window_cannot_share_prefixes():
    from stitch_agents.training.trainer.prefixes import share_prefixes

    with pytest.raises(JobError, match="full attention"):
        share_prefixes(tiny_model("mistral", sliding_window=4))


@pytest.fixture
def tiny_folder(copy_with, tiny, in_process):
    """Its prompts and replies are cut short, since this model has a token for each letter."""

    def make(grpo="", sft=""):
        sft = f"steps = 2\nprompts = 2\n{sft}"
        grpo = f"steps = 3\nprompts = 1\nrollouts = 4\nlearning-rate = 0.01\n{grpo}"
        folder = copy_with(recipe(tiny, model_="reply-tokens = 4", sft=sft, grpo=grpo))
        for path in folder.path.glob("*.jsonl"):
            cut = {"system": "Write.", "reply": "Code."}
            write_lines(path, [e | cut | {"user": e["user"][-20:]} for e in read_lines(path)])
        return folder

    return make


def test_a_stopped_stage_goes_on_as_if_it_had_not_stopped(tiny_folder, monkeypatch):
    def scripted(_, replies):
        return [sum(text.encode()) % 7 for _, text, _ in replies]

    def trained(name, stops):
        folder = tiny_folder("beta = 0.1")
        path = folder.path.rename(folder.path.with_name(name))

        def progress(line):
            if stops and line.startswith("grpo step 1 "):
                training.stop()

        with Pipeline(path, progress) as pipeline:
            pipeline.training("sft").run()
            training = pipeline.training("grpo")
            if stops:
                with pytest.raises(JobError, match="Stopped at step 2 of 3"):
                    training.run()
            pipeline.training("grpo").run()
        assert [metrics["step"] for metrics in pipeline.folder.metrics("grpo")] == [1, 2, 3]
        return load_file(pipeline.folder.adapter("grpo") / "adapter_model.safetensors")

    monkeypatch.setattr(stages.Training, "_reward", scripted)
    torch.testing.assert_close(trained("stopped", True), trained("whole", False))


def test_one_command_trains_and_evaluates_and_another_merges(tiny_folder, tiny, capsys):
    from stitch_agents.training.trainer.weights import load

    def told(*arguments):
        status = invoke(["train", *map(str, arguments), "--json"])
        printed = json.loads(capsys.readouterr().out.splitlines()[-1])
        return status, printed, {finding["code"] for finding in printed["findings"]}

    folder = tiny_folder()
    assert "warm start is at step 0" in told("grpo", folder.path)[1]["findings"][0]["message"]
    status, printed, codes = told("run", folder.path)
    assert status == 0 and "no-signal" in codes
    assert {step["frac_reward_zero_std"] for step in folder.metrics("grpo")} == {1}
    assert ("speed-up-fixed" in codes) == (printed["device"] == "host")
    rates = [(e["name"], e["samples"], e["passed"]) for e in printed["evaluations"]]
    assert rates == [("base", 4, 0), ("sft", 4, 0), ("grpo", 4, 0)]
    assert len(ElementTree.parse(printed["curves"]).findall(".//{*}polyline")) == 4
    assert told("run", folder.path)[1]["stages"] == printed["stages"]
    assert "would leak" in told("data", folder.path)[1]["findings"][0]["message"]

    merged = folder.path.with_name("merged")
    assert [told("merge", folder.path, merged)[0] for _ in range(2)] == [0, 2]
    ids = torch.arange(20, 30)[None]
    ours, adapted, base = (
        load(str(name), folder.recipe.model)[0](ids).logits
        for name in (merged, folder.adapter("grpo"), tiny)
    )
    assert torch.allclose(ours, adapted, atol=1e-4) and not torch.allclose(ours, base, atol=1e-4)
    assert told("eval", folder.path, "--weights", merged)[1]["evaluations"][-1]["samples"] == 4


@pytest.mark.parametrize(
    ("sft", "words"),
    [("micro-batch = 3", "cannot be shared out"), ("trl = { no_such = 1 }", "no_such")],
)
def test_settings_that_only_the_trainer_can_judge(tiny_folder, sft, words):
    path = tiny_folder(sft=sft).path
    with Pipeline(path) as pipeline, pytest.raises(JobError, match=words):
        pipeline.training("sft").run()


def test_a_small_gpu_samples_in_parts_and_a_smaller_one_is_refused(tiny_folder, monkeypatch):
    from stitch_agents.training.trainer import learning, memory

    def scripted(_, replies):
        counts.append(len(replies))
        return [0.0] * len(replies)

    folder, counts = tiny_folder(), []
    edit(folder.recipe_file, "steps = 3\nprompts = 1", "steps = 1\nprompts = 4")
    monkeypatch.setattr(stages.Training, "_reward", scripted)
    monkeypatch.setattr(memory.Footprint, "peak", lambda _, sampled: 100 + sampled)
    with Pipeline(folder.path) as pipeline:
        monkeypatch.setattr(learning, "_gpu_bytes", lambda: 103)
        with pytest.raises(JobError, match="grpo needs about"):
            learning.fit(pipeline.folder, None, ranks=1)
        monkeypatch.setattr(learning, "_gpu_bytes", lambda: 110 / memory.HEADROOM)
        for stage in ("sft", "grpo"):
            pipeline.training(stage).run()
    assert counts == [8, 8] and len(pipeline.folder.metrics("grpo")) == 1
