import gc
import os
import shutil
import zlib
from contextlib import nullcontext
from dataclasses import replace

import hypothesis
import pytest
import torch

from helpers import SMALL_MODEL, job, module_source, write
from stitch_agents.jobs.workers.pool import Pool
from stitch_agents.models.under_test import seed_everything

# Tests run side by side, and so do the workers that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# A third less time to compile, and a fifth more to run, which suits programs as small as these.
os.environ.setdefault("STITCH_HOST_FLAGS", "-O1 -finline-functions -finline-small-functions")
if not torch.cuda.is_available():  # nvcc's code will not run, and optimising it is half its time
    os.environ.setdefault("NVCC_APPEND_FLAGS", "--Ofast-compile=max -Xcompiler=-O0")
gc.set_threshold(50_000)  # tracing makes millions of objects, and few cycles
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="seeds for the Verifier's corpus")
    parser.addoption("--data-seed", type=int, default=0, help="gives every test other random data")


def seed_for(name, config):
    """Each file, fixture and test has its own data, whatever ran before it in this process."""
    return zlib.crc32(name.encode(), config.getoption("data_seed"))


def pytest_collectstart(collector):
    seed_everything(seed_for(collector.nodeid, collector.config))


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    seed_everything(seed_for(fixturedef.argname, request.config))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    seed_everything(seed_for(item.name, item.config))


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(1, metafunc.config.getoption("seeds") + 1))


def pytest_collection_modifyitems(items):
    # Quick files last, so that no core waits for another at the end.
    items.sort(key=lambda item: item.path.stem in ("test_client", "test_fuzz", "test_syntax"))
    gc.freeze()  # what the test files imported is no garbage
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where a generated module runs: the host shim, and the GPU if there is one."""
    return request.param


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setenv("STITCH_STRICT", "1")
    monkeypatch.setenv("STITCH_POISON", "1")
    with torch.no_grad():
        yield


@pytest.fixture
def optimising_nvcc(monkeypatch):
    monkeypatch.delenv("NVCC_APPEND_FLAGS", raising=False)


@pytest.fixture(scope="session")
def pool():
    with Pool() as warm:
        yield warm


@pytest.fixture
def seeded_pool(pool, request, monkeypatch):
    """A job that would take a fresh seed gets the test's."""
    start, seed = pool.start, seed_for(request.node.name, request.config)
    monkeypatch.setattr(
        pool, "start", lambda job: start(replace(job, seed=seed) if job.seed is None else job)
    )
    return pool


@pytest.fixture
def warm_commands(seeded_pool, monkeypatch):
    """Commands that are invoked in this process use the warm pool, and start none of their own."""
    for command in ("agents.jobs.runners", "server.commands.bench", "server.commands.common"):
        monkeypatch.setattr(f"stitch_{command}.Pool", lambda: nullcontext(seeded_pool))


@pytest.fixture
def served(seeded_pool, strict, monkeypatch):
    """`stitch(model)` uses the warm pool, and a call that it cannot serve raises."""
    monkeypatch.setattr("stitch_agents.serving.store._pool", lambda _: seeded_pool)


@pytest.fixture
def scripted_programs(strict, monkeypatch):
    """`stitch(model)` runs each graph's source in PyTorch, and compiles nothing. Lists them."""
    graphs = []

    def run(program, inputs, arguments, _):
        if program._generated is None:
            exec(program._graph.source, names := {})
            program._generated = names["Model"]
            graphs.append(program._graph)
        return program._generated(program._aliases(program._weights(inputs)))(*arguments)

    monkeypatch.setattr("stitch_agents.serving.program.Program.start", lambda *_: None)
    monkeypatch.setattr("stitch_agents.serving.program.Program.run", run)
    return graphs


@pytest.fixture(scope="session")
def small_project(pool, tmp_path_factory):
    """A folder with `SMALL_MODEL` and its verified pair, which no test may change."""
    source = write(tmp_path_factory.mktemp("pair") / "model.py", SMALL_MODEL)
    assert job(pool, "run", source).correct
    return source.parent


@pytest.fixture
def moved(small_project, tmp_path):
    """The source in a copy of that, so that each test also shows that a pair can be moved."""
    return shutil.copytree(small_project, tmp_path / "moved à") / "model.py"


@pytest.fixture
def verify(pool, tmp_path):
    """Verifies one body of `forward` against another."""

    def run(reference, candidate=None, options=None, **shape):
        original = write(tmp_path / "model.py", module_source(reference, **shape))
        text = module_source(candidate or reference, "ModelNew", **shape)
        return job(pool, "verify", original, write(tmp_path / "new.py", text), **options or {})

    return run
