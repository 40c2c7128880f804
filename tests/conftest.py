import os

import pytest
import torch

from stitch_agents.workers.pool import Pool

# Tests run side by side, and so do the workers that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="seeds for the Verifier's corpus")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(1, metafunc.config.getoption("seeds") + 1))


def pytest_collection_modifyitems(items):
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


@pytest.fixture(scope="session")
def pool():
    with Pool() as warm:
        yield warm
