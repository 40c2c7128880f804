"""Recorders that are started ahead: they run nothing before their turn, and then overlap."""

import shutil
import time
from contextlib import closing

import pytest
import torch

from helpers import ROOT, module_source, write
from stitch_agents.jobs import Job, Profiling, Target
from stitch_agents.jobs.sandbox import find_sandbox
from stitch_agents.models.context import Context
from stitch_agents.profiling import session
from stitch_agents.profiling.launcher import ModuleLauncher
from stitch_agents.profiling.modules import Profilers
from stitch_profiles.marks import Site
from stitch_profiles.reading import Choice, Reading

NOTING = """
def note(what):
    with open(__file__ + ".log", "a") as log:
        print(what, file=log)

note("imported")
"""


def test_it_waits_for_its_turn_and_imports_once(tmp_path):
    source = write(tmp_path / "model.py", module_source("return note('called') or x") + NOTING)
    job = Job(Profiling(), Target(str(source)), str(tmp_path))
    context, log = Context(job, torch.device("cpu"), 0, None, print), tmp_path / "model.py.log"
    request = {"tool": "clock", "folders": [str(tmp_path)], "scratch": str(tmp_path)}
    with closing(ModuleLauncher(context, None, ["original"])) as launcher:
        launcher.start_ahead(["env"], request)
        for _ in range(1200):
            if log.exists() and log.read_text():
                break
            time.sleep(0.1)
        time.sleep(0.5)
        assert log.read_text() == "imported\n"
        launcher(["env"], request)
    assert launcher.times["original"] > 0 and log.read_text().split()[:2] == ["imported", "called"]


CAPTURES = ROOT / "tests/profiles/captures"
KERNEL = "transpose_kernel"
STUBBED = """
import runpy, torch
from unittest import mock

torch._C._nvtx = torch.cuda.profiler = mock.Mock()
runpy.run_module("stitch_agents.profiling.recorder", run_name="__main__")
"""
NSYS = """#!/bin/sh
while [ "${{1#--output=}}" = "$1" ]; do shift; done
out="${{1#--output=}}"; shift
"$1" {stubbed} "$5"
for _ in $(seq 600); do [ -e "${{out%/*}}/kernels.ncu-rep" ] && break; sleep 0.1; done
[ -e "${{out%/*}}/kernels.ncu-rep" ] && cp {captures}/gated_mlp.sqlite "$out.sqlite"
"""
"""It finishes its report only once ncu has."""
NCU = """#!/bin/sh
case "$3" in
raw) sed s/stitch_site_2/stitch_site_0/ {captures}/planted.raw.csv; exit;;
source) cat {captures}/planted.transpose.csv; exit;;
esac
while [ "$1" != --export ]; do shift; done
out="$2"; shift 2
"$1" {stubbed} "$5"
echo '==PROF== Profiling "transpose"'
touch "$out"
"""


@pytest.mark.skipif(find_sandbox().name != "bubblewrap", reason="profilers need bubblewrap")
def test_prepared_profilers_take_a_later_version_and_overlap(moved, tmp_path, monkeypatch):
    tools, stubbed = {"nsys": NSYS, "ncu": NCU}, write(tmp_path / "stubbed.py", STUBBED)
    for name, script in tools.items():
        write(tmp_path / name, script.format(captures=CAPTURES, stubbed=stubbed)).chmod(0o755)
    monkeypatch.setattr(session, "find_tool", tmp_path.joinpath)
    examined = []
    monkeypatch.setattr(Reading, "add_counters", lambda _, *found: examined.append(found))
    monkeypatch.setattr(
        Reading,
        "dominant",
        lambda _, count, steps: [Choice("stitched", Site("m.py", 1, "", *steps), KERNEL)],
    )
    first, options = moved.with_name("model_cuda.py"), Profiling(kernels=1, original=False)
    later = shutil.copy(first, moved.with_name("later.py"))
    write(first, f"{first.read_text()}\nraise SystemExit('this version was loaded')\n")
    folder, candidate = str(moved.parent), Target(str(first))
    job = Job(options, Target(str(moved)), folder, candidate=candidate, sandbox=True)
    context = Context(job, torch.device("cpu"), 0, None, lambda _: None)
    with closing(Profilers(context, job.candidate, options)) as profilers:
        profilers.launcher.prepare()
        changed = Profiling(kernels=1, original=False, steps=("fc",))
        profile = profilers.take(context, Target(str(later)), changed)
    ((choice, counters),) = examined
    assert (profile.tool, choice.site.step, counters.bound) == ("nsys", "fc", "memory")
    assert profilers.launcher.times["stitched"] > 0
