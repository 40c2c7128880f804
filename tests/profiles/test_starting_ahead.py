"""A recorder that is started ahead imports the original, and runs nothing before its turn."""

import time
from contextlib import closing

import torch

from helpers import module_source, write
from stitch_agents.jobs import Job, Profiling, Target
from stitch_agents.models.context import Context
from stitch_agents.profiling.launcher import ModuleLauncher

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
