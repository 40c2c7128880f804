"""Modules as real projects have them: in packages, in larger models, and served in many ways."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stitch_runtime
from helpers import SMALL_MODEL, assert_matches, codes, job, line_with, write
from stitch_agents.jobs import Settings, Status, Target
from stitch_runtime.importing import import_file
from stitch_runtime.record import read_record

MODELS = Path(__file__).with_name("models")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_a_decoders_blocks_are_swapped_in_and_generate_the_same_tokens(pool, tmp_path, strict):
    source = Path(shutil.copy(MODELS / "generator.py", tmp_path))
    refused = job(pool, "run", source)
    (finding,) = refused.findings
    assert (refused.status, finding.line) == (Status.BAD_INPUT, line_with(source, "while "))
    assert "--submodule: blocks.*, head, words." in finding.message

    result = job(pool, "run", source, submodule="blocks.*")
    assert result.correct and result.coverage == 1, result.findings
    assert "parent-verified" in codes(result) and 0 < result.parent_coverage < 1

    model, (prompt,) = import_file(source).Model().eval(), import_file(source).get_inputs()
    wanted = model.to(DEVICE)(prompt.to(DEVICE))
    parameters = list(model.parameters())
    for block in model.blocks:
        block.keys.zero_()
    swapped = import_file(Path(result.files["module"])).swap(model)
    assert swapped == ["blocks.0", "blocks.1", "blocks.2"]
    assert torch.equal(model(prompt.to(DEVICE)), wanted) and wanted.unique().numel() > 2
    assert stitch_runtime.fallbacks(model) == {}
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert len({id(vars(block)["_stitch"]._engine._workspaces) for block in model.blocks}) == 1


def test_a_part_that_takes_an_object_is_refused_with_those_that_do_not(pool, tmp_path):
    text = (MODELS / "generator.py").read_text()
    text = text.replace("x, positions):", "x, positions, cache):")
    source = write(tmp_path / "m.py", text.replace("(x, positions)", "(x, positions, object())"))
    (finding,) = job(pool, "run", source, submodule="blocks.*").findings
    assert "The argument cache is of type object" in finding.message
    assert "--submodule: blocks.*.qkv, blocks.*.out, head, words" in finding.message


def test_a_part_that_keeps_a_result_is_not_suggested(pool, tmp_path):
    text = """
        import torch
        class Keeps(torch.nn.Linear):
            def forward(self, x):
                self.last = super().forward(x)
                return self.last
        class Model(torch.nn.Sequential):
            def __init__(self):
                super().__init__()
                self.keeps, self.head = Keeps(4, 4), torch.nn.Linear(4, 2)
        def get_inputs():
            return [torch.rand(3, 4)]
    """
    source = write(tmp_path / "m.py", text)
    (finding,) = job(pool, "run", source).findings
    assert finding.line == line_with(source, "self.last =")
    assert finding.message.endswith("--submodule: head.")


def test_a_parent_whose_parts_refuse_other_batch_sizes_is_correct_with_a_warning(pool, tmp_path):
    text = SMALL_MODEL.replace("nn.LayerNorm(64)", "nn.Sequential(Fixed())")
    text += "class Fixed(nn.Module):\n    def forward(self, x): return x * int(x.shape[0])\n"
    result = job(pool, "run", write(tmp_path / "m.py", text), submodule="norm")
    assert result.correct and "refused" in codes(result), result.findings


def test_a_pattern_that_matches_nothing_lists_what_there_is(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "m.py", SMALL_MODEL), submodule="fcc")
    assert result.status == Status.BAD_INPUT
    assert "no submodule fcc. It has: fc, norm." in result.findings[0].message


def test_a_class_in_a_package_with_a_checkpoint_and_several_example_calls(pool, tmp_path):
    write(tmp_path / "nets/__init__.py", "")
    write(
        tmp_path / "nets/kinds.py",
        """
        from dataclasses import dataclass
        from typing import NamedTuple

        import torch

        class Batch(NamedTuple):
            tokens: torch.Tensor
            mask: torch.Tensor

        @dataclass
        class Scores:
            logits: torch.Tensor
            best: object
            note: str | None = None
        """,
    )
    source = write(
        tmp_path / "nets/tagger.py",
        """
        import torch
        from torch import nn

        from .kinds import Batch, Scores

        class Tagger(nn.Module):
            def __init__(self):
                super().__init__()
                self.words = nn.Embedding(20, 8)
                self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
                self.head = nn.Linear(8, 20, bias=False)
                self.head.weight = self.words.weight

            def forward(self, batch, *, bias=None):
                x = self.mix(self.words(batch.tokens)) * batch.mask[..., None]
                logits = self.head(x.cumsum(1))
                return Scores(logits, logits.max(-1))

        def examples():
            tagger = Tagger()
            tagger.load_state_dict(torch.load("tagger.pt"))
            for length in (6, 9):
                yield tagger, (Batch(torch.randint(20, (3, length)), torch.rand(3, length) > 0.2),)
        """,
    )
    torch.save(import_file(source).Tagger().state_dict(), source.with_name("tagger.pt"))
    result = job(pool, "run", source, settings=Settings(inputs=Target(str(source), "examples")))
    assert result.correct and result.coverage == 1, result.findings
    assert read_record(Path(result.files["module"])).sizes.keys() == {"batch", "length"}


def test_an_axis_can_be_named_and_one_that_forward_fixes_is_refused(pool, tmp_path):
    source = write(tmp_path / "m.py", SMALL_MODEL.replace("rand(4, 16)", "rand(4, 5, 16)"))
    fixed = job(pool, "run", source, settings=Settings(dynamic=["x:-1"]))
    assert fixed.status == Status.BAD_INPUT and "axis 2 of x" in fixed.findings[0].message
    absent = job(pool, "run", source, settings=Settings(dynamic=["x:3"]))
    assert "x [4, 5, 16]" in absent.findings[0].message

    assert job(pool, "run", source, settings=Settings(dynamic=["x:1"])).correct
    cuda = source.with_name("m_cuda.cu")
    cuda.write_text(cuda.read_text().replace("batch * length", "batch * 5"))
    assert "length" in job(pool, "verify", source).findings[0].message


def test_the_host_does_not_hold_grid_sample_to_the_nan_that_only_a_cpu_gives(pool, tmp_path):
    sampled = "grid_sample(y.view(-1, 1, 8, 8), x.view(-1, 2, 4, 2), align_corners=True)"
    text = SMALL_MODEL.replace("torch.tanh(self.norm(y)) * 2", f"nn.functional.{sampled}")
    result = job(pool, "run", write(tmp_path / "m.py", text))
    assert result.correct and result.coverage == 1, result.findings


REPARAMETRISED = """
import torch
from torch import nn
from torch.nn.utils import prune, spectral_norm, weight_norm


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = weight_norm(nn.Conv1d(4, 8, 3))
        self.fc = spectral_norm(nn.Linear(6, 5))
        self.head = prune.l1_unstructured(nn.Linear(5, 3), "weight", 0.5)

    def forward(self, x):
        return self.head(self.fc(self.conv(x).relu()))


