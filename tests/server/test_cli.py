import json
import subprocess
import sys

import pytest

from helpers import SMALL_MODEL, edit, write
from stitch_server import cli

KEYS = {"correct", "device", "error", "bound", "coverage", "files", "findings"}


def stitch(folder, *arguments):
    command = [sys.executable, "-m", "stitch_server", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_run_then_verify(tmp_path):
    write(tmp_path / "9 model.py", f"print('noise')\n{SMALL_MODEL}")
    ran = stitch(tmp_path, "run", "9 model.py")
    assert ran.returncode == 0 and "Capturing" in ran.stderr and "noise" not in ran.stdout
    for words in (
        "9 model_cuda.cu",
        "through cuBLASLt",
        "against a match tolerance of 1.0e-04",
        "Correct on",
    ):
        assert words in ran.stdout
    assert "eager PyTorch" in ran.stdout or "there is no GPU here" in ran.stdout

    edit(tmp_path / "9 model_cuda.cu", "* 2.0f", "* 2.1f")
    verified = stitch(tmp_path, "verify", "9 model.py:Model", "--json")
    result = json.loads(verified.stdout)
    assert verified.returncode == 1 and result["correct"] is False and result.keys() >= KEYS
    assert result["findings"][0].keys() == {"code", "severity", "message", "file", "line"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run"], "Missing argument"),
        (["run", "absent.py"], "absent.py does not exist"),
        (["run", "."], "is a folder"),
        (["run", __file__, "--precision", "sloppy"], "sloppy"),
        (["verify", __file__, "--inputs", __file__], "FILE:FUNCTION"),
        (["stitch"], "No such command"),
    ],
)
def test_bad_usage_is_status_2_and_still_json(capsys, arguments, words):
    assert cli.invoke([*arguments, "--json"]) == 2
    result = json.loads(capsys.readouterr().out)
    assert result.keys() >= KEYS and result["correct"] is None
    assert words in result["findings"][0]["message"]


def test_the_command_line_imports_neither_torch_nor_pygls():
    script = "import sys; from stitch_server import cli; cli.invoke(['doctor']); "
    script += "assert not {'torch', 'pygls'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
