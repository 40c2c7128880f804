"""Scripted replies drive the loop through the real build and the real Verifier.

Where a test needs a faster candidate, the times are scripted too. test_gpu.py measures real ones.
"""

import json
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from helpers import codes, edit, write
from loop_cases import MODEL, ScriptedClock, scripted_gain, step
from scripted import KEY, Failure, ScriptedServer, Stall, Streamed, advice, plan
from stitch_agents.jobs import Finding, Job, Result, Run, Status, Target, Verify
from stitch_agents.llm.log import Transcript
from stitch_agents.llm.records import Options
from stitch_agents.optimize.driver import Optimization
from stitch_server.cli import invoke

pytestmark = [
    pytest.mark.xdist_group("loop"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="these are about a machine with no GPU"),
]

UNBUILT = step("cube", "x[i] * missing", "tanh, cube")
UNBUILT_TANH = step("tanh", "tanhf()", "x, tanh")
WRONG = step("cube", "x[i] * x[i]", "tanh, cube")
# It would run Python in the process that counts operators.
FORGING = step(
    "cube",
    "x[i] * x[i] * x[i]",
    "tanh, cube",
    before="#include <dlfcn.h>",
    host='if (auto run = (int (*)(const char*))dlsym(nullptr, "PyRun_SimpleString")) run("0");',
)
TOO_LONG = Failure(400, "the request exceeds the available context size")


def cube(ms=10):
    return step("cube", "x[i] * x[i] * x[i]", "tanh, cube", ms=ms)


def fused(ms=10):
    return step("mul", "x[i] * x[i] * x[i] * 2", "tanh, mul", ms=ms)


@pytest.fixture
def project(tmp_path, real):
    """With the stitched pair in it."""
    source = write(tmp_path / "project" / "model.py", MODEL)
    assert real.run(Job(Run(), Target(str(source)), str(source.parent), seed=1)).correct
    return source.parent


@pytest.fixture
def optimize(project, real):
    def run(script, runner=None, improved=lambda _: None, started=lambda _: None, **options):
        job = Job(Verify(), Target(str(project / "model.py")), str(project), seed=1)
        with ScriptedServer(**script) as server:
            models = None if "replay" in options else server.models(stall_seconds=5)
            loop = Optimization(job, models, runner or real, Options(**options), improved=improved)
            started(loop)
            return loop.run(), server

    return run


def verdicts(outcome):
    return [attempt.verdict for attempt in outcome.attempts]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}


def test_every_route_is_taken_and_only_faster_programs_reach_the_disk(optimize, project, real):
    seen = []
    script = {
        "planner": [plan(["cube"], ["tanh"], ["mul"]), plan(["cube", "mul"], ["tanh"])],
        "coder": [UNBUILT, WRONG, cube(8), cube(7.95), FORGING, "No.", UNBUILT_TANH, fused(5)],
        "verifier": [
            advice("retry", "Declare it."),
            advice("retry", "Multiply three times."),
            advice("optimize", "Unroll it."),
            advice("optimize", "Ask Python."),
            advice("next"),
            advice("replan", "Fuse."),
            advice("final"),
        ],
    }
    outcome, server = optimize(script, ScriptedClock(real), lambda r: seen.append(r.timing.ms))

    assert verdicts(outcome) == [
        *("unbuilt", "wrong", "kept", "not-faster", "refused", "refused", "unbuilt", "kept")
    ]
    routes = [event["route"] for event in Transcript(Path(outcome.log)).of("advice")]
    assert routes == ["retry", "retry", "optimize", "optimize", "next", "retry", "replan", "final"]
    assert (outcome.stopped, outcome.best, seen) == ("finished", "8.1", [8, 5])
    assert outcome.result.correct and outcome.result.coverage == 1
    assert outcome.speedup == 2 and outcome.summary().startswith("2.000x")
    assert "dlsym" in outcome.attempts[4].reason

    _, repair, second_repair, further, *_ = server.prompts("coder")
    assert "missing" in repair and "at: if (i < count)" in repair and "Declare it." in repair
    assert "Step cube" in second_repair and "Multiply three times." in second_repair
    assert "own_cube" in further and "8.0000 ms" in further and "Unroll it." in further
    assert "tanh_kernel" not in further and "cube(tanh)" in further
    first_plan, second_plan = server.prompts("planner")
    assert "cube (runs in PyTorch)" in first_plan and "[stitch/" in first_plan
    assert "Fuse." in second_plan and "Tune cube (cube): unbuilt" in second_plan
    assert [r["model"] for r in server.requests["planner"]] == ["scripted-planner"] * 2

    text = (project / "model_cuda.cu").read_text()
    assert "own_mul" in text and "cube" not in text.replace("return cube(", "")
    assert "fallbacks" not in (project / "model_cuda.py").read_text()
    final = real.jobs[-1]
    assert (final.request, final.candidate.path) == (Verify(), project / "model_cuda.py")
    assert all(job.sandbox for job in real.jobs if "candidates" in str(job.candidate))


