"""A template process that has imported torch and nothing of the user's, and forks fresh workers.

So a worker starts in milliseconds and is never used twice. Each has a monitor, which enforces its
limits and ends its whole session when asked to, or when the process that asked for it dies.
"""

import importlib
import json
import os
import re
import select
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NoReturn

from stitch_agents.jobs.workers import crash_stack
from stitch_agents.jobs.workers.channel import Channel, ChannelError

MAX_OUTPUT = 64 << 20
KEPT_OUTPUT = 1 << 20
_PAGE = os.sysconf("SC_PAGE_SIZE")
_STACK, _PAUSE, _RESUME = b"?", b"-", b"+"
"""What a monitor can be asked."""


@dataclass(frozen=True)
class Request:
    module: str
    """Its `main` is called with the worker's channel."""
    folder: str
    environment: dict[str, str] = field(default_factory=dict)
    memory_limit_gb: float | None = None
    under: list[str] = field(default_factory=list)
    """A command, such as a sandbox, to run a new interpreter under."""
    confined_to: str | None = None
    """The scratch folder of a worker that confines itself with Landlock."""


@dataclass(frozen=True)
class Ending:
    reason: str
    """One of "exit", "signal", "memory", "output" or "stopped"."""
    code: int
    output: str
    """The end of what it printed."""

    def describe(self) -> str:
        if self.reason == "signal":
            return f"died of {signal.Signals(self.code).name} ({signal.strsignal(self.code)})"
        return {
            "exit": f"exited with status {self.code}",
            "memory": f"used more than its {self.code / 2**30:.1f} GB of memory",
            "output": f"printed more than {MAX_OUTPUT >> 20} MB",
            "stopped": "stopped answering",
        }[self.reason]


class Worker:
    def __init__(self, template: "Template", request: Request) -> None:
        (ours, theirs), (self._status, monitor) = socket.socketpair(), socket.socketpair()
        self.channel = Channel(ours)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._ending: Ending | None = None
        self._template = template
        with theirs, monitor:
            template.submit(request, [theirs.fileno(), monitor.fileno(), self._log.fileno()])

    def interrupt(self) -> None:
        """Ask for its end, from any thread, without waiting."""
        with suppress(OSError):
            self._status.shutdown(socket.SHUT_WR)

    def ask_for_stack(self) -> None:
        """Have it print where it is, and then end."""
        with suppress(OSError):
            self._status.send(_STACK)

    def set_paused(self, is_paused: bool) -> None:
        """From any thread. The programs that it has started pause with it."""
        with suppress(OSError):
            self._status.send(_PAUSE if is_paused else _RESUME)

    def has_ended(self) -> bool:
        return self._ending is not None or bool(select.select([self._status], [], [], 0)[0])

    def dismiss(self, grace: float) -> Ending:
        """Close its channel, and let it end by itself."""
        self.channel.socket.close()
        return self.stop(grace)

    def has_flooded(self) -> bool:
        return os.fstat(self._log.fileno()).st_size > MAX_OUTPUT

    def stop(self, grace: float = 0) -> Ending:
        """End it and all that it started, unless it ends by itself within `grace` seconds."""
        if self._ending is None:
            select.select([self._status], [], [], grace)
            self.interrupt()
            try:
                report = Channel(self._status).receive()
            except ChannelError:
                report = {"reason": "stopped", "code": 0}
            size = os.fstat(self._log.fileno()).st_size
            output = os.pread(self._log.fileno(), KEPT_OUTPUT, max(size - KEPT_OUTPUT, 0)).decode(
                errors="replace"
            )
            reason = "output" if self.has_flooded() else report["reason"]
            self._ending = Ending(reason, report["code"], output)
            self._template.binaries.update(report.get("binaries", ()))
            for resource in (self._status, self.channel.socket, self._log):
                resource.close()
        return self._ending


class Template:
    """Our end of a template process, which ends when this is closed."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.binaries = set[str]()
        """The files whose machine code its workers had loaded when they were stopped."""

    @staticmethod
    def fork(closing: socket.socket) -> "Template":
        """A copy of this process as it is now. It must not have used CUDA or threads yet."""
        ours, theirs = packet_pair()
        if os.fork() == 0:
            ours.close()
            closing.close()
            _exit_after(lambda: serve(theirs))
        theirs.close()
        return Template(ours)

    def apart(self) -> "Template":
        """For workers whose binaries are not to count among this one's."""
        return Template(self._socket)

    def submit(self, request: Request, descriptors: list[int]) -> None:
        with suppress(ConnectionError):  # the worker's channel then reads as closed
            socket.send_fds(self._socket, [json.dumps(asdict(request)).encode()], descriptors)

    def close(self) -> None:
        self._socket.close()


