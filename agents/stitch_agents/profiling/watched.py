"""A recorder in a new interpreter, as a profiler or a sandbox needs it. Free of torch.

A profiler does not pass descriptors on, so the two ends talk through files. The recorder imports
torch and the original at once, and leaves the GPU and the candidate alone until it is wanted.
"""

import fcntl
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

RECORDER = "stitch_agents.profiling.recorder"
KEPT_OUTPUT = 1 << 18
TOO_LONG = "Error: it ran past its time limit."
_PROGRESS = re.compile(r"^(\s*\[\d/\d\] .*|Generat(ing|ed).*|\t.*/nsys\.\S+)\n?", re.MULTILINE)


def wait_for_turn(asked: Path, get_ready: Callable[[], None]) -> dict[str, Any]:
    """In the recorder. Gives the request as it is by then. All get ready beside the first."""
    while not any(asked.parent.glob("*.go")):
        time.sleep(0.02)
    get_ready()
    while not (go := asked.with_suffix(".go")).exists():
        time.sleep(0.02)
    request: dict[str, Any] = json.loads(go.read_text())
    return request


class Watched:
    def __init__(
        self, under: Sequence[str], environment: dict[str, str], request: dict[str, Any]
    ) -> None:
        """Raises `OSError` if the command cannot start."""
        self._asked = Path(request["scratch"], f"{request['tool']}.request")
        self._asked.with_suffix(".go").unlink(missing_ok=True)
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            file = stack.enter_context(self._asked.open("w"))
            json.dump(request, file)
            file.flush()
            fcntl.flock(file, fcntl.LOCK_EX)  # the recorder ends when this is released
            self._process = subprocess.Popen(
                [*under, sys.executable, "-P", "-m", RECORDER, str(self._asked)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | environment,
            )
            self._held = stack.pop_all()

    def run(self, request: dict[str, Any], seconds: float) -> str:
        """Gives what it printed."""
        (draft := self._asked.with_suffix(".draft")).write_text(json.dumps(request))
        draft.replace(self._asked.with_suffix(".go"))
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return TOO_LONG
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - KEPT_OUTPUT, 0))
        return _PROGRESS.sub("", self._log.read().decode(errors="replace"))

    def close(self) -> None:
        self._held.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.terminate()
            self._process.wait(1)
        self._process.kill()
        self._process.wait()
