"""A job that takes times has the pool's other jobs paused."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from helpers import codes, write
from stitch_agents.jobs import Job, Target, Verify
from stitch_agents.jobs.workers.pausing import Quiet


class Noting:
    is_paused = False

    def set_paused(self, is_paused):
        self.is_paused = is_paused


def test_those_that_time_run_and_the_rest_wait_for_the_last_of_them():
    quiet, workers = Quiet(), [Noting() for _ in range(3)]
    for worker, wants, paused in [
        (0, False, []),
        (1, True, [0]),
        (2, False, [0, 2]),
        (2, True, [0]),
        (1, False, [0, 1]),
    ]:
        quiet.note(workers[worker], wants)
        assert [n for n, each in enumerate(workers) if each.is_paused] == paused
    quiet.forget(workers[2])
    assert not any(each.is_paused for each in workers)


def soon(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def states(pids):
    stats = [Path(f"/proc/{pid}/stat") for pid in pids]
    return {stat.read_text().rpartition(") ")[2][0] for stat in stats if stat.exists()}


def test_a_job_and_its_children_pause_resume_and_can_be_cancelled_while_paused(pool, tmp_path):
    source = f"""
        import os, pathlib, subprocess
        child = subprocess.Popen(["sleep", "600"])
        pathlib.Path("{tmp_path}/draft").write_text(f"{{os.getpid()}} {{child.pid}}")
        os.rename("{tmp_path}/draft", "{tmp_path}/pids")
        child.wait()
    """
    running = pool.start(
        Job(Verify(), Target(str(write(tmp_path / "m.py", source))), str(tmp_path))
    )
    timer = Noting()
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(running.wait)
        try:
            assert soon((tmp_path / "pids").exists)
            pids = (tmp_path / "pids").read_text().split()
            for is_timing, state in [(True, "T"), (False, "S"), (True, "T")]:
                pool.quiet.note(timer, is_timing)
                assert soon(lambda state=state: states(pids) == {state})
        finally:
            running.cancel()
            cancelled = result.result()
            pool.quiet.forget(timer)
    assert codes(cancelled) == ["cancelled"] and soon(lambda: states(pids) <= {"Z"})
