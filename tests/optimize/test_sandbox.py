import socket
import subprocess
import sys

import pytest

from stitch_agents.jobs.sandbox import Sandbox
from stitch_runtime.build.toolchain import output_of


@pytest.mark.parametrize("name", ["bubblewrap", "unshare"])
def test_a_sandbox_has_a_loopback_for_nsys_and_it_is_not_the_machines(name, tmp_path):
    command = Sandbox(name, True, name == "bubblewrap").command(tmp_path)
    if not output_of(*command, "echo", "started"):
        pytest.skip(f"{name} cannot start here")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        code = f"""
import socket
with socket.create_server(("127.0.0.1", 0)) as own:
    socket.create_connection(own.getsockname())
print("reached its own", flush=True)
socket.create_connection({ours.getsockname()})
"""
        done = subprocess.run(
            [*command, sys.executable, "-c", code], capture_output=True, text=True
        )
    assert done.stdout == "reached its own\n" and "Connection refused" in done.stderr
