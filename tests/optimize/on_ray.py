"""Starts a Ray cluster of two workers, runs jobs on it, and ends one worker in mid-job.

Only test_runners.py runs this, in a network namespace that has nothing but loopback.
"""

import io
import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

from loop_cases import step
from scripted import ScriptedServer, advice, plan
from stitch_agents.jobs import Job, Run, Target
from stitch_agents.jobs.runners import open_runner
from stitch_server.cli import invoke


def lose_a_worker(cluster, workers, job):
    raylets = {node.all_processes["raylet"][0].process.pid: node for node in workers}
    marker = Path(job.folder).parent / "started"
    with open_runner(cluster.address) as runner, ThreadPoolExecutor() as thread:
        running = thread.submit(runner.run, job)
        while not ((marker.exists() and marker.read_text()) or running.done()):
            time.sleep(0.1)
        ancestors = psutil.Process(int(marker.read_text())).parents()
        cluster.remove_node(next(raylets[p.pid] for p in ancestors if p.pid in raylets))
        return {"slots": runner.slots, "stitched": running.result().to_json()}


def optimize(cluster, job):
    reply = step("tanh", "tanhf(x[i]) * 3", "x, mul")
    with (
        ScriptedServer(planner=[plan(["tanh"])], coder=[reply], verifier=[advice("final")]) as ours,
        redirect_stdout(io.StringIO()) as printed,
    ):
        flags = ["--ray", cluster.address, "--model", "scripted", "--base-url", ours.url, "--json"]
        invoke(["optimize", job.target.file, *flags])
    return {"optimized": json.loads(printed.getvalue())}


def main(project):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    cluster = Cluster()
    small = {"object_store_memory": 80 << 20, "include_dashboard": False}
    cluster.add_node(num_cpus=0, **small)
    workers = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
    job = Job(Run(), Target(str(project / "model.py")), str(project), seed=1)
    told = lose_a_worker(cluster, workers, job) | optimize(cluster, job)
    (project.parent / "told.json").write_text(json.dumps(told))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
