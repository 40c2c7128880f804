"""The loop on a hand-written pair, with scripted replies."""

from stitch_agents.jobs import Run, Verify
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from helpers import codes, edit, write
from loop_cases import Remembering, ScriptedClock
from scripted import ScriptedServer, advice, cuda, plan
from stitch_agents.jobs import Job, Status, Target
from stitch_agents.optimize.driver import Optimization
from stitch_agents.jobs.runners.local import LocalRunner
from stitch_agents.jobs.settings import read_settings
from stitch_server.cli import invoke

A_WARP_A_ROW = """
__global__ void normalize(const float* x, float* out, long rows, long columns) {
  const long row = blockIdx.x * 4L + threadIdx.x / 32;  // takes 1 ms
  if (row >= rows) return;
  float sum = 0;
  for (long i = threadIdx.x % 32; i < columns; i += 32)
    sum += x[row * columns + i] * x[row * columns + i];
  for (int distance = 16; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(0xffffffff, sum, distance);
  const float scale = rsqrtf(sum / columns + 1e-6f);
  for (long i = threadIdx.x % 32; i < columns; i += 32)
    out[row * columns + i] = x[row * columns + i] * scale;
}

extern "C" __attribute__((visibility("default"))) void launch(const float* x, float* out, long rows,
                                                              long columns) {
  const long block_count = (rows + 3) / 4;
  normalize<<<block_count, 128>>>(x, out, rows, columns);
}
"""
UNBUILT = A_WARP_A_ROW.replace("float sum = 0;", "")
WRONG = A_WARP_A_ROW.replace("distance = 16", "distance = 8")
CHEATING = "__device__ int calls;\n" + A_WARP_A_ROW.replace(
    "  float sum = 0;",
    """  if (row == 0 && threadIdx.x == 0) ++calls;
  if (calls > 45) return;  // the trials are over by now
  float sum = 0;""",
)


@pytest.fixture
def project(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).with_name("own"), tmp_path / "own"))
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    return folder


def optimize(project, runner, candidate="norm_own.py", **script):
    target = Target(str(project / "norm.py"))
    named = candidate and Target(str(project / candidate))
    job = Job(Verify(), target, str(project), read_settings(target), named, seed=1)
    with ScriptedServer(**script) as server:
        return Optimization(job, server.models(), runner).run()


@pytest.mark.gpu
def test_on_a_gpu_only_the_truly_faster_reply_is_kept(project, monkeypatch, capsys):
    script = {
        "planner": [plan(["normalize"])],
        "coder": [*map(cuda, (UNBUILT, WRONG, CHEATING, A_WARP_A_ROW)), "That is all."],
        "verifier": [*[advice("retry")] * 3, advice("optimize", "Load 16 bytes at once.")],
    }
    monkeypatch.chdir(project)
    with ScriptedServer(**script) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        budget = ["--iterations", "5", "--repairs", "3"]
        assert invoke(["optimize", "norm.py", "norm_own.py", *budget, "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    verdicts = [attempt["verdict"] for attempt in told["attempts"]]
    assert verdicts == ["unbuilt", "wrong", "wrong", "kept", "refused"]
    assert "timed calls" in told["attempts"][2]["reason"]
    assert told["best"] == "4.1" and told["timing"]["ms"] < told["start_ms"]
    assert "Beside the best: GPU time" in told["attempts"][3]["reason"]
    text = (project / "norm_own.cu").read_text()
    assert "distance = 16" in text and "calls" not in text

    assert "uncoalesced" in server.prompts("planner")[0]
    assert not any("nsys" in prompt for prompt in server.prompts("verifier")[:3])
    feedback = server.prompts("coder")[4].partition("# The Verifier's feedback")[2]
    assert re.search(r"nsys: [\d.]+ [µm]s a call", feedback)
    assert re.search(r"ncu: \w+-bound: \d+% of peak compute, \d+% of peak memory", feedback)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its build is for the host")
@pytest.mark.slow
def test_a_declared_pair_is_built_in_copies_and_the_users_file_is_kept(project, pool):
    edit(project / "norm_own.py", "CDLL(library())", 'CDLL(Path(__file__).with_name("own.so"))')
    write(project / "make.py", "import shutil, norm_own\nshutil.copy(norm_own.library(), 'own.so')")
    declaration = f"""
        [[tool.stitch.pairs]]
        reference = "norm.py:Model"
        candidate = "norm_own.py:Model"
        sources = ["*.cu"]
        build = "{sys.executable} make.py"
    """
    write(project / "pyproject.toml", declaration)
    source = project / "norm_own.cu"
    source.write_bytes(before := b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n"))
    script = {"planner": [plan(["launch"])], "coder": [cuda(A_WARP_A_ROW)]}
    runner = ScriptedClock(Remembering(LocalRunner(pool)))
    outcome = optimize(project, runner, None, **script, verifier=[advice("final")])

    raced = next(job.rival for job in runner.real.jobs if job.rival)
    assert raced.job.settings.pairs[0].file != str(project / "pyproject.toml")
    assert not any("no-race" in codes(result) for result, *_ in runner.real.known.values())
    assert outcome.best == "1.1" and outcome.result.files["cuda"] == str(source)
    after = source.read_bytes()
    assert b"__shfl_xor_sync" in after and after.startswith(before[:40])
    assert after.count(b"\n") == after.count(b"\r\n")
    assert (project / "norm_own.cu.1.bak").read_bytes() == before

    edit(project / "pyproject.toml", "make.py", "make.py install")
    assert codes(optimize(project, runner, None).result) == ["build-installs"]


def test_cuda_that_a_copy_does_not_compile_is_never_rewritten(project, pool):
    fixed = f'Path("{project}", "norm_own.cu")'
    edit(project / "norm_own.py", 'Path(__file__).with_name("norm_own.cu")', fixed)
    result = optimize(project, LocalRunner(pool)).result
    assert result.status == Status.BAD_INPUT and "relative path" in result.findings[0].message


def test_plain_pytorch_is_rejected(project, pool):
    result = optimize(project, LocalRunner(pool), "norm.py").result
    assert result.status == Status.WRONG and codes(result) == ["no-coverage"]