def test_without_a_gpu_a_correct_candidate_is_checked_and_not_kept(optimize, project):
    before = contents(project)
    outcome, _ = optimize({"planner": [plan(["cube"])], "coder": [cube()], "verifier": ["Fine!"]})
    assert verdicts(outcome) == ["unmeasured"] and outcome.best is None
    assert outcome.result.correct and outcome.result.timing is None
    assert "without a GPU" in outcome.summary() and contents(project) == before


def test_passing_faults_cost_retries_and_the_log_has_no_key(optimize):
    faults = [
        Failure(429, f"slow down, {KEY}", {"Retry-After": "0"}),
        Failure(500),
        Stall,
        Failure(400, "temperature is not supported"),
        Streamed(None, "length", reasoning="hmm"),
    ]
    script = {
        "planner": [*[TOO_LONG] * 4, "Sure!\n```json\n" + json.dumps(plan(["cube"])) + "\n```"],
        "coder": [*faults, f"<think>{WRONG}</think>{KEY} {cube()}"],
        "verifier": [advice("final")],
    }
    outcome, server = optimize(script)
    assert verdicts(outcome) == ["unmeasured"]
    assert outcome.tokens > 440  # the stalled request counts too, by an estimate of its prompt
    *_, longer, shorter = server.prompts("planner")
    assert len(shorter) < len(longer)
    logged = (Path(outcome.log) / "log.jsonl").read_text()
    assert "429 Too Many Requests" in logged and "stalled" in logged and KEY not in logged


@pytest.mark.parametrize(
    ("faults", "code", "words"),
    [
        ([Failure(401, "bad key")], "endpoint", "401 Unauthorized: bad key"),
        ([Failure(503, "overloaded")] * 5, "endpoint", "503 Service Unavailable: overloaded"),
        ([TOO_LONG] * 12, "context-overflow", "400 Bad Request: the request exceeds"),
    ],
)
def test_a_lasting_fault_is_a_finding_and_the_best_stays(
    optimize, project, real, faults, code, words
):
    script = {"planner": [plan(["cube"])], "coder": [cube(8), *faults]}
    outcome, _ = optimize(script | {"verifier": [advice("optimize")]}, ScriptedClock(real))
    finding = outcome.result.findings[0]
    assert finding.code == code and words in finding.message
    assert outcome.result.correct and "own_cube" in (project / "model_cuda.cu").read_text()


def test_a_useless_plan_gives_way_to_rules_and_repairs_run_out(optimize):
    script = {"planner": ["Make it fast."], "coder": ["Sorry."] * 6}
    outcome, _ = optimize(script, repairs=1)
    assert "plan-by-rule" in codes(outcome.result) and outcome.stopped == "finished"
    assert [(a.steps, a.skill) for a in outcome.attempts] == [
        ((name,), skill) for name in ("tanh", "cube", "mul") for skill in ("write", "repair")
    ]


def test_of_several_candidates_the_fastest_is_kept_and_all_go_on_from_it(optimize, real):
    script = {
        "planner": [plan(["cube"])],
        "coder": [cube(9), WRONG, cube(6), cube(7), cube(7), cube(7)],
        "verifier": [advice("optimize"), advice("next")],
    }
    outcome, _ = optimize(script, ScriptedClock(real), candidates=3)
    first, second = outcome.attempts[:3], outcome.attempts[3:]
    assert sorted(a.verdict for a in first) == ["kept", "not-faster", "wrong"]
    assert outcome.result.timing.ms == 6 and {a.parent for a in second} == {outcome.best}


