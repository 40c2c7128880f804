import pytest

from helpers import write
from stitch_agents.jobs import JobError, Settings, Target
from stitch_agents.jobs.settings import read_settings


@pytest.fixture
def read(tmp_path):
    write(tmp_path / "inputs.py", "")
    model = write(tmp_path / "src" / "model.py", "")

    def run(text, name=None):
        (tmp_path / "pyproject.toml").write_bytes(text.encode())
        return read_settings(Target(str(model), name))

    return run


def test_values_are_read_through_a_bom_and_crlf(read, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_DIR", "/models")
    text = '\ufeff[tool.stitch]\r\ntimeout = 5\r\ninputs = "inputs.py:make"\r\n'
    text += 'environment = ["MODEL_DIR"]'
    assert read(text) == Settings(
        Target(str(tmp_path / "inputs.py"), "make"), 5, None, {"MODEL_DIR": "/models"}
    )


@pytest.mark.parametrize(("name", "function"), [("A", "a"), ("B", "rest"), (None, "rest")])
def test_inputs_can_differ_by_target(read, name, function):
    table = (
        '[tool.stitch.inputs]\n"src/model.py:A" = "inputs.py:a"\n"src/model.py" = "inputs.py:rest"'
    )
    assert read(table, name).inputs.name == function


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("time_out = 3", "Did you mean 'timeout'"),
        ('timeout = "3"', "timeout should be a valid number, not '3'"),
        ('inputs = "inputs.py"', "FILE:FUNCTION"),
        ('inputs = "absent.py:f"', "does not exist"),
        ('environment = ["OPENAI_API_KEY"]', "secret"),
        ("timeout = = 3", "cannot be read"),
    ],
)
def test_a_bad_setting_is_named_on_its_line(read, line, words):
    with pytest.raises(JobError, match=words) as refusal:
        read(f"[project]\n[tool.stitch]\n{line}\n")
    assert refusal.value.findings[0].line == 3
