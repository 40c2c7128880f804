import pytest

from loop_cases import Remembering
from stitch_agents.jobs.runners.local import LocalRunner
from stitch_agents.llm import client


@pytest.fixture(scope="session")
def real(pool):
    """For `loop_cases.MODEL` alone."""
    return Remembering(LocalRunner(pool))


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """No test meets the settings, the memory or the model of whoever runs it."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("STITCH_DATA_DIR", str(home / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY", "STITCH_MODEL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(client, "FIRST_WAIT", 0.001)
    return home
