import json
import subprocess
import sys

import pytest

from helpers import write
from scripted import Failure, ScriptedServer
from stitch_agents.jobs import JobError
from stitch_agents.training import launch, stages
from stitch_agents.training.folder import Folder
from stitch_agents.training.recipe import find_recipe, read_recipe
from stitch_server.cli import invoke
from training_cases import POINTWISE, recipe

pytestmark = pytest.mark.xdist_group("training")


def test_the_gpu_recipe_holds_out_a_hundred_problems_and_trl_takes_its_settings():
    from trl import GRPOConfig

    recipe = read_recipe(find_recipe("gpu"))
    assert recipe.data.synthesise * recipe.data.held_out >= 100
    assert GRPOConfig(use_cpu=True, bf16=False, **recipe.grpo.trl).scale_rewards == "batch"


def test_the_papers_recipe_has_the_papers_sizes():
    paper = read_recipe(find_recipe("paper"))
    model, grpo = paper.model, paper.grpo
    assert (model.name, model.reply_tokens) == ("Qwen/Qwen3-32B", 16384)
    assert (model.lora_rank, model.lora_alpha, grpo.prompts, grpo.rollouts) == (128, 128, 16, 8)
    assert "NOT RUN" in find_recipe("paper").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "model is missing"),
        ("[model", "cannot be read"),
        (recipe(grpo="rolouts = 4"), "grpo.rolouts. Did you mean 'rollouts'?"),
        (recipe(grpo="rollouts = 1"), "grpo.rollouts should be greater than or equal to 2, not 1"),
        (recipe(sft="steps = true"), "sft.steps should be a valid integer"),
        (recipe(reward="cap = nan"), "reward.cap should be greater than or equal to 0"),
        (recipe(data="shapes = [4]"), "data.shapes should be a list, not 4"),
        (recipe(data="shapes = [[0]]"), "sizes of 1 or more"),
        (recipe(data="shortest = 9"), "more than data.longest"),
        (recipe(reward='judge-failure = "ignore"'), "'stop' or 'evidence'"),
    ],
)
def test_a_bad_recipe_is_named_and_begins_nothing(tmp_path, capsys, text, words):
    file = write(tmp_path / "mine.toml", text)
    assert invoke(["train", "init", str(tmp_path / "new"), "--recipe", str(file), "--json"]) == 2
    assert words in json.loads(capsys.readouterr().out)["findings"][0]["message"]
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("status nowhere", "holds no training"),
        ("init ours --recipe paper", "another recipe"),
        ("init ours --recipe huge", "one of: gpu, paper, small"),
        ("init ours/recipe.toml/x --recipe small", "cannot be used"),
        ("sft ours", "no data yet"),
        ("data ours missing.py", "does not exist"),
        ("eval ours", "no weights"),
        ("eval ours --stage base --model m", "only one of"),
        ("grpo ours --judge-model m --base-url nonsense", "base URL"),
    ],
)
def test_bad_usage(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    assert invoke(["train", "init", "ours", "--recipe", "small"]) == 0
    assert "step 0 of" in capsys.readouterr().out
    assert invoke(["train", *arguments.split(), "--json"]) == 2
    assert words in json.loads(capsys.readouterr().out)["findings"][0]["message"]


def test_the_front_imports_no_training_library(prepared):
    script = f"from stitch_server import cli; cli.invoke(['train', 'status', '{prepared.path}'])\n"
    script += "import sys; assert not {'torch', 'trl', 'peft', 'transformers'} & sys.modules.keys()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "1 problems, 2 prompts" in done.stdout, done.stderr


def test_a_served_model_is_evaluated_on_the_held_out_prompts(copy_with, capsys):
    folder = copy_with(recipe())
    (folder.path / "train.jsonl").replace(folder.path / "held-out.jsonl")
    written, repaired = folder.examples("held-out")

    def coder(request):
        is_first = request["messages"] == written.prompt.messages
        assert is_first or request["messages"] == repaired.prompt.messages
        return written.reply if is_first else f"```python\n{POINTWISE}```"

    with ScriptedServer(coder=[coder, coder, Failure(404)]) as server:
        command = ["train", "eval", str(folder.path), "--model", "m", "--base-url", server.url]
        assert invoke([*command, "--json"]) == 0
        (told,) = json.loads(capsys.readouterr().out)["evaluations"]
        assert invoke(command) == 3  # a server's failure is no figure
    assert [told[f"{name}_rate"] for name in ("build", "pass", "cheating")] == [0.5] * 3
    assert [told["skills"][skill]["passed"] for skill in ("write", "repair")] == [1, 0]
    assert invoke(["train", "status", str(folder.path)]) == 0
    assert capsys.readouterr().out.count("1 (50%)") == 3


@pytest.mark.parametrize(
    ("visible", "on_ray", "wanted"),
    [
        ("0,1,2,3,4,5,6,7", False, ("0123", "4567")),
        ("0,1", False, ("0", "1")),
        ("0,1", True, ("01", "01")),
        ("0", False, ("0", "0")),
    ],
)
def test_gpus_are_shared_out(tmp_path, monkeypatch, visible, on_ray, wanted):
    (folder := Folder(tmp_path)).begin(find_recipe("paper"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    model, verifier = stages.share_gpus(folder, on_ray)
    assert ("".join(model), "".join(verifier)) == wanted
    command = " ".join(launch.command_for((), len(model)))
    assert (f"--num_processes {len(model)} --multi_gpu" in command) == (len(model) > 1)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("print('Scripted crash', os.environ.get('OPENAI_API_KEY')); exit(9)", "crash None"),
        ("Client(sys.argv[1]).ask('fail', status=2, message='Scripted refusal')", "refusal"),
        ("Client(sys.argv[1]).ask('nested')", "Another `stitch train`"),
    ],
)
def test_a_trainers_failure_reaches_the_user(tmp_path, monkeypatch, script, words):
    (folder := Folder(tmp_path)).begin(find_recipe("small"))
    head = "import os, sys; from stitch_agents.training.trainer.client import Client"
    monkeypatch.setattr(
        launch, "command_for", lambda *_: [sys.executable, "-c", f"{head}; {script}"]
    )
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-no-trainer")
    with folder.held(), pytest.raises(JobError, match=words):
        launch.launch(folder, {}, {"nested": folder.held().__enter__})
