"""Every candidate in corpus/ gets the verdict that it declares. `--seeds N` repeats each."""

import sys
from pathlib import Path

import pytest

from helpers import codes, job
from stitch_agents.jobs import Settings, Status
from stitch_runtime.importing import import_file

CORPUS = Path(__file__).with_name("corpus")


def candidates():
    sys.path.append(str(CORPUS))
    for path in sorted(CORPUS.glob("*_candidates.py")):
        for name, kind in vars(import_file(path)).items():
            if isinstance(kind, type) and hasattr(kind, "verdict") and name != "Wrong":
                marks = [pytest.mark.gpu] if getattr(kind, "needs_gpu", False) else []
                yield pytest.param(path, kind, id=f"{path.stem[:-11]}.{name}", marks=marks)
    sys.path.remove(str(CORPUS))


@pytest.mark.parametrize(("path", "kind"), list(candidates()))
def test_verdict(pool, path, kind, seed):
    result = job(
        pool,
        "verify",
        path.with_name(path.name.replace("_candidates", "")),
        f"{path}:{kind.__name__}",
        seed=seed,
        keep_seconds=10,  # so no cheat may reach the next candidate's references either
        settings=Settings(**dict(getattr(kind, "settings", ()))),
        sanitize=getattr(kind, "sanitize", False),
    )
    if kind.verdict is None:
        assert result.correct is True, result.findings
        assert result.error <= result.bound
        assert result.coverage == getattr(kind, "coverage", result.coverage)
        assert not hasattr(kind, "warning") or kind.warning in codes(result)
    else:
        undecided = getattr(kind, "undecided", False)
        assert result.status == (Status.UNDECIDED if undecided else Status.WRONG), result.findings
        accepted = [kind.verdict] if isinstance(kind.verdict, str) else kind.verdict
        assert set(accepted) & set(codes(result)), result.findings
        assert result.timing is None
