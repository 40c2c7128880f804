"""Stitch as it is installed for a user: from a wheel or a git URL, and away from the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from helpers import ROOT, SMALL_MODEL, write
from stitch_runtime.build import toolchain
from stitch_runtime.errors import MissingToolError

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"env": OUTSIDE} | options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed(requirements):
    """The distributions here that these requirements bring, directly or not."""
    found, waiting = {}, [*map(Requirement, requirements)]
    for wanted in waiting:
        distribution = metadata.distribution(wanted.name)
        for extra in ("", *wanted.extras):
            if (distribution.name, extra) not in found:
                found[distribution.name, extra] = distribution
                more = map(Requirement, distribution.requires or ())
                waiting += (r for r in more if not r.marker or r.marker.evaluate({"extra": extra}))
    return {name: distribution for (name, _), distribution in found.items()}


def environment(folder):
    """A new one with only the declared dependencies. Links to ours stand in for a download."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in needed(PROJECT["project"]["dependencies"]).values():
        record = distribution.read_text("RECORD")
        for top in {re.match("[^/,]*", line)[0] for line in record.splitlines()}:
            if top not in ("..", "__pycache__") and not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return packages


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(clone):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=clone)
    return next(clone.glob("dist/*.whl"))


def as_git_url(clone):
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        run(*git, *arguments, cwd=clone)
    return f"git+{clone.as_uri()}"


def files_under(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder) for path in paths if path.suffix != ".pyc"}


@pytest.mark.parametrize("packed", [as_wheel, as_git_url])
def test_it_runs_once_installed(clone, tmp_path, packed):
    packages, scripts = environment(tmp_path / "env"), tmp_path / "env" / "bin"
    run(sys.executable, "-m", "pip", "--python", scripts / "python", "install", packed(clone))
    shutil.rmtree(clone)
    for package in PACKAGES:  # headers, templates, prompts, notes and data sheets too
        assert files_under(packages / Path(package).name) == files_under(ROOT / package)

    work = write(tmp_path / "work" / "model.py", SMALL_MODEL).parent
    toolkit = OUTSIDE | {"CUDA_HOME": str(toolchain.find_nvcc().path.parent.parent)}
    told = json.loads(run(scripts / "stitch", "run", "model.py", "--json", cwd=work, env=toolkit))
    assert (told["correct"], told["coverage"]) == (True, 1)
    assert "missing-tool" not in [finding["code"] for finding in told["findings"]]
    clients = (
        "import stitch_server.lsp.server, stitch_agents.optimize.driver as m; print(m.__file__)"
    )
    assert run(scripts / "python", "-c", clients, cwd=work).startswith(str(packages))


def test_the_command_for_a_missing_nvcc_brings_all_that_a_build_needs(monkeypatch):
    """The extra `cu13`, which the tests build with, installs these same wheels."""
    monkeypatch.setattr(toolchain, "toolkit_folders", list)
    monkeypatch.setattr(toolchain, "torch_cuda", lambda: None)
    with pytest.raises(MissingToolError) as told:
        toolchain.find_nvcc.__wrapped__()
    python, *words = shlex.split(str(told.value).partition("Run: ")[2])
    assert (python, words[:3]) == (sys.executable, ["-m", "pip", "install"])
    assert all(metadata.version(r.name) in r.specifier for r in map(Requirement, words[3:]))
    extra = PROJECT["project"]["optional-dependencies"]["cu13"]
    assert needed(words[3:]).keys() == needed(extra).keys()
