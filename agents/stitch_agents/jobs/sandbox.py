"""Confines a candidate's process, as far as this system allows. Free of torch."""

import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from stitch_runtime.build.toolchain import output_of
from stitch_runtime.cache import folder

_WRITABLE = (
    *("TMPDIR", "XDG_CACHE_HOME", "STITCH_CACHE_DIR", "CUDA_CACHE_PATH"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)
# nsys talks to its own helper over loopback, and in a new namespace that starts switched off.
# bubblewrap does this by itself. It is the namespace's own, and leads nowhere on the machine.
_OWN_LOOPBACK = """
import contextlib, fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
with contextlib.suppress(OSError), socket.socket() as handle:
    fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""


@dataclass(frozen=True)
class Sandbox:
    name: str
    blocks_network: bool
    confines_writes: bool

    def command(self, scratch: Path) -> list[str]:
        if self.confines_writes:
            devices = [*Path("/dev").glob("nvidia*"), *Path("/dev").glob("dxg")]
            return [
                *("bwrap", "--unshare-net", "--unshare-pid", "--unshare-ipc", "--die-with-parent"),
                *("--cap-drop", "ALL", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"),
                *(part for device in devices for part in ("--dev-bind", str(device), str(device))),
                *("--tmpfs", "/run", "--bind", str(scratch), str(scratch), "--"),
            ]
        if not self.blocks_network:
            return []
        loopback = [sys.executable, "-I", "-S", "-c", _OWN_LOOPBACK]
        return ["unshare", "--map-root-user", "--net", "--", *loopback]

    @staticmethod
    def environment(scratch: Path) -> dict[str, str]:
        """Sends the caches that a candidate may fill to the scratch folder.

        Stitch's own starts with links to the real builds, and a copy of the tuning choices.
        """
        (scratch / "builds").mkdir(exist_ok=True)
        for built in filter(Path.is_file, folder("builds").iterdir()):
            with suppress(FileExistsError):
                (scratch / "builds" / built.name).symlink_to(built.absolute())
        with suppress(shutil.Error):  # another job may be replacing a file
            shutil.copytree(folder("tuning"), scratch / "tuning", dirs_exist_ok=True)
        return dict.fromkeys(_WRITABLE, str(scratch))

    def describe(self) -> str:
        network = "no network" if self.blocks_network else "the network is reachable"
        writes = (
            "writes confined to a scratch folder"
            if self.confines_writes
            else "writes are not confined"
        )
        return f"{self.name}: {network}, {writes}"


@cache
def find_sandbox() -> Sandbox:
    """The strongest that really starts here."""
    with tempfile.TemporaryDirectory() as scratch:
        for sandbox in (Sandbox("bubblewrap", True, True), Sandbox("unshare", True, False)):
            command = sandbox.command(Path(scratch))
            if shutil.which(command[0]) and output_of(*command, "echo", "started"):
                return sandbox
    return Sandbox("none", False, False)