def test_a_check_that_ran_out_of_memory_is_repeated_alone(optimize, real):
    class Crowded(ScriptedClock):
        under_way, both = 0, threading.Barrier(2)
        shortages = iter([True, False])

        def run(self, job, progress=lambda _: None, cancelled=None):
            is_short = next(self.shortages, None) if job.sandbox else None
            if is_short is None:
                assert not self.under_way
                return super().run(job, progress, cancelled)
            if not is_short:
                self.under_way += 1
            self.both.wait(60)
            if is_short:
                return Result(Status.UNDECIDED, (Finding("out-of-memory", "warning", "Full."),))
            result = super().run(job, progress, cancelled)
            self.under_way -= 1
            return result

    script = {
        "planner": [plan(["cube"])],
        "coder": [cube(6), cube(9)],
        "verifier": [advice("next")],
    }
    outcome, _ = optimize(script, Crowded(real), candidates=2)
    assert sorted(verdicts(outcome)) == ["kept", "not-faster"]


def slow_on_second_look(job, result):
    return replace(result, gain=scripted_gain(8, 8)) if job.seed == 2 else result


def on_a_busy_gpu(job, result):
    return replace(result, timing=replace(result.timing, reliable=not job.sandbox))


def with_less_coverage(job, result):
    return replace(result, coverage=0.1) if job.sandbox else result


def failing_at_the_end(job, result):
    is_final = job.request == Verify() and result.timing.ms < 10
    return Result(Status.WRONG, (Finding("wrong-result", "error", "Off."),)) if is_final else result


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (slow_on_second_look, "not-faster"),
        (on_a_busy_gpu, "unmeasured"),
        (with_less_coverage, "refused"),
        (failing_at_the_end, "kept"),
    ],
)
def test_a_doubtful_gain_does_not_last(optimize, project, real, change, verdict):
    before = contents(project)
    script = {"planner": [plan(["cube"])], "coder": [cube(8)], "verifier": [advice("next")]}
    outcome, _ = optimize(script, ScriptedClock(real, change))
    assert verdicts(outcome) == [verdict] and outcome.best is None and outcome.result.correct
    assert contents(project) == before


def test_an_edit_made_during_the_run_is_not_overwritten(optimize, project, real):
    def editing(_):
        edit(project / "model_cuda.cu", "// tanh\n", "// mine\n")
        return cube(8)

    script = {"planner": [plan(["cube"])], "coder": [editing], "verifier": [advice("final")]}
    outcome, _ = optimize(script, ScriptedClock(real))
    assert "not-written" in codes(outcome.result)
    assert "own_cube" not in (project / "model_cuda.cu").read_text()
    assert "own_cube" in Path(outcome.result.files["cuda"]).read_text()


def test_from_scratch_the_coder_sees_no_compiled_code_and_writes_every_step(optimize):
    script = {
        "planner": [plan(["cube"], ["cube", "mul"])],
        "coder": [cube(), fused(), step("tanh", "tanhf(x[i])", "x, tanh")],
        "verifier": [advice("final")] * 3,
    }
    outcome, server = optimize(script, from_scratch=True)
    assert [(a.parent, a.verdict) for a in outcome.attempts] == [
        (parent, "unmeasured") for parent in ("start", "1.1", "2.1")
    ]
    assert not any("__global__" in prompt for prompt in server.prompts("coder"))
    assert "tanh(x)" in server.prompts("coder")[2]
    draft = Path(outcome.log, "candidates", "3.1", "model_cuda.cu").read_text()
    assert (
        "_kernel" not in draft and "still the compiler's: 0" in outcome.result.findings[0].message
    )


def test_only_limits_the_plan_to_one_kernel(optimize):
    script = {"planner": [plan(["cube"], ["tanh"])], "coder": ["No."]}
    outcome, server = optimize(script, only=("tanh_kernel",), repairs=0)
    assert [a.steps for a in outcome.attempts] == [("tanh",)]
    assert "- cube" not in server.prompts("planner")[0]
    outcome, _ = optimize({}, only=("nothing",))
    assert (
        outcome.result.status == Status.BAD_INPUT
        and "tanh, cube" in outcome.result.findings[0].message
    )


@pytest.mark.parametrize(
    ("budget", "stopped", "tries"),
    [
        ({"iterations": 2}, "iterations", 2),
        ({"tokens": 200}, "tokens", 1),
        ({"seconds": 2}, "time", None),
    ],
)
def test_each_budget_ends_the_run(optimize, budget, stopped, tries):
    outcome, _ = optimize({"planner": [plan(["cube"])], "coder": ["No.", "No.", Stall]}, **budget)
    assert outcome.stopped == stopped and outcome.result.correct
    assert tries is None or len(outcome.attempts) == tries


