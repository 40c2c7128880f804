"""The language server's start, latency and memory, and the time from a save to its verdict.

python benchmarks/editor.py                        # start, code actions and memory
python benchmarks/editor.py --save 9_ResNet18.py   # from saving an edited kernel to its verdicts
"""

import argparse
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from stitch_runtime.source.definitions import definitions

Message = dict[str, Any]

EXAMPLE = Path(__file__).parent.parent / "examples" / "residual_net.py"
LINES, STARTS, KEYSTROKES = 5000, 10, 300
IDLE_SECONDS = 15
LAYER = '''
class Layer{n}(Base):
    """The layer numbered {n}."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)  # before the matmul
        self.out = nn.Linear(width, width, bias={n} % 2 == 0)

    def forward(self, x):
        return x + self.out(self.norm(x)).relu()

'''


class Server:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._pid, self._in, self._out = process.pid, process.stdin, process.stdout
        self._ids = itertools.count()
        self.answered = set[int]()

    def send(self, **message: Any) -> None:
        data = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._in.write(b"Content-Length: %d\r\n\r\n%b" % (len(data), data))
        self._in.flush()

    def ask(self, method: str, **params: Any) -> int:
        self.send(id=(number := next(self._ids)), method=method, params=params or None)
        return number

    def wait(self, is_wanted: Callable[[Message], bool]) -> Message:
        while True:
            headers = b"".join(iter(lambda: self._out.readline().strip(), b""))
            if not (length := re.search(rb"Length: (\d+)", headers)):
                raise SystemExit("The server has ended.")
            message: Message = json.loads(self._out.read(int(length[1])))
            if "method" not in message:
                self.answered.add(message["id"])
            elif "id" in message:
                self.send(id=message["id"], result=None)
            if is_wanted(message):
                return message

    def call(self, method: str, **params: Any) -> Any:
        number = self.ask(method, **params)
        return self.wait(lambda message: message.get("id") == number)["result"]

    def tell(self, event: str, path: Path, text: str = "") -> None:
        document = {"uri": path.as_uri(), "languageId": "", "version": 1}
        params: Message = {"textDocument": document | ({"text": text} if event == "Open" else {})}
        params |= {"contentChanges": [{"text": text}]} if event == "Change" else {}
        self.send(method=f"textDocument/did{event}", params=params)

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6

    def holds_a_gpu(self) -> bool:
        """Whether any process that it started has a CUDA context."""
        for process in psutil.Process(self._pid).children(recursive=True):
            with suppress(OSError):
                files = Path(f"/proc/{process.pid}/fd").iterdir()
                if any(file.readlink().name == "nvidia-uvm" for file in files):
                    return True
        return False


@contextmanager
def serving(root: Path, **preferences: object) -> Iterator[Server]:
    """Once it has answered `initialize`."""
    command = [sys.executable, "-P", "-m", "stitch_server", "serve"]
    environment = os.environ | {"XDG_STATE_HOME": str(root / ".state")}
    with subprocess.Popen(command, stdin=-1, stdout=-1, env=environment) as process:
        server = Server(process)
        server.call(
            "initialize",
            rootUri=root.as_uri(),
            capabilities={"window": {"workDoneProgress": True}},
            initializationOptions=dict(preferences, onSave="verify", optimizeAfterStitching=False),
        )
        server.send(method="initialized", params={})
        yield server
        server.call("shutdown")
        server.send(method="exit")


