"""Real steps of both stages on a real model, with real builds behind the reward."""

import pytest
import torch
from safetensors.torch import load_file

from stitch_agents.training.folder import read_lines, write_lines
from stitch_server.cli import invoke
from training_cases import recipe

pytestmark = pytest.mark.xdist_group("training")

# Two steps teach no CUDA, and GRPO learns only from a group in which some pass and some fail. So
# each rollout is given all but the end of a known reply, which the model gets right now and then.
RECIPE = recipe(
    model_="reply-tokens = 5",
    sft="steps = 2\nprompts = 1",
    grpo="steps = 2\nprompts = 1\nrollouts = 8\nmicro-batch = 8\nhead-start = 0.99",
)


@pytest.mark.slow
def test_both_stages_move_the_weights(copy_with, in_process):
    folder = copy_with(RECIPE)
    (folder.path / "cache.db").unlink()
    example = read_lines(folder.path / "train.jsonl")[0]
    # To save time, the prompt is cut to its first sentence and its operators.
    short = {
        "system": example["system"].partition(". ")[0],
        "user": example["user"].split("```")[1],
    }
    write_lines(folder.path / "train.jsonl", [example | short])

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
    assert len(rollouts) == 16 and {r["correct"] for r in rollouts} == {True, False}
    assert all((r["reward"] > 0) == (r["correct"] and r["built"]) for r in rollouts)
    moved = weights("grpo/checkpoint-2")
    assert not any(torch.equal(moved[name], warm[name]) for name in warm)
    assert all(torch.allclose(moved[name], warm[name], atol=5e-5) for name in warm)
