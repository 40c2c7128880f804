"""A recorder in a new interpreter, as a profiler or a sandbox needs it. Free of torch.

A profiler does not pass descriptors on, so the two ends talk through files. The recorder imports
torch and the original at once, and does nothing more until it is given an order.
"""

import fcntl
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

RECORDER = "stitch_agents.profiling.recorder"
KEPT_OUTPUT = 1 << 18
TOO_LONG = "Error: it ran past its time limit."
POLL_SECONDS = 0.02
_PROGRESS = re.compile(r"^(\s*\[\d/\d\] .*|Generat(ing|ed).*|\t.*/nsys\.\S+)\n?", re.MULTILINE)


def orders(asked: Path) -> Iterator[dict[str, Any]]:
    """In the recorder. To ask for the next is to say that the last is done."""
    # It is never closed, so the lock lasts for as long as the process and its CUDA context.
    fcntl.flock(os.open(asked.with_suffix(".alive"), os.O_RDWR), fcntl.LOCK_EX)
    for number in itertools.count():
        asked.with_suffix(f".{number}.done").touch()
        while not (go := asked.with_suffix(f".{number + 1}.go")).exists():
            time.sleep(POLL_SECONDS)
        yield json.loads(go.read_text())


class Watched:
    def __init__(
        self, under: Sequence[str], environment: dict[str, str], request: dict[str, Any]
    ) -> None:
        """Raises `OSError` if the command cannot start.

        bubblewrap ends with the thread that started it, so that thread must last.
        """
        self._asked = Path(tempfile.mkdtemp(dir=request["scratch"]), request["tool"])
        self._orders, self._is_late = 0, False
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            self._alive = stack.enter_context(self._asked.with_suffix(".alive").open("w"))
            self._file = stack.enter_context(self._asked.open("w"))
            json.dump(request, self._file)
            self._file.flush()
            fcntl.flock(self._file, fcntl.LOCK_EX)  # the recorder ends when this is released
            self._process = subprocess.Popen(
                [*under, sys.executable, "-P", "-m", RECORDER, str(self._asked)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | environment,
            )
            self._held = stack.pop_all()

    def tell(self, order: str, request: dict[str, Any]) -> None:
        self._orders += 1
        draft = self._asked.with_suffix(".draft")
        draft.write_text(json.dumps(request | {"order": order}))
        draft.replace(self._asked.with_suffix(f".{self._orders}.go"))

    def is_idle(self) -> bool:
        """Whether it has done its imports, and all that it was told."""
        return self._asked.with_suffix(f".{self._orders}.done").exists()

    def has_left_gpu(self) -> bool:
        """Whether the recorder has ended, though its profiler may still be writing a report."""
        if not self._asked.with_suffix(".0.done").exists():
            return False
        try:
            fcntl.flock(self._alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """Or until the command has ended. One that is late is stopped."""
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and not until():
            if time.monotonic() > deadline:
                self._is_late = True
                self._stop()
            time.sleep(POLL_SECONDS)

    def output(self) -> str:
        if self._is_late:
            return TOO_LONG
        log = self._log.fileno()
        printed = os.pread(log, KEPT_OUTPUT, max(os.fstat(log).st_size - KEPT_OUTPUT, 0))
        return _PROGRESS.sub("", printed.decode(errors="replace"))

    def _stop(self) -> None:
        self._file.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.terminate()
            self._process.wait(1)
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        with self._held:
            self._stop()
