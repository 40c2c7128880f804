"""The loop against a real server with a real model, which is far too small to be of any use."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from helpers import job, write
from loop_cases import MODEL
from stitch_agents.llm.log import Transcript
from stitch_server.cli import invoke

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def server(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = free.getsockname()
    command = [Path(sys.executable).with_name("transformers"), "serve", NAME, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", address[0], "--port", str(address[1])]
    log = tmp_path / "server.log"
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            while "Uvicorn running" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield f"http://{address[0]}:{address[1]}/v1"
        finally:
            process.kill()


@pytest.mark.slow
def test_poor_replies_leave_the_verified_program_intact(server, pool, tmp_path, capsys):
    source = write(tmp_path / "model.py", MODEL)
    assert job(pool, "run", source).correct
    before = {path: path.read_bytes() for path in tmp_path.glob("model_cuda.*")}
    model = ["--model", NAME, "--base-url", server, "--reply-tokens", "40"]
    assert invoke(["optimize", str(source), *model, "--iterations", "2", "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    assert told["correct"] is True and told["best"] is None and len(told["attempts"]) == 2
    assert {path: path.read_bytes() for path in before} == before
    exchanges = Transcript(Path(told["log"])).of("exchange")
    assert [exchange["role"] for exchange in exchanges][:2] == ["planner", "coder"]
    assert all(exchange["text"] and exchange["reply_tokens"] <= 40 for exchange in exchanges)
