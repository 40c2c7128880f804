"""`stitch mcp` under the SDK's own client, with the real build and Verifier. Times are scripted."""

import asyncio
import os
import sys
import threading
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from mcp import Client, StdioServerParameters

from helpers import edit, write
from loop_cases import MODEL, ScriptedClock, scripted_gain, step
from stitch_agents.jobs import Job, Target, Verify, parse
from stitch_agents.jobs.runners.base import Runner, undecided
from stitch_agents.llm.log import Transcript, find_run
from stitch_agents.llm.records import Options
from stitch_agents.optimize.driver import Optimization
from stitch_profiles.records import Profile
from stitch_server.cli import invoke
from stitch_server.mcp.server import make_server
from stitch_server.mcp.session import Session

pytestmark = [
    pytest.mark.xdist_group("loop"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="these are about a machine with no GPU"),
]


def cube(ms, expression="x[i] * x[i] * x[i]", **more):
    """Without its fence, as an agent would send it."""
    fenced = step("cube", expression, "tanh, cube", ms=ms, **more)
    return {"steps": ["cube"], "code": fenced.partition("```cuda")[2].partition("```")[0]}


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = write(tmp_path / "project" / "model.py", MODEL).parent
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(folder)
    assert invoke(["mcp", "--allow"]) == 0
    return folder


def caller(client):
    async def call(tool, fails=False, progress=None, **arguments):
        result = await client.call_tool(tool, arguments, progress_callback=progress)
        assert result.is_error == fails, result.content[0].text
        return result.content[0].text

    return call


@asynccontextmanager
async def connected(project, runner):
    with closing(Session(project, runner)) as session:
        async with Client(make_server(session)) as client:
            yield caller(client)


async def test_an_agent_tries_keeps_and_undoes_edits(project, real):
    cuda, clock = project / "model_cuda.cu", ScriptedClock(real)
    async with connected(project, clock) as call:
        assert "Call stitch first" in await call("list_steps", fails=True)
        assert (await call("stitch", target="model.py")).startswith("Correct")
        before = cuda.read_text()
        assert "cube: cube; runs in PyTorch" in await call("list_steps")
        assert (await call("list_steps", count=1)).endswith("And 2 more.")
        first, second = [await call("read_steps", steps=["tanh_kernel"]) for _ in range(2)]
        assert "void tanh_kernel" in second and "p.step(" in first.removesuffix(second)
        assert "tanh, cube, mul" in await call("read_steps", fails=True, steps=["other"])

        wrong = await call("try_edit", **cube(1, "x[i] * x[i]"))
        assert wrong.startswith("e1: wrong") and "Step cube" in wrong
        assert "e1 is wrong" in await call("keep", fails=True, edit="e1")
        assert (await call("try_edit", **cube(10))).startswith("e2: not-faster")
        assert "only an edit that is faster" in await call("keep", fails=True, edit="e2")
        assert "own_cube" in await call("read_steps", steps=["cube"], base="e2")
        faster = await call("try_edit", **cube(8), title="A kernel", base="e2")
        assert faster.startswith("e3: faster") and "1.250x" in faster and len(faster) < 300
        assert cuda.read_text() == before

        assert (await call("keep", edit="e3")).startswith("e3: kept")
        assert "own_cube" in (after := cuda.read_text())
        assert "start again" in await call("undo") and cuda.read_text() == before
        await call("undo", fails=True)
        await call("keep", fails=True, edit="e3")
    assert all(job.sandbox for job in real.jobs if "candidates" in str(job.candidate))

    log = Transcript(find_run("last"))
    assert [a.verdict for a in log.attempts] == ["wrong", "not-faster", "kept"]
    assert log.end["best"] is None and invoke(["log"]) == 0
    job = Job(Verify(), Target(str(project / "model.py")), str(project))
    replayed = Optimization(job, None, clock, Options(replay=str(log.folder))).run()
    assert replayed.best == "e3" and cuda.read_text() == after