def get_inputs():
    return [torch.rand(4, 4, 8)]
"""


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_weights_that_pytorchs_own_hooks_work_out(pool, tmp_path, strict):
    source = write(tmp_path / "net.py", REPARAMETRISED)
    result = job(pool, "run", source)
    assert result.correct and result.coverage == 1, result.findings
    wrapper = Path(result.files["module"])
    assert "p.state" not in wrapper.with_suffix(".cu").read_text()

    original, drop_in = (import_file(file).Model().eval().to(DEVICE) for file in (source, wrapper))
    x = torch.rand(4, 4, 8, device=DEVICE)
    drop_in.load_state_dict(original.state_dict())
    drop_in(x)
    for each in (original, drop_in):
        each.conv.weight_g.mul_(2)
        each.head.weight_mask.copy_(1 - each.head.weight_mask)
    assert_matches(drop_in(x), original(x), tolerance=2e-3 if DEVICE == "cuda" else 2e-5)
    with (
        drop_in.fc.register_forward_pre_hook(lambda *_: None),
        pytest.raises(stitch_runtime.StitchError, match="fc has forward hooks"),
    ):
        drop_in(x)
    drop_in(x)
    torch.nn.utils.remove_weight_norm(drop_in.conv)
    with pytest.raises(stitch_runtime.StitchError, match="does not compute what was stitched"):
        drop_in(x)


STATEFUL = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)
        self.norm = nn.BatchNorm2d(8)
        self.drop = nn.Dropout(0.25)
        self.memory = torch.randn(8)

    def forward(self, x):
        y = self.drop(self.norm(self.conv(x)).relu())
        self.memory = (self.memory.to(x.device) + y.mean((0, 2, 3))).tanh()
        return y * self.memory[:, None, None]


def get_inputs():
    return [torch.rand(4, 3, 8, 8)]
"""


def test_training_mode_and_the_file_for_kernelbench(pool, tmp_path, strict):
    source = write(tmp_path / "net.py", STATEFUL)
    result = job(pool, "run", source, training=True, kernelbench=True)
    assert result.correct and result.coverage == 1, result.findings

    text, namespace = Path(result.files["kernelbench"]).read_text(), {}
    original = runpy.run_path(str(source))["Model"]
    shutil.rmtree(tmp_path)
    exec(text, namespace)
    seen = []
    for kind in (original, namespace["ModelNew"]):
        torch.manual_seed(3)
        model, x = kind().to(DEVICE), torch.rand(4, 3, 8, 8, device=DEVICE)
        seen.append(([model(x), model.memory, model(x * 2)], dict(model.state_dict())))
    assert_matches(*reversed(seen), tolerance=2e-3 if DEVICE == "cuda" else 2e-5)


def test_a_module_stitched_for_autocast_runs_only_under_it(pool, tmp_path, strict):
    source = write(tmp_path / "m.py", SMALL_MODEL)
    result = job(pool, "run", source, autocast="bfloat16")
    assert result.correct and result.coverage == 1, result.findings
    assert "bfloat16" in Path(result.files["cuda"]).read_text()
    model = import_file(Path(result.files["module"])).Model().eval().to(DEVICE)
    with pytest.raises(stitch_runtime.StitchError, match="autocast is off, and was on"):
        model(torch.rand(4, 16, device=DEVICE))


def test_a_live_module_is_stitched_from_a_script(tmp_path):
    script = """
        if __name__ == "__main__":
            from stitch_agents import stitch

            device = "cuda" if torch.cuda.is_available() else "cpu"
            model, x = Model().eval().to(device), torch.randn(4, 16, device=device)
            wanted = model(x)
            assert stitch(model, (x,), out="built") is model
            with torch.no_grad():
                torch.testing.assert_close(model(x), wanted, atol=1e-4, rtol=1e-4)
            print(type(model).__mro__[1].__name__)
        """
    write(tmp_path / "script.py", SMALL_MODEL + write(tmp_path / "tail", script).read_text())
    command = ["env", "STITCH_STRICT=1", sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "Stitched\n", done.stderr
    assert (tmp_path / "built/script_cuda.cu").is_file()
