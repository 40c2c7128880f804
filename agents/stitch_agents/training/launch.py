"""Starts the trainer's processes, and answers what they ask. Free of torch.

Rewards are worked out here, so all ranks share one cache and one queue of workers, and no API key
reaches a process that loads a model.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import util
from pathlib import Path
from typing import Any

from stitch_agents.jobs import JobError, Status
from stitch_agents.jobs.workers.channel import Channel, ChannelError
from stitch_agents.training.folder import Folder
from stitch_runtime.build.toolchain import pip_command

Handlers = Mapping[str, Callable[..., Any]]
"""By the name of a request. Each takes the request's fields, on any thread."""

_TRAINER = "stitch_agents.training.trainer"
_POLL_SECONDS = 0.2
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
_KEEP_MEMORY = (
    f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}:glibc.malloc.hugetlb=1"
)
"""Or else each large tensor's pages are faulted in anew, which is a third of the time on a CPU."""


def check_installed() -> None:
    for package in (name for name in ("trl", "peft") if util.find_spec(name) is None):
        message = f"Training needs {package}. Run: {pip_command('stitch-ls[train]')}"
        raise JobError.of(Status.BAD_INPUT, "missing-tool", message)


def command_for(flags: Sequence[str], ranks: int) -> list[str]:
    """Several ranks, or any flag, go through `accelerate launch`."""
    if ranks < 2 and not flags:
        return [sys.executable, "-P", "-m", _TRAINER]
    spread = [] if flags else ["--multi_gpu"]
    launcher = [sys.executable, "-P", "-m", "accelerate.commands.launch"]
    return [*launcher, "--num_processes", str(max(ranks, 1)), *spread, *flags, "-m", _TRAINER]


def _serve(connection: socket.socket, handlers: Handlers, failures: list[Exception]) -> None:
    with connection, suppress(ChannelError):
        channel = Channel(connection)
        while request := channel.receive():
            try:
                name = request.pop("request")
                if name == "fail":
                    raise JobError.of(Status(request["status"]), "trainer", request["message"])
                answer = handlers[name](**request)
            except Exception as error:
                failures.append(error)
                return
            channel.send({"answer": answer})


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def launch(
    folder: Folder,
    task: dict[str, Any],
    handlers: Handlers,
    gpus: Sequence[str] = (),
    distributed: bool = False,
) -> None:
    """Returns when the task is done. Raises what a handler raised, or why the trainer ended."""
    check_installed()
    environment = _QUIET | {k: v for k, v in os.environ.items() if k != "OPENAI_API_KEY"}
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    else:
        environment.setdefault("GLIBC_TUNABLES", _KEEP_MEMORY)
    flags, ranks = (folder.recipe.model.accelerate, len(gpus)) if distributed else ((), 1)
    log, failures = folder.path / "trainer.log", list[Exception]()
    with (
        tempfile.TemporaryDirectory(prefix="stitch-") as private,
        socket.socket(socket.AF_UNIX) as listener,
        log.open("ab") as output,
    ):
        listener.bind(address := str(Path(private, "socket")))
        listener.listen()
        listener.settimeout(_POLL_SECONDS)
        with subprocess.Popen(
            [*command_for(flags, ranks), address, str(folder.path), json.dumps(task)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        ) as process:
            try:
                while process.poll() is None and not failures:
                    with suppress(TimeoutError):
                        given = (listener.accept()[0], handlers, failures)
                        threading.Thread(target=_serve, args=given, daemon=True).start()
            finally:
                _end(process)
    if failures:
        raise failures[0]
    if process.returncode:
        last = log.read_text("utf-8", "replace").strip()[-600:]
        message = f"The trainer ended with status {process.returncode}. {log} ends:\n{last}"
        raise JobError.of(Status.UNDECIDED, "trainer", message)
