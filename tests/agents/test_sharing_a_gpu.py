import select
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
import torch

from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.contention import Contention
from stitch_agents.verifier.expectation import Expectation
from stitch_agents.verifier.schedule import CROWDED_TRIES, Schedule
from stitch_agents.verifier.trials import EXAMPLE

TIMER = """
from stitch_agents.verifier.gpu_lock import holding
print("asking", flush=True)
with holding("card", alone=True):
    print("timing", flush=True)
    input()
"""
LOAD = """
import torch
x = torch.rand(2048, 2048, device="cuda")
print((x @ x).sum().item(), flush=True)
while True:
    x @ x
"""


def start(code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], bufsize=0, **pipes)


def test_a_timing_waits_for_other_processes_and_a_killed_one_blocks_nobody(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE_DIR", str(tmp_path))
    with gpu_lock.holding("card", alone=False), gpu_lock.holding("card", alone=False):
        timer = start(TIMER)
        assert timer.stdout.readline() == b"asking\n"
        assert not select.select([timer.stdout], [], [], 0.5)[0]
    with timer:
        assert timer.stdout.readline() == b"timing\n"
        timer.kill()
    with gpu_lock.holding("card", alone=True):
        pass


def test_memory_is_dealt_out_in_shares(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE_DIR", str(tmp_path))
    served = threading.Event()

    def ask_for_all():
        with gpu_lock.sharing("memory", 2 * gpu_lock.SHARES):
            served.set()

    with gpu_lock.sharing("memory", 1):
        with gpu_lock.sharing("memory", gpu_lock.SHARES - 1):
            threading.Thread(target=ask_for_all, daemon=True).start()
        assert not served.wait(0.3)
    assert served.wait(60)


@pytest.mark.gpu
def test_another_programs_load_is_noticed():
    def probed():
        contention = Contention(device)
        for _ in range(6):
            contention.probe()
        print(f"lost {contention.share:.1%}")
        return contention

    device = torch.device("cuda", 0)
    with gpu_lock.using(device, alone=True):
        assert not probed().is_busy
        with start(LOAD) as other:
            try:
                assert other.stdout.readline()
                assert probed().is_busy
            finally:
                other.kill()


@pytest.mark.parametrize(
    ("crowded", "disturbed", "timings", "warns"),
    [(True, 0, 1, False), (True, 2, 3, False), (True, 9, CROWDED_TRIES, True), (False, 1, 1, True)],
)
def test_among_other_jobs_disturbed_times_are_taken_again(crowded, disturbed, timings, warns):
    schedule, timed = Mock(is_large=False), []
    schedule.context.job.crowded = crowded

    def repeat(expected, apart, is_timed):
        timed.append(is_timed)
        schedule.evidence.timing = Mock(reliable=sum(timed) > disturbed)
        return 0.5

    schedule._repeat = repeat
    Schedule._time(schedule, Expectation(EXAMPLE, 0, []), is_timed=True)
    assert timed == [False] * crowded + [True] * timings
    assert schedule.note.called == warns