def starts(root: Path) -> None:
    seconds = []
    for _ in range(STARTS):
        began = time.perf_counter()
        with serving(root):
            seconds.append(time.perf_counter() - began)
    print(f"initialize: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


def code_actions(root: Path) -> None:
    """Each is timed from the edit before it, so nothing about the file can have been kept."""
    (root / "base.py").write_text("from torch import nn\nclass Base(nn.Module): pass\n")
    layers = (LAYER.format(n=n) for n in range(LINES // LAYER.count("\n") + 1))
    text, large = (
        "from base import Base\nfrom torch import nn\n" + "".join(layers),
        root / "large.py",
    )
    large.write_text(text)
    model, times, job = Path(shutil.copy(EXAMPLE, root)), [], None
    with serving(root) as server:
        server.tell("Open", large, text)
        for count in range(KEYSTROKES):
            if job is None or job in server.answered:
                run = {"command": "stitch.run", "arguments": [model.as_uri(), "Model"]}
                job = server.ask("workspace/executeCommand", **run)
            layer = count * 37 % (LINES // LAYER.count("\n"))
            at = {"line": 3 + layer * LAYER.count("\n"), "character": 0}
            typed = text.replace(f"bias={layer} %", f"bias=max({count}, ", 1)
            began = time.perf_counter()
            server.tell("Change", large, typed)
            (action,) = server.call(
                "textDocument/codeAction",
                textDocument={"uri": large.as_uri()},
                range={"start": at, "end": at},
                context={"diagnostics": []},
            )
            times.append((time.perf_counter() - began) * 1e3)
            assert action["command"]["arguments"][1] == f"Layer{layer}"
            server.call("textDocument/codeLens", textDocument={"uri": large.as_uri()})
            time.sleep(0.1)
        median, high = statistics.median(times), statistics.quantiles(times, n=20)[-1]
        print(f"code actions: median {median:.0f} ms, 95th percentile {high:.0f} ms")
        print(f"peak memory of the server: {server.peak_megabytes():.0f} MB")


def edited(text: str, number: int, *, launcher: bool) -> tuple[str, str]:
    """With a new line in one kernel, which no build has seen, and that kernel's name."""
    pieces = definitions(text)
    kernels = [piece for piece in pieces if piece.is_kernel and "prepare" not in (piece.name or "")]
    kernel = kernels[number * 3 % len(kernels)]
    line = f"  if (blockIdx.z == {2**16 + time.time_ns() % 2**30}) __threadfence();\n"
    changed = kernel.text.removesuffix("}") + line + "}"
    following = pieces[pieces.index(kernel) + 1].text
    after = following.replace(") {\n", f") {{\n  static_assert({time.time_ns()});\n", launcher)
    return text.replace(kernel.text + following, changed + after), kernel.name or ""


def save(server: Server, cuda: Path, text: str) -> None:
    began = time.perf_counter()
    cuda.write_text(text)
    server.tell("Save", cuda)
    said = ""
    while not re.match(r"Verify \w+, in", said):
        told = server.wait(lambda message: "params" in message)["params"] or {}
        if said := told.get("value", {}).get("message") or told.get("message", ""):
            print(f"  {time.perf_counter() - began:5.2f} s  {said}")
    if "Correct" not in said:
        shown = server.wait(lambda message: bool(message.get("params", {}).get("diagnostics")))
        raise SystemExit(shown["params"]["diagnostics"][0]["message"])


def saves(root: Path, module: Path, count: int, pause: float) -> None:
    """Every third edit changes the kernel's launcher too."""
    source, keep = Path(shutil.copy(module, root / "model.py")), pause + IDLE_SECONDS
    with serving(root, keepSeconds=keep) as server:
        run = {"command": "stitch.run", "arguments": [source.as_uri(), "Model"]}
        result = server.call("workspace/executeCommand", **run)
        if not result["correct"]:
            raise SystemExit(f"The module was not stitched: {result['findings']}")
        cuda = Path(result["files"]["cuda"])
        server.tell("Open", cuda, text := cuda.read_text())
        time.sleep(1)
        for number in range(count):
            text, kernel = edited(text, number, launcher=number % 3 == 2)
            began = time.perf_counter()
            server.tell("Change", cuda, text)
            if number == 0:
                server.wait(lambda message: "Ready for a save" in str(message))
                print(f"ready {time.perf_counter() - began:.1f} s after the first keystroke")
            time.sleep(pause)
            print(f"an edit of {kernel}" + " and its launcher" * (number % 3 == 2))
            save(server, cuda, text)
        if server.holds_a_gpu():
            began = time.perf_counter()
            while server.holds_a_gpu():
                if time.perf_counter() - began > 2 * keep:
                    raise SystemExit("The idle server still holds the GPU.")
                time.sleep(0.1)
            print(f"the GPU is free after {time.perf_counter() - began:.1f} s, keeping {keep:g} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, metavar="FILE", help="a file with a class Model")
    parser.add_argument("--count", type=int, default=3, help="how many saves")
    parser.add_argument("--pause", type=float, default=10, help="seconds of typing before each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.save:
            saves(Path(folder), options.save, options.count, options.pause)
        else:
            starts(Path(folder))
            code_actions(Path(folder))


if __name__ == "__main__":
    main()