async def test_nothing_is_kept_unmeasured_or_on_one_win_or_over_a_hand_edit(project, real):
    cuda = project / "model_cuda.cu"
    async with connected(project, real) as call:
        await call("stitch", target="model.py")
        assert (await call("try_edit", **cube(8))).startswith("e1: unmeasured")
        await call("keep", fails=True, edit="e1")
    gains = iter([scripted_gain(8, 10), scripted_gain(8, 8), scripted_gain(7, 10)])
    lucky = ScriptedClock(real, lambda _, r: replace(r, gain=r.gain and next(gains)))
    async with connected(project, lucky) as call:
        await call("stitch", target="model.py")
        await call("try_edit", **cube(8))
        assert (await call("keep", edit="e1")).startswith("e1: not-faster")
        await call("try_edit", **cube(7))
        edit(cuda, "// tanh\n", "// mine\n")
        assert "changed on disk" in await call("keep", fails=True, edit="e2")
    assert "own_cube" not in cuda.read_text()


async def test_steps_are_listed_with_the_figures_of_a_profile(project, real):
    jobs = Transcript(Path(__file__).with_name("format_1")).of("job")
    recorded = parse(
        Profile, [e for e in jobs if e["purpose"] == "profiling"][-1]["result"]["profile"]
    )
    run = recorded.run("candidate")
    spots = tuple(replace(spot, step="mul", floor_ms=0.02) for spot in run.hotspots[:1])
    profile = replace(recorded, runs=(replace(run, hotspots=spots),))

    class Profiled(Runner):
        def run(self, job, *rest):
            is_profile = job.request.command == "profile"
            result = real.run(replace(job, request=Verify()) if is_profile else job, *rest)
            return replace(result, device="cuda", profile=profile if is_profile else None)

    async with connected(project, Profiled()) as call:
        await call("stitch", target="model.py")
        dearest = (await call("list_steps")).splitlines()[1]
    assert dearest == "mul: mul; 39.1 µs; floor 20 µs; bottleneck: latency"


async def test_a_cancelled_call_ends_its_job_and_the_next_one_works(project, real):
    begun, ended = threading.Event(), threading.Event()

    class Stalling(Runner):
        def run(self, job, progress, cancelled):
            if not job.sandbox or ended.is_set():
                return real.run(job, progress, cancelled)
            begun.set()
            assert cancelled.wait(60)
            ended.set()
            return undecided(job, "cancelled", "Cancelled.")

    async with connected(project, Stalling()) as call:
        await call("stitch", target="model.py")
        trying = asyncio.create_task(call("try_edit", **cube(8)))
        await asyncio.to_thread(begun.wait, 60)
        trying.cancel()
        assert (await call("try_edit", **cube(8))).startswith("e2: unmeasured") and ended.is_set()


async def test_on_stdio_no_code_runs_until_the_user_allows_it(project, tmp_path):
    source = "print('noise')\nopen(__file__ + '.ran', 'w')\nraise ValueError('as planned')"
    other, stages = write(tmp_path / "other" / "model.py", source).parent, []

    async def progress(_, __, stage):
        stages.append(stage)

    command = {"command": sys.executable, "args": ["-m", "stitch_server", "mcp", str(other)]}
    async with Client(StdioServerParameters(**command, env=dict(os.environ))) as client:
        call = caller(client)
        assert len((await client.list_tools()).tools) == 7
        assert "[stitch/cudnn.md" in await call("search_notes", query="conv2d batch_norm relu")
        assert "does not exist" in await call("stitch", fails=True, target="absent.py")
        assert f"stitch mcp --allow {other}" in await call("stitch", fails=True, target="model.py")
        mixed = {"target": str(project / "model.py"), "inputs": "model.py:make"}
        assert "--allow" in await call("stitch", fails=True, **mixed)
        assert not (other / "model.py.ran").exists()

        assert invoke(["mcp", "--allow", str(other)]) == 0
        said = await call("stitch", fails=True, progress=progress, target="model.py")
        assert "model.py:3: " in said and "as planned" in said and stages
        assert (other / "model.py.ran").exists()
