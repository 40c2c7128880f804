"""Runs the problems, and keeps their rows in a file so that a run can resume. Free of torch."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from stitch_agents.bench.chart import chart
from stitch_agents.bench.records import PEERS, Row, totals
from stitch_agents.jobs import (
    Bench,
    Job,
    JobError,
    Measured,
    Precision,
    Run,
    Status,
    Target,
    parse,
)
from stitch_agents.jobs.runners.base import Runner
from stitch_agents.jobs.settings import read_settings
from stitch_agents.jobs.versions import code_version
from stitch_runtime.cache import digest
from stitch_runtime.support import write_atomically

FORMAT = 1
_HAS_INPUTS = re.compile(rb"(?m)def get_inputs\(|^get_inputs\b.*=|^from .* import .*\bget_inputs\b")
Peers = Literal["time", "reuse", "none"]
Stage = Literal["verified", "timed"]


def problems_in(paths: Sequence[str]) -> list[Target]:
    """Each file, and each folder's files that have example inputs, in numerical order."""

    def natural(path: Path) -> list[object]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]

    found = []
    for given in paths:
        if not Path(given).is_dir():
            found.append(Target.parse(given))
            continue
        files = [
            f
            for f in sorted(Path(given).glob("*.py"), key=natural)
            if _HAS_INPUTS.search(f.read_bytes())
        ]
        if not files:
            message = f"{given} holds no Python file with get_inputs()."
            raise JobError.of(Status.BAD_INPUT, "no-such-file", message)
        found += (Target.parse(str(file)) for file in files)
    return list(dict.fromkeys(found))


def _name(target: Target) -> str:
    return f"{target.path.parent.name}/{target.path.stem}" + f":{target.name}" * bool(target.name)


def _only(measured: Measured, peers: Sequence[str]) -> Measured:
    """The times of those of these peers that were timed both ways."""
    kept = [peer for peer in peers if peer in measured.queued_ms]
    queued = {peer: measured.queued_ms[peer] for peer in kept}
    return Measured({peer: measured.ms[peer] for peer in kept}, queued_ms=queued)


