"""The life of a pair: stitched, edited, verified, moved and stitched again."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import ROOT, SMALL_MODEL, codes, edit, job, line_with, write
from stitch_agents.jobs import Settings, Status, Target


@pytest.mark.parametrize("example", ["gated_mlp", "residual_net", "unet"])
def test_the_examples_stitch_whole(pool, tmp_path, example):
    result = job(pool, "run", ROOT / "examples" / f"{example}.py", out=str(tmp_path / "new folder"))
    assert (result.correct, result.coverage) == (True, 1), result.findings
    assert {finding.severity for finding in result.findings} <= {"info"}
    assert (result.timing is None) == (result.device == "host")


def test_joined_products_are_checked_step_by_step(pool, tmp_path):
    source = write(
        tmp_path / "model.py",
        """
        import torch
        from torch import nn


        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.query, self.key = nn.Linear(256, 256), nn.Linear(256, 256)

            def forward(self, x):
                return self.query(x) @ self.key(x).mT


        def get_inputs():
            return [torch.rand(8, 32, 256)]
        """,
    )
    result = job(pool, "run", source)
    assert result.correct and result.steps_checked, result.findings
    assert ":joined" in source.with_name("model_cuda.cu").read_text()


def call_it(source, **environment):
    script = (
        "import torch, model, model_cuda\n"
        "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "a, b = model.Model().to(device).eval(), model_cuda.Model().to(device).eval()\n"
        "b.load_state_dict(a.state_dict()); x = torch.rand(3, 16, device=device)\n"
        "torch.set_grad_enabled(False)\n"
        "print(isinstance(b, model.Model), round((b(x) / a(x)).median().item(), 2))"
    )
    return subprocess.run(
        [sys.executable, "-c", script],
        cwd=source.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_what_the_user_edits_is_what_runs_and_what_is_checked(pool, moved):
    cuda = moved.with_name("model_cuda.cu")
    assert (
        str(moved.parent.parent.parent)
        not in cuda.read_text() + cuda.with_suffix(".py").read_text()
    )
    edit(cuda, "* 2.0f", "* 3.0f")
    assert call_it(moved, STITCH_STRICT="1").stdout == "True 1.5\n"
    result = job(pool, "verify", moved)
    assert result.status == Status.WRONG and result.error == pytest.approx(0.5, rel=1e-3)
    assert (result.findings[0].file, result.findings[0].line) == (
        str(cuda),
        line_with(cuda, 'step("norm"'),
    )


def test_a_build_error_keeps_its_line(pool, moved):
    cuda = moved.with_name("model_cuda.cu")
    edit(cuda, "* 2.0f", "* two")
    result = job(pool, "verify", moved)
    (finding,) = result.findings
    assert (result.status, finding.code) == (Status.WRONG, "build-error")
    assert (finding.file, finding.line) == (str(cuda), line_with(cuda, "* two"))


def test_a_failed_launch_names_its_step(pool, moved):
    edit(moved.with_name("model_cuda.cu"), ", block_size, 0, at.stream", ", 4096, 0, at.stream")
    result = job(pool, "verify", moved)
    assert result.correct is False and "step norm: launch: invalid" in result.findings[0].message


@pytest.mark.skipif(torch.cuda.is_available(), reason="only without a GPU")
def test_code_that_the_shim_cannot_run_is_built_and_undecided(pool, moved):
    edit(moved.with_name("model_cuda.cu"), "  using threads", "  __nanosleep(1);\n  using threads")
    result = job(pool, "verify", moved)
    assert (result.status, codes(result)) == (Status.UNDECIDED, ["needs-gpu"])


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_is_caught(pool, tmp_path):
    source = write(tmp_path / "model.py", SMALL_MODEL.replace("* 2", "@ self.fc.weight"))
    edit(source, "self.fc(x))", "self.fc(x.sin()))")
    assert job(pool, "run", source).correct
    cuda = source.with_name("model_cuda.cu")
    before, _, after = cuda.read_text().rpartition("at.stream")
    cuda.write_text(f"{before}0{after}")
    assert job(pool, "verify", source).correct is False


def test_hand_edits_are_never_replaced_without_force_and_a_copy(pool, moved):
    cuda = moved.with_name("model_cuda.cu")
    generated = cuda.read_text()
    cuda.write_bytes(b"\xef\xbb\xbf" + generated.replace("\n", "\r\n").encode())
    assert codes(job(pool, "run", moved)) == [], "line endings are no edit"
    cuda.write_text(edited := generated.replace("* 2.0f", "* 3.0f"))  # it cannot pass
    result = job(pool, "run", moved)
    assert (result.status, codes(result), cuda.read_text()) == (
        Status.BAD_INPUT,
        ["hand-edited"],
        edited,
    )
    assert job(pool, "run", moved, force=True).correct
    assert (cuda.read_text(), moved.with_name("model_cuda.cu.1.bak").read_text()) == (
        generated,
        edited,
    )


def test_a_module_is_out_of_date_only_if_it_would_fall_back(pool, moved):
    edit(moved, "class Model", "def unrelated():\n    return 1\n\n\nclass Model")
    assert codes(job(pool, "verify", moved)) == []
    edit(moved, "rand(4, 16)", "rand(4, 3, 16)")
    (stale,) = job(pool, "verify", moved).findings
    assert stale.code == "stale-pair" and "another shape" in stale.message
    edit(moved, "rand(4, 3, 16)", "rand(4, 16)")
    edit(moved, "* 2", "* 4")
    result = job(pool, "verify", moved)
    assert result.correct is False and codes(result) == ["stale-pair"]
    refusal = call_it(moved, STITCH_STRICT="1").stderr
    assert f"what was stitched, from about model.py:{line_with(moved, '* 4')}" in refusal


def test_a_newer_format_is_refused(pool, moved):
    edit(moved.with_name("model_cuda.py"), '"format": 2', '"format": 99')
    result = job(pool, "verify", moved)
    assert result.status == Status.BAD_INPUT and "Upgrade" in result.findings[0].message
    assert "format 99" in call_it(moved).stderr


def test_a_pair_of_format_1_still_works(pool, tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    result = job(pool, "verify", Path(stored) / "model.py")
    assert (result.correct, codes(result)) == (True, ["fallback"])


def test_a_fallback_is_named_on_its_line_and_lowers_coverage(pool, tmp_path):
    source = write(
        tmp_path / "model.py", SMALL_MODEL.replace("relu(self.fc(x))", "sort(self.fc(x), 1).values")
    )
    result = job(pool, "run", source)
    (finding,) = result.findings
    assert (result.correct, result.coverage) == (True, 0.8)
    assert (finding.code, finding.line) == ("fallback", line_with(source, "sort"))
    assert "aten.sort" in finding.message


def test_a_class_in_a_package_with_an_inputs_function(pool, tmp_path):
    write(tmp_path / "pkg" / "__init__.py", "")
    write(tmp_path / "pkg" / "ops.py", "def twice(x):\n    return x + x\n")
    source = write(
        tmp_path / "pkg" / "net.py",
        """
        from torch import nn
        from .ops import twice

        class Net(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.fc = nn.Linear(width, width)

            def forward(self, pair, *, gain):
                return {"sum": twice(self.fc(pair[0]) + pair[1]) * gain, "gain": gain}
        """,
    )
    inputs = write(
        tmp_path / "inputs.py",
        """
        import torch
        from pkg.net import Net

        def make():
            return Net(8), ((torch.randn(3, 8), torch.randn(3, 8)),), {"gain": 3}
        """,
    )
    result = job(pool, "run", source, settings=Settings(inputs=Target(str(inputs), "make")))
    assert result.correct, result.findings
    assert result.files == {
        kind: str(source.with_name(f"net_Net_cuda{suffix}"))
        for kind, suffix in (("module", ".py"), ("cuda", ".cu"))
    }


def test_a_stateful_module_with_a_random_draw(pool, tmp_path):
    result = job(pool, "run", Path(__file__).with_name("corpus") / "decoder.py", out=str(tmp_path))
    assert result.correct and result.steps_checked, result.findings
