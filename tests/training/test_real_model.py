"""Real steps of both stages on a real model, with real builds behind the reward."""

import pytest
import torch
from safetensors.torch import load_file

from stitch_agents.training.folder import read_lines
from stitch_server.cli import invoke
from training_cases import recipe

pytestmark = pytest.mark.xdist_group("training")

# Two steps teach no CUDA, and GRPO learns only from a group in which some pass and some fail. So
# each rollout is given all but the end of a known reply, which the model gets right now and then.
RECIPE = recipe(
    model_="reply-tokens = 10",
    sft="steps = 2\nprompts = 1\nsave-every = 1",
    grpo="steps = 2\nprompts = 1\nrollouts = 12\nmicro-batch = 12\nhead-start = 0.97",
)


def test_both_stages_move_the_weights(copy_with, in_process):
    folder = copy_with(RECIPE)
    written = (folder.path / "train.jsonl").read_text().splitlines()[0]
    (folder.path / "train.jsonl").write_text(written)  # the shorter prompt

    def weights(checkpoint):
        return load_file(folder.path / checkpoint / "adapter_model.safetensors")

    assert invoke(["train", "sft", str(folder.path)]) == 0
    first, second = folder.metrics("sft")
    warm = weights("sft/checkpoint-2")
    assert second["loss"] < first["loss"]
    assert all(weight.any() for name, weight in warm.items() if "lora_B" in name)  # they start at 0

    in_process()
    assert invoke(["train", "grpo", str(folder.path)]) == 0
    rollouts = [r for path in folder.path.glob("grpo/rollouts/*") for r in read_lines(path)]
    assert len(rollouts) == 24 and {r["correct"] for r in rollouts} == {True, False}
    assert all((r["reward"] > 0) == (r["correct"] and r["built"]) for r in rollouts)
    moved = weights("grpo/checkpoint-2")
    assert not any(torch.equal(moved[name], warm[name]) for name in warm)
    assert all(torch.allclose(moved[name], warm[name], atol=5e-5) for name in warm)