@dataclass
class Suite:
    runner: Runner
    out: Path
    precision: Precision = "match"
    peers: Peers = "time"
    on_row: Callable[[Row, Stage], None] = lambda _, __: None
    against: Sequence[str] = PEERS

    def __post_init__(self) -> None:
        self.file = self.out / "results.json"
        self._lock, self._cancelled = threading.Lock(), threading.Event()
        self._rows = self._read()

    def _read(self) -> dict[str, Row]:
        if not self.file.exists():
            return {}
        try:
            stored = json.loads(self.file.read_bytes())
            if stored["format"] > FORMAT:
                raise ValueError(f"its format {stored['format']} needs a newer Stitch")
            return {row["problem"]: parse(Row, row) for row in stored["rows"]}
        except (OSError, ValueError, KeyError, TypeError) as error:
            message = f"This is no result file that can be resumed ({error}). Choose another --out."
            raise JobError.of(Status.BAD_INPUT, "bad-results", message, self.file) from error

    def _write(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The totals are of `rows`. Earlier runs' other problems are kept beside them."""
        report = {"format": FORMAT, "precision": self.precision, "totals": totals(rows)}
        stored = report | {"rows": [asdict(row) for row in self._rows.values()]}
        texts = {self.file: json.dumps(stored, indent=1), self.out / "chart.svg": chart(rows)}
        try:
            write_atomically({path: text.encode() for path, text in texts.items()})
        except OSError as error:
            message = f"{self.out} cannot be written to: {error.strerror}."
            raise JobError.of(Status.BAD_INPUT, "cannot-write", message) from error
        return report | {"rows": [asdict(row) for row in rows]}

    def _job(self, target: Target) -> Job:
        return Job(
            Run(
                force=True,
                survey=False,
                timed=False,
                tuned=self.peers != "none",
                carries_edits=False,
            ),
            target,
            str(Path.cwd()),
            read_settings(target),
            out=str(self.out / target.path.parent.name),
            precision=self.precision,
        )

    def _keys(self, job: Job) -> tuple[str, str]:
        settings = json.dumps(asdict(job.settings))
        peers = digest(
            job.target.path.read_bytes(), settings, self.precision, metadata.version("torch")
        )
        own = code_version("stitch_agents.verifier", "stitch_compiler", "stitch_runtime")
        return digest(peers, own, repr(job.request))[:16], peers[:16]

    def _verified(self, target: Target) -> Row:
        job, old = self._job(target), self._rows.get(_name(target))
        key, peers_key = self._keys(job)
        if old and old.key == key and old.correct is not None and self._has_pair(old):
            return old
        started: list[float] = []
        result = self.runner.run(job, lambda _: started.append(time.monotonic()), self._cancelled)
        seconds = time.monotonic() - min(started, default=time.monotonic())
        figures = (result.error, result.bound, result.coverage, seconds, result.gpu)
        findings = [*result.findings]
        wrapper = (result.files or {}).get("module")
        pair = wrapper and os.path.relpath(wrapper, self.out)
        row = Row(_name(target), key, peers_key, result.correct, *figures, findings, pair=pair)
        if old and old.measured.reliable and (old.peers_key, old.gpu) == (peers_key, row.gpu):
            row = replace(row, measured=_only(old.measured, PEERS))
        return row

    def _has_pair(self, row: Row) -> bool:
        return row.pair is None or (self.out / row.pair).is_file()

    def _wants_timing(self, row: Row) -> bool:
        is_timed = "stitch" in row.measured.ms and row.has_tried(self.against)
        is_done = is_timed and row.measured.reliable and (row.side_by_side or self.peers == "reuse")
        return bool(row.correct and row.gpu and self.peers != "none" and not is_done)

    def _timed(self, target: Target) -> Row:
        row = self._rows[_name(target)]
        row = replace(row, findings=[f for f in row.findings if not f.is_shortage])
        assert row.pair is not None
        may_reuse = self.peers == "reuse" and row.measured.reliable
        kept = _only(row.measured, self.against if may_reuse else ())
        wrapper, wanted = (
            self.out / row.pair,
            [peer for peer in self.against if peer not in kept.ms],
        )
        job = replace(
            self._job(target),
            request=Bench(tuple(wanted)),
            candidate=Target(str(wrapper)),
        )
        timed = self.runner.run(job, cancelled=self._cancelled)
        if (measured := timed.measured) is None:
            return replace(row, findings=[*row.findings, *timed.findings])
        ms, queued = kept.ms | measured.ms, kept.queued_ms | measured.queued_ms
        measured = replace(measured, ms=ms, queued_ms=queued)
        return replace(row, measured=measured, side_by_side=not kept.ms)

    def _rows_of(self, targets: Sequence[Target]) -> list[Row]:
        return [self._rows[name] for name in map(_name, targets) if name in self._rows]

    def run(self, targets: Sequence[Target]) -> dict[str, Any]:
        """The report, as JSON. It is also on disk after each problem.

        All are verified before any is timed, since a timing waits until the GPU is idle. What ran
        out of memory beside other problems gets a second try alone.
        """

        def keep(row: Row, stage: Stage) -> None:
            with self._lock:
                if not self._cancelled.is_set():
                    self._rows[row.problem] = row
                    self._write(self._rows_of(targets))
                    self.on_row(row, stage)

        def each(work: Callable[[Target], Row], stage: Stage, chosen: Sequence[Target]) -> None:
            list(threads.map(lambda target: keep(work(target), stage), chosen))
            for target in chosen if min(self.runner.slots, len(chosen)) > 1 else ():
                if any(f.is_shortage for row in self._rows_of([target]) for f in row.findings):
                    keep(work(target), stage)

        with ThreadPoolExecutor(self.runner.slots) as threads:
            try:
                each(self._verified, "verified", targets)
                waiting = [t for t in targets if any(map(self._wants_timing, self._rows_of([t])))]
                each(self._timed, "timed", waiting)
                return self._write(self._rows_of(targets))
            finally:
                self._cancelled.set()
