"""`stitch doctor`. But for the test that needs a GPU, the driver is a scripted library."""

import json
import subprocess

import pytest
import torch

from helpers import write
from stitch_agents.jobs import Job, JobError, Status, Target, Verify, driver, sandbox
from stitch_agents.models.context import Context
from stitch_agents.worker import main as worker
from stitch_runtime.build import toolchain
from stitch_server import cli, doctor

DRIVER = """
#include <string.h>
int cuInit(int flags) {{ return {status}; }}
int cuDriverGetVersion(int* version) {{ return *version = {version}, 0; }}
int cuDeviceGetCount(int* count) {{ return *count = 2, 0; }}
int cuDeviceGet(int* device, int index) {{ return *device = index, 0; }}
int cuDeviceGetName(char* name, int size, int device) {{ return strcpy(name, "Scripted"), 0; }}
int cuDeviceGetAttribute(int* value, int key, int device) {{
  return *value = key == 75 ? {major} : key == 20 ? {mode} : key == 133 && {mps}, 0;
}}
"""


@pytest.fixture
def examine(capsys):
    def run():
        status = cli.invoke(["doctor", "--json"])
        return status, {c["name"]: c for c in json.loads(capsys.readouterr().out)["checks"]}

    return run


@pytest.fixture
def with_driver(tmp_path, monkeypatch):
    def install(status=0, version=13000, major=8, mode=0, mps=0):
        text = DRIVER.format(status=status, version=version, major=major, mode=mode, mps=mps)
        library = tmp_path / "libscripted.so"
        subprocess.run(["cc", "-shared", write(tmp_path / "a.c", text), "-o", library], check=True)
        monkeypatch.setattr(driver, "LIBRARY", str(library))
        monkeypatch.setattr(toolchain, "torch_cuda", lambda: (13, 0))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


def test_it_finds_the_toolchain_and_builds_a_program(examine):
    status, checks = examine()
    needed = ("torch", "nvcc", "test program", "host compiler", "cuBLAS headers", "cuDNN headers")
    assert status == 0 and all(checks[name]["ok"] for name in needed)


@pytest.mark.gpu
def test_it_runs_the_program_on_the_gpu(examine):
    assert f"ran on {torch.cuda.get_device_name()}" in examine()[1]["test program"]["detail"]


@pytest.mark.parametrize(
    ("described", "status", "failed", "told"),
    [
        ({"status": 803}, 0, "driver", "Reboot"),
        ({"status": 34}, 0, "driver", "stubs"),
        ({"version": 12080}, 0, "driver", "torch for CUDA 12, or run: sudo apt-get install"),
        ({"major": 7}, 3, "nvcc", "An older GPU needs a build of torch for CUDA 12"),
        ({"mode": 3}, 3, "test program", "exclusive-process mode"),
    ],
)
def test_it_names_the_real_cause(examine, with_driver, described, status, failed, told):
    with_driver(**described)
    found, checks = examine()
    assert (found, checks[failed]["ok"]) == (status, False) and told in checks[failed]["detail"]


@pytest.mark.parametrize("mps", [0, 1])
def test_a_job_on_an_exclusive_gpu_says_why_it_cannot_run(with_driver, monkeypatch, mps):
    with_driver(mode=3, mps=mps)
    monkeypatch.setattr(worker, "verify", lambda *_: "verified")
    job = Job(Verify(), Target("model.py"), ".")
    context = Context(job, torch.device("cuda", 1), 1, None, print)
    if mps:
        assert worker._answer(context) == "verified"
        return
    with pytest.raises(JobError, match="exclusive-process mode") as refused:
        worker._answer(context)
    assert refused.value.status == Status.UNDECIDED


def test_a_hidden_gpu_is_not_blamed_on_the_driver(examine, with_driver, monkeypatch):
    with_driver(status=100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES='' hides" in examine()[1]["driver"]["detail"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run it")
def test_a_program_that_builds_but_does_not_run_is_an_error(examine, with_driver):
    with_driver()
    status, checks = examine()
    assert status == 3 and "on Scripted it gives cudaError" in checks["test program"]["detail"]


@pytest.mark.parametrize(("restricted", "told"), [("1\n", "AppArmor"), ("0\n", "seccomp profile")])
def test_a_blocked_bubblewrap_is_not_called_missing(tmp_path, monkeypatch, restricted, told):
    write(tmp_path / "bwrap", "#!/bin/sh\nexit 1\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sandbox, "_RESTRICTION", write(tmp_path / "sysctl", restricted))
    for name in ("Landlock", "none"):
        monkeypatch.setattr(doctor, "find_sandbox", lambda name=name: sandbox.Sandbox(name))
        check = doctor._sandbox()
        assert check.ok == (name == "Landlock")
        assert told in check.detail and "apt-get install bubblewrap" not in check.detail


def test_it_gives_a_command_for_everything_missing(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(driver, "LIBRARY", "libabsent.so")
    monkeypatch.setattr(toolchain, "toolkit_folders", list)
    monkeypatch.setattr(toolchain, "_find_library", lambda *_: None)
    monkeypatch.setattr(doctor, "find_tool", lambda _: None)
    monkeypatch.setattr(doctor, "find_sandbox", lambda: sandbox.Sandbox("none"))
    for name in ("find_nvcc", "find_host_compiler", "find_cublas", "find_cudnn"):
        monkeypatch.setattr(toolchain, name, getattr(toolchain, name).__wrapped__)
    assert cli.invoke(["doctor"]) == 3
    lines = capsys.readouterr().out.splitlines()
    needed = ("driver", "nvcc", "host compiler", "cuBLAS headers", "cuDNN headers")
    for name in (*needed, "nsys", "ncu", "sandbox"):
        (line,) = [line for line in lines if line.startswith(f"missing  {name} ")]
        assert " install " in line.lower().partition("run: ")[2]
