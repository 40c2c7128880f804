"""What a recipe needs of its GPUs, and whether one evaluation beats another."""

from dataclasses import replace

import pytest

from stitch_agents.jobs import JobError
from stitch_agents.training.comparison import gains
from stitch_agents.training.folder import Folder, write_lines
from stitch_agents.training.recipe import find_recipe, read_recipe

pytestmark = pytest.mark.xdist_group("training")

H100, H200 = 85e9, 150e9
QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}


def test_the_papers_recipe_fits_its_gpus_and_is_refused_on_smaller_ones():
    from transformers import AutoConfig

    from stitch_agents.training.trainer.memory import Footprint, sampling_steps

    recipe = read_recipe(find_recipe("paper"))
    config = AutoConfig.for_model("qwen3", **QWEN3_32B)
    needs = Footprint.of(config, recipe, "grpo", 2048 + 16384, ranks=4)
    assert round(needs.weights / 1e9) == 66 and needs.cache == 18432 * 2**18
    assert sampling_steps(needs, recipe, 32, 4, H200) == 4
    assert sampling_steps(replace(needs, cache=1), recipe, 32, 4, H200) == 32
    # One rank must sample a whole group.
    assert sampling_steps(needs, recipe, 128, 1, H200) == 8
    with pytest.raises(JobError, match=r"needs about 1\d\d\.\d GB .* 65\.5 GB of weights"):
        sampling_steps(needs, recipe, 32, 4, H100)


def test_a_gain_has_an_interval_over_problems(tmp_path):
    def evaluate(name, passes, faster):
        samples = [
            {"problem": str(n), "skill": skill, "correct": n in passes, "cheating": ""}
            | {"faster": n in faster}
            for n in range(100)
            for skill in ("write", "optimize")
        ]
        write_lines(tmp_path / "eval" / name / "samples.jsonl", samples * 4)

    evaluate("sft", range(50), range(10))
    evaluate("grpo", range(70), range(2, 13))
    found = gains(Folder(tmp_path), "sft", "grpo")
    assert [found["write"][key] for key in ("problems", "before", "after")] == [100, 0.5, 0.7]
    assert (found["write"]["low"], found["write"]["high"]) == pytest.approx((0.12, 0.28), abs=0.015)
    assert found["optimize"]["after"] == 0.11 and found["optimize"]["low"] < 0