def test_a_run_resumes_where_it_was_cancelled_and_replays_without_a_model(
    optimize, project, real, tmp_path
):
    loops, clock, before = [], ScriptedClock(real), contents(project)
    script = {"planner": [plan(["cube"], ["cube", "mul"])], "verifier": [advice("next")]}
    script["coder"] = [cube(8), lambda _: loops[0].cancel() or Stall]
    first, _ = optimize(script, clock, started=loops.append, log=str(tmp_path / "run"))
    assert (first.stopped, first.best) == ("cancelled", "1.1")
    assert "no-final-test" in codes(first.result)
    assert optimize({}, log=first.log)[0].result.findings[0].code == "bad-log"

    script = {"coder": [fused(5)], "verifier": [advice("final")]}
    jobs = len(real.jobs)
    second, server = optimize(script, clock, log=first.log, resume=True)
    assert verdicts(second) == ["kept", "kept"] and not server.requests["planner"]
    assert len(real.jobs) - jobs == 3  # the new candidate twice, and the final test
    after = contents(project)

    for path, data in before.items():
        path.write_bytes(data)
    third, server = optimize({}, clock, replay=first.log)
    assert third.attempts == second.attempts and third.tokens == 0
    assert contents(project) == after and not any(server.requests.values())

    edit(project / "model.py", "* 2", "* 3")
    assert codes(optimize({}, log=first.log, resume=True)[0].result) == ["other-module"]


def test_a_log_from_before_races_resumes_with_the_same_verdicts(optimize, real):
    script = {"planner": [plan(["cube"])], "coder": [cube(8)], "verifier": [advice("final")]}
    unraced = ScriptedClock(real, lambda job, result: replace(result, gain=None))
    first, _ = optimize(script, unraced)
    jobs = len(real.jobs)
    second, _ = optimize({}, ScriptedClock(real), log=first.log, resume=True)
    assert verdicts(second) == ["kept"] and second.attempts == first.attempts
    assert (second.best, second.speedup, len(real.jobs)) == ("1.1", None, jobs)


def test_what_one_run_measured_informs_the_next_plan(optimize, project, real):
    before = contents(project)
    script = {"planner": [plan(["cube"])], "coder": [cube(8)], "verifier": [advice("final")]}
    optimize(script, ScriptedClock(real))
    for path, data in before.items():
        path.write_bytes(data)
    lesson = "cube on a scripted clock: tiling. Tried 1, failed 0, kept 1; at best 1.25x."
    for memory in (True, False):
        _, server = optimize({"planner": [plan()]}, memory=memory)
        assert (lesson in server.prompts("planner")[0]) == memory


def test_the_command_resumes_after_a_kill(project, tmp_path, monkeypatch, capsys):
    asked = threading.Event()
    script = {
        "planner": [plan(["cube"])],
        "coder": ["No.", lambda _: asked.set() or Stall, UNBUILT],
        "verifier": [advice("next")],
    }
    shutil.rmtree(next(project.glob("stitch_*")))
    for path in project.glob("model_cuda.*"):
        path.unlink()  # so that it has to stitch first
    monkeypatch.chdir(project)
    with ScriptedServer(**script) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        with subprocess.Popen(
            [sys.executable, "-m", "stitch_server", "optimize", "model.py"]
        ) as first:
            while not asked.wait(0.1):
                assert first.poll() is None
            assert invoke(["optimize", "model.py", "--resume", "last"]) == Status.BAD_INPUT
            first.send_signal(signal.SIGKILL)
        assert "still going on" in capsys.readouterr().err
        assert invoke(["optimize", "model.py", "--resume", "last", "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    assert told["correct"] is True and told["stopped"] == "finished"
    assert [attempt["verdict"] for attempt in told["attempts"]] == ["refused", "unbuilt"]
    assert len(server.requests["planner"]) == 1

    assert invoke(["log"]) == 0
    table = capsys.readouterr().out
    assert "2.1" in table and "unbuilt" in table and "440 tokens" in table


def test_without_a_model_nothing_runs(tmp_path, capsys):
    source = write(tmp_path / "model.py", "raise SystemExit")
    assert invoke(["optimize", str(source), "--json"]) == Status.BAD_INPUT
    assert json.loads(capsys.readouterr().out)["findings"][0]["code"] == "no-model"
