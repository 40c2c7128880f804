import os
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from helpers import write
from stitch_agents.jobs import Target
from stitch_agents.jobs.runners.local import LocalRunner
from stitch_agents.training import evaluation, pipeline, stages
from stitch_agents.training.data.making import DataMaker
from stitch_agents.training.folder import Folder
from stitch_agents.training.reward.checker import Checker
from training_cases import POINTWISE, UNKNOWN_OPERATORS, Parcelled, recipe

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def runner(pool):
    return Parcelled(LocalRunner(pool))


@pytest.fixture(scope="session")
def prepared(tmp_path_factory, runner):
    """A data set of two problems. Tests that only grade share it, and so its verdicts."""
    root = tmp_path_factory.mktemp("prepared")
    folder = Folder(root / "training")
    folder.begin(write(root / "recipe.toml", recipe()))
    texts = {"a": POINTWISE, "b": UNKNOWN_OPERATORS}
    files = [write(root / name / "model.py", text) for name, text in texts.items()]
    DataMaker(Checker(folder, runner)).make([Target(str(file)) for file in files])
    return folder


@pytest.fixture
def copy_with(prepared, tmp_path, runner, monkeypatch):
    """Gives a copy of that data set with another recipe. Commands use the warm workers."""
    monkeypatch.setattr(pipeline, "open_runner", lambda *_: nullcontext(runner))
    monkeypatch.setenv("STITCH_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def copy(text):
        path = shutil.copytree(prepared.path, tmp_path / "copy", dirs_exist_ok=True)
        write(path / "recipe.toml", text)
        return Folder(path)

    return copy


@pytest.fixture
def in_process(monkeypatch):
    """The trainer runs here, which saves importing TRL for each command. Gives a way back."""
    from stitch_agents.training.trainer import learning, weights

    def launch(folder, task, handlers, *_, **__):
        client = SimpleNamespace(ask=lambda request, **fields: handlers[request](**fields))
        name = task.pop("do")
        (getattr(learning, name, None) or getattr(weights, name))(folder, client, **task)

    real = stages.launch
    for module in (stages, evaluation, pipeline):
        monkeypatch.setattr(module, "launch", launch)
    return lambda: monkeypatch.setattr(stages, "launch", real)
