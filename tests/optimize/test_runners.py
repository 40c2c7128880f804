"""Jobs across local GPUs, and on a real Ray cluster."""

import json
import os
import shlex
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from helpers import codes, write
from stitch_agents.jobs import Job, JobError, Result, Status, Target, Verify, parse
from stitch_agents.jobs.runners import open_runner
from stitch_agents.jobs.runners.dependencies import files_of
from stitch_agents.jobs.runners.local import LocalRunner, visible_gpus
from stitch_agents.jobs.workers.idle import IdleWorkers
from stitch_runtime import cache

# Ending the first process of a PID namespace ends all the others.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
LOOPBACK = "ip link set lo up"


def can_isolate():
    try:
        return subprocess.run([*ISOLATED, LOOPBACK], capture_output=True).returncode == 0
    except OSError:
        return False


def test_each_gpu_has_one_job_at_a_time(monkeypatch):
    busy, together = set(), threading.Barrier(2, timeout=60)

    class Noting:
        """Stands in for the pool, since there are no two GPUs here."""

        def __init__(self, job=None):
            self.job = job

        def start(self, job):
            return Noting(job)

        def wait(self, _):
            gpu = self.job.settings.environment["CUDA_VISIBLE_DEVICES"]
            assert gpu not in busy
            busy.add(gpu)
            together.wait()
            busy.remove(gpu)
            return Result(Status.CORRECT, gpu=gpu, seed=self.job.seed)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    jobs = [Job(Verify(), Target("m.py"), ".", seed=seed) for seed in range(6)]
    results = list(LocalRunner(Noting()).map(jobs))
    assert [r.seed for r in results] == [*range(6)] and {r.gpu for r in results} == {"3", "5"}


def test_a_target_returns_to_its_slot_whose_worker_no_other_slot_displaces(monkeypatch):
    idle, started = IdleWorkers(), []

    class Keeping:
        def start(self, job):
            if not (worker := idle.take(job)):
                started.append(job.target.file)
                worker = Mock(has_ended=lambda: False)
            idle.displaced_by(job)
            idle.add(job, worker)
            return Mock()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    runner = LocalRunner(Keeping(), jobs_per_gpu=2)
    for name in "abbabcba":
        runner.run(Job(Verify(keep_seconds=1), Target(name), "."))
    assert started == [*"abca"]


def test_a_running_job_can_be_cancelled(pool, tmp_path):
    source, cancelled = write(tmp_path / "m.py", "while True: pass"), threading.Event()
    job = Job(Verify(), Target(str(source)), str(tmp_path))
    assert codes(LocalRunner(pool).run(job, lambda _: cancelled.set(), cancelled)) == ["cancelled"]


def test_only_the_files_that_a_job_names_travel(tmp_path):
    files = {
        "nets/__init__.py": "",
        "nets/model.py": "from . import parts\nfrom tools.io import load\nload('a.json')",
        "nets/parts.py": "def broken(",
        "nets/model_cuda.cu": '#include "support/x.cuh"',
        "nets/support/x.cuh": "",
        "nets/support/x.cu": "",
        "tools/io.py": "'.env'",
        "a.json": "",
    }
    for name, text in (files | {".env": "", "nets/other.py": ""}).items():
        write(tmp_path / name, text)
    job = Job(Verify(), Target(str(tmp_path / "nets/model.py")), str(tmp_path))
    assert files_of(job) == {tmp_path / name for name in files}


def test_no_address_makes_stitch_start_a_cluster(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was asked"))
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and never listens
        for address in ("local", "", f"127.0.0.1:{ours.getsockname()[1]}"):
            with pytest.raises(JobError, match="cannot be joined"), open_runner(address):
                pass


@pytest.mark.skipif(bool(visible_gpus()), reason="its two workers share the CPU")
@pytest.mark.skipif(not can_isolate(), reason="Ray may start only in a network namespace")
@pytest.mark.slow
def test_jobs_on_a_ray_cluster_survive_the_loss_of_a_worker(tmp_path):
    pytest.importorskip("ray")
    project = tmp_path / "project"
    write(project / "parts.py", "SCALE = 3")
    model = f"""
        import os, pathlib, time
        import torch
        from parts import SCALE

        assert "OPENAI_API_KEY" not in os.environ and not __file__.startswith("{project}")
        if not (marker := pathlib.Path("{tmp_path}/started")).exists():
            marker.write_text(str(os.getpid()))
            time.sleep(600)

        class Model(torch.nn.Module):
            def forward(self, x):
                return x.tanh() * SCALE

        def get_inputs():
            return [torch.randn(4, 32)]
    """
    write(project / "model.py", model)
    # Without this file, Ray asks cloud metadata addresses where it is.
    write(tmp_path / "home/ray_bootstrap_config.yaml", "provider: {type: local}\n")
    environment = os.environ | {
        "HOME": str(tmp_path / "home"),
        "STITCH_CACHE_DIR": str(cache.folder("")),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OPENAI_API_KEY": "sk-for-no-worker",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    script = shlex.join([sys.executable, str(Path(__file__).with_name("on_ray.py")), str(project)])
    subprocess.run([*ISOLATED, f"{LOOPBACK} && {script}"], env=environment, check=True, timeout=900)

    told = json.loads((tmp_path / "told.json").read_text())
    stitched = parse(Result, told["stitched"])
    assert told["slots"] == 2 and stitched.correct and codes(stitched) == ["worker-lost"]
    assert stitched.files["cuda"] == str(project / "model_cuda.cu")
    assert told["optimized"]["correct"], told["optimized"]
    assert [attempt["verdict"] for attempt in told["optimized"]["attempts"]] == ["unmeasured"]