def packet_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _exit_after(body: Callable[[], object]) -> NoReturn:
    """A forked process must never return into its parent's code."""
    status = 1
    try:
        body()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def serve(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # monitors need no waiting for
    while True:
        data, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, 3)
        if not data:
            return
        if os.fork() == 0:
            connection.close()
            _exit_after(lambda: _monitor(Request(**json.loads(data)), *descriptors))  # noqa: B023
        for descriptor in descriptors:
            os.close(descriptor)


def _session(leader: int) -> Iterator[tuple[int, int]]:
    """The id and resident bytes of each process in the leader's session."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError, IndexError):
            if os.getsid(pid) == leader:
                yield pid, int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * _PAGE


def loaded_binaries(pid: int) -> set[str]:
    """As the kernel has them. One that was replaced after loading ends in " (deleted)"."""
    try:
        mappings = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
    except OSError:
        return set()
    return set(re.findall(r"(?m)^\S+ r-xp \S+ \S+ \S+ +(/.*)$", mappings))


def _await_stack(pid: int, log: int) -> None:
    size, deadline = os.fstat(log).st_size, time.monotonic() + 2
    os.kill(pid, crash_stack.SIGNAL)
    while os.fstat(log).st_size == size and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)


def _answer(pid: int, status: int, log: int) -> bool:
    """Does what was asked, and says whether the worker is to live on."""
    with suppress(OSError):
        if (asked := os.read(status, 1)) == _STACK:
            _await_stack(pid, log)
        elif asked:
            with suppress(ProcessLookupError):  # it has no group yet
                os.killpg(pid, signal.SIGSTOP if asked == _PAUSE else signal.SIGCONT)
            return True
    return False


def _monitor(request: Request, channel: int, status: int, log: int) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (pid := os.fork()) == 0:
        os.close(status)
        _exit_after(lambda: _work(request, channel, log))
    os.close(channel)
    machine = os.sysconf("SC_PHYS_PAGES") * _PAGE
    limit = int(request.memory_limit_gb * 2**30) if request.memory_limit_gb else None

    reason, code = "", 0
    while not reason:
        asked = select.select([status], [], [], 0.1)[0]
        # The worker is left unreaped, so that its id cannot be reused before the kill below.
        if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            reason, code = "exit" if ended.si_code == os.CLD_EXITED else "signal", ended.si_status
        elif asked:
            reason = "" if _answer(pid, status, log) else "stopped"
        elif os.fstat(log).st_size > MAX_OUTPUT:
            reason = "output"
        elif (used := sum(size for _, size in _session(pid))) > (limit or machine * 0.8):
            machine = os.sysconf("SC_PHYS_PAGES") * _PAGE  # a virtual machine's memory can grow
            if used > (code := limit or int(machine * 0.8)):
                reason = "memory"
    binaries = [file for member, _ in _session(pid) for file in loaded_binaries(member)]
    for member in (pid, -pid, *(member for member, _ in _session(pid))):
        with suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)
    os.waitpid(pid, 0)
    report = {"reason": reason, "code": code, "binaries": binaries}
    with suppress(ChannelError):
        Channel(socket.socket(fileno=status)).send(report)


def _work(request: Request, channel: int, log: int) -> None:
    os.setsid()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(request.folder)
    os.environ.update(request.environment)
    # Bytecode would litter the user's folders, and can hide a quick edit.
    sys.dont_write_bytecode = True
    os.set_inheritable(channel, bool(request.under))
    if request.confined_to:
        from stitch_agents.jobs import landlock  # which needs libseccomp

        landlock.confine(request.confined_to)
        tempfile.tempdir = None  # the template's is out of reach
    if request.under:
        command = [
            *request.under,
            sys.executable,
            "-P",
            "-m",
            __name__,
            request.module,
            str(channel),
        ]
        os.execvp(command[0], command)
    _enter(request.module, channel)


def _enter(module: str, channel: int) -> None:
    with suppress(ChannelError):
        importlib.import_module(module).main(Channel(socket.socket(fileno=channel)))


if __name__ == "__main__":
    _exit_after(lambda: _enter(sys.argv[1], int(sys.argv[2])))
