"""Where a worker was when it died or hung: it prints its stack, and the client finds the line."""

import faulthandler
import os
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

SIGNAL = signal.SIGUSR1
"""Has a worker print its stack, even while it is stuck in native code."""

_STACK = re.compile(r"^Fatal Python error|(?:Current thread \S+|Stack) \(most recent", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_FRAME = re.compile(r'File "(.+)", line (\d+) in ')


@contextmanager
def printing_stack_at_death() -> Iterator[None]:
    faulthandler.enable(all_threads=False)
    faulthandler.register(SIGNAL, all_threads=False)
    leave, worker = os._exit, os.getpid()

    def tell_and_leave(status: int) -> NoReturn:
        if os.getpid() == worker:
            faulthandler.dump_traceback(all_threads=False)
        leave(status)

    os._exit = tell_and_leave
    try:
        yield
    finally:
        os._exit = leave


def read(output: str, folders: Sequence[Path]) -> tuple[str, tuple[str, int] | None]:
    """What it printed before its stack, and the innermost line of that within these folders."""
    start = found.start() if (found := _STACK.search(output)) else len(output)
    for name, line in _FRAME.findall(output, start):
        path = Path(_ESCAPE.sub(lambda code: chr(int(code[0][2:], 16)), name))
        is_installed = "-packages/" in name or re.search(r"/stitch_\w+/|/lib/python3", name)
        if not is_installed and any(map(path.is_relative_to, folders)):
            return output[:start], (str(path), int(line))
    return output[:start], None
