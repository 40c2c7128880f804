"""Confines a candidate's process. Free of torch."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from stitch_agents.jobs import JobError, Status
from stitch_runtime.build.toolchain import output_of
from stitch_runtime.cache import SHARED_BUILDS, folder

_WRITABLE = (
    *("TMPDIR", "XDG_CACHE_HOME", "STITCH_CACHE_DIR", "CUDA_CACHE_PATH"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)
UNCONFINED = "STITCH_UNCONFINED"
"""Set to 1, it lets a candidate run where no sandbox starts."""
_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


def bubblewrap_mend() -> str:
    """For where it does not start."""
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed. Run: sudo apt-get install bubblewrap"
    if _RESTRICTION.is_file() and _RESTRICTION.read_text().strip() == "1":
        return (
            "bubblewrap is installed, but AppArmor denies it user namespaces. Load the profile "
            "bwrap-userns-restrict, from the package apparmor-profiles."
        )
    return (
        "bubblewrap is installed, but may not make namespaces here. Docker's default seccomp "
        "profile forbids that, and so does the sysctl user.max_user_namespaces=0."
    )


def why_unconfined() -> str:
    return (
        "Neither bubblewrap nor Landlock (Linux 6.2 and libseccomp) works here, so a language "
        f"model's code cannot be confined. {UNCONFINED}=1 accepts running it unconfined. "
        f"{bubblewrap_mend()}"
    )


@dataclass(frozen=True)
class Sandbox:
    """No network, and writes only to a scratch folder."""

    name: Literal["bubblewrap", "Landlock", "none"]

    def command(self, scratch: Path) -> list[str]:
        if self.name == "Landlock":
            script = Path(__file__).with_name("landlock.py")
            return [sys.executable, "-P", str(script), str(scratch)]
        if self.name == "bubblewrap":
            devices = [*Path("/dev").glob("nvidia*"), *Path("/dev").glob("dxg")]
            return [
                *("bwrap", "--unshare-net", "--unshare-pid", "--unshare-ipc", "--die-with-parent"),
                *("--cap-drop", "ALL", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"),
                *(part for device in devices for part in ("--dev-bind", str(device), str(device))),
                *("--tmpfs", "/run", "--bind", str(scratch), str(scratch), "--"),
            ]
        if os.environ.get(UNCONFINED) != "1":
            raise JobError.of(Status.UNDECIDED, "weak-sandbox", why_unconfined())
        return []

    @staticmethod
    def environment(scratch: Path) -> dict[str, str]:
        """Sends the caches that a candidate may fill to the scratch folder.

        Stitch's own reads the real builds too, and starts with a copy of the tuning choices.
        """
        with suppress(shutil.Error):  # another job may be replacing a file
            shutil.copytree(folder("tuning"), scratch / "tuning", dirs_exist_ok=True)
        return dict.fromkeys(_WRITABLE, str(scratch)) | {SHARED_BUILDS: str(folder("builds"))}


@cache
def can_confine_forks() -> bool:
    """A fork that confines itself saves the seconds in which a new interpreter imports torch."""
    try:
        from stitch_agents.jobs import landlock
    except RuntimeError:  # without libseccomp
        return False
    return landlock.stops_signals()


@cache
def find_sandbox() -> Sandbox:
    """The first that really starts here. Under bubblewrap, nsys and compute-sanitizer work too."""
    with tempfile.TemporaryDirectory() as scratch:
        for sandbox in (Sandbox("bubblewrap"), Sandbox("Landlock")):
            command = sandbox.command(Path(scratch))
            if shutil.which(command[0]) and output_of(*command, "echo", "started") == "started\n":
                return sandbox
    return Sandbox("none")
