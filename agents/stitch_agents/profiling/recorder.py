"""The process that a profiler watches: it warms a module up, and calls it between marks."""

import faulthandler
import fcntl
import gc
import importlib
import json
import os
import statistics
import sys
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stitch_agents.jobs import Job, JobError, Status, Target, parse
from stitch_agents.jobs.workers.channel import Channel
from stitch_agents.models.submodules import model_for
from stitch_agents.models.under_test import (
    ModelUnderTest,
    blaming_input,
    is_out_of_memory,
)
from stitch_agents.profiling.steps import Steps
from stitch_agents.profiling.watched import orders
from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.warmup import warm
from stitch_profiles import counting, marks, sinks
from stitch_profiles.marks import Site
from stitch_profiles.records import Work
from stitch_profiles.tracer import Tracer
from stitch_runtime import dropin

WARM_UP_CALLS = 3
"""The first loads kernels and builds plans, and the second records graphs."""
MEASURED_SECONDS = 0.2
MIN_CALLS, MAX_CALLS = 2, 10


class Example:
    """A module and its example arguments, on a device."""

    def __init__(
        self, model: ModelUnderTest, candidate: Target | None, seed: int, device: torch.device
    ) -> None:
        self.file = (candidate or model.target).file
        with blaming_input(f"Loading {Path(self.file).name}", self.file):
            kind = model.candidate_class(candidate) if candidate else None
            self.module = model.build(seed, kind, device)
        call = model.draw(self.module, seed)
        self.args, self.kwargs = pytree.tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(device), (call.args, call.kwargs)
        )

    def call(self) -> None:
        self.module(*self.args, **self.kwargs)

    def trace(self, sink: marks.Sink, folders: list[str]) -> None:
        tracer = Tracer(sink, folders)
        tracer.name_modules(self.module)
        with tracer.tracing():
            self.call()

    def count(self, folders: list[str]) -> dict[Site, Work]:
        stack = marks.Stack()
        return counting.count(stack, lambda: self.trace(stack, folders))


class Recorder:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._model = request, model_for(parse(Job, request["job"]))
        self._device = torch.device(request["device"])
        self._original: dict[Site, Work] = {}
        self._spare: Example | None = None
        """The original, constructed ahead and never called."""
        self._loaded: Example | None = None
        """The generated module, called once."""
        self.outcome: dict[str, Any] = {"finished": {}}

    def update(self, request: dict[str, Any]) -> None:
        self._request = self._request | request

    @property
    def _candidate(self) -> Target | None:
        return Target(**named) if (named := self._request["candidate"]) else None

    @property
    def _folders(self) -> list[str]:
        return list(self._request["folders"])

    @property
    def _is_traced(self) -> bool:
        return self._request["tool"] in ("nsys", "cupti")

    def _count_original(self) -> None:
        """A generated module's steps get their lines and counts from here."""
        if self._is_traced and self._request["runs"] == ["stitched"] and not self._original:
            example = self._example(None)
            with self._model.serving(self._device):
                self._original = self._count(example)

    def warm(self) -> None:
        warm(self._device, (torch.float32,))
        self._synchronize()

    def prepare(self) -> None:
        """All that takes time and needs no candidate."""
        self.warm()
        self._count_original()
        self._spare = self._example(None)
        self._synchronize()
        gc.collect()
        gc.freeze()  # later collections, and those at the exit, then take no time

    def load(self) -> None:
        """Makes the original that was prepared an instance of the generated class."""
        example, self._spare = self._spare, None
        if not (example and (candidate := self._candidate)):
            return
        if self._model.is_drop_in(kind := self._model.candidate_class(candidate)):
            example.file, example.module.__class__ = candidate.file, kind
            with self._model.serving(self._device):
                example.call()
            self._synchronize()
            self._loaded = example

    def _example(self, candidate: Target | None) -> Example:
        return Example(self._model, candidate, self._request["seed"], self._device)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _time(self, example: Example) -> float:
        start = time.perf_counter()
        example.call()
        self._synchronize()
        return time.perf_counter() - start

    def _warm_up(self, example: Example) -> int:
        """Returns how many calls are worth measuring."""
        gc.collect()
        seconds = min(self._time(example) for _ in range(WARM_UP_CALLS))
        return max(MIN_CALLS, min(MAX_CALLS, int(MEASURED_SECONDS / seconds)))

    def _steps(self, example: Example) -> Steps | None:
        if not dropin.is_stitched(example.module):
            return None
        tracer = Tracer(marks.Stack(), self._folders)
        return Steps(example.module, example.args, example.kwargs, tracer, self._original)

    def _mark(self, example: Example, steps: Steps | None, sink: marks.Sink) -> None:
        if steps:
            steps.run_marked(sink)
        else:
            example.trace(sink, self._folders)

    def _count(self, example: Example) -> dict[Site, Work]:
        try:
            return example.count(self._folders)
        except Exception:  # some code refuses a dispatch mode, and then has times without floors
            return {}

    def _record(self, label: str, example: Example, sink: marks.Sink) -> None:
        steps = self._steps(example)
        work = steps.work() if steps else self._count(example)
        self._original = work if label == "original" else self._original
        for _ in range(self._warm_up(example)):
            with sinks.within(sink, marks.spell("call", label)):
                example.call()
            self._synchronize()
        with sinks.within(sink, marks.spell("marked", label)):
            self._mark(example, steps, sink)
        self._synchronize()

        sinks.tell(sink, "run", run=label, cuda=steps and steps.cuda)
        for site, counted in work.items():
            sinks.tell(sink, "work", run=label, site=site, work=asdict(counted))

    def _spotlight(self, label: str, example: Example) -> None:
        if example is not self._loaded:
            example.call()
        self._mark(example, self._steps(example), sinks.Spotlight(self._request["sites"][label]))
        self._synchronize()

    def _clock(self, example: Example) -> float:
        """The median nanoseconds of a call."""
        calls = self._warm_up(example)
        median = statistics.median(self._time(example) for _ in range(calls))
        if (among := self._request.get("compared")) and (steps := self._steps(example)):
            self.outcome["longest"] = steps.longest(among)
        return 1e9 * median

    def _attempt(self, label: str, sink: marks.Sink) -> float | None:
        example = self._loaded or self._example(None if label == "original" else self._candidate)
        with blaming_input("Calling the module", example.file), self._model.serving(self._device):
            if self._request["tool"] == "clock":
                return self._clock(example)
            if self._request["tool"] == "ncu":
                self._spotlight(label, example)
            else:
                self._record(label, example, sink)
        return None

    def run(self) -> None:
        """Enters each run's label once it is done, with its time if the tool is the clock."""
        tool, labels = self._request["tool"], self._request["runs"]
        sink = sinks.Kineto() if tool == "cupti" else sinks.Nvtx()
        self._count_original()
        trace = str(Path(self._request["scratch"], "cupti-0.json"))
        with sinks.under_cupti(trace) if tool == "cupti" else nullcontext():
            if self._is_traced:
                device = sinks.device_facts() if self._device.type == "cuda" else None
                sinks.tell(sink, "capture", format=marks.FORMAT, device=device)
            for label in self._request.get("sites", labels):
                self.outcome["finished"][label] = self._attempt(label, sink)
                gc.collect()


def carry_out(request: dict[str, Any], recorder: Recorder | None = None) -> None:
    """Writes `TOOL.outcome` to the scratch folder: the finished runs, and any failure."""
    os.environ["STITCH_STRICT"] = "1"
    outcome: dict[str, Any] = {"finished": {}}
    try:
        with torch.no_grad():
            recorder = recorder or Recorder(request)
            outcome = recorder.outcome
            recorder.run()
    except Exception as error:
        if is_out_of_memory(error):
            message = "There is not enough memory to profile this module."
            error = JobError.of(Status.UNDECIDED, "out-of-memory", message)
        if not isinstance(error, JobError):
            raise
        outcome |= {"status": error.status, "findings": list(map(asdict, error.findings))}
    Path(request["scratch"], f"{request['tool']}.outcome").write_text(json.dumps(outcome))


def main(channel: Channel) -> None:
    """As a forked worker, which is quicker to start, and enough for the clock and CUPTI."""
    request = channel.receive()
    with gpu_lock.using(torch.device(request["device"])) if request["share"] else nullcontext():
        carry_out(request)
    channel.send({})


def _end_with_job(lock: Path) -> None:
    """A profiler starts us outside the job's session, so the job's end would not end us."""
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    os._exit(1)


def _watched(asked: Path) -> None:
    request = json.loads(asked.read_text())
    faulthandler.enable()
    faulthandler.dump_traceback_later(request["seconds"], exit=True)
    threading.Thread(target=_end_with_job, args=[asked], daemon=True).start()
    os.environ["STITCH_STRICT"] = "1"
    importlib.import_module("torch._dynamo")  # or a first call would, with the GPU's lock held
    recorder = None
    with suppress(JobError):  # it shows again in the run
        recorder = Recorder(request)
    faulthandler.cancel_dump_traceback_later()
    for order in orders(asked):
        faulthandler.dump_traceback_later(request["seconds"], exit=True)
        if recorder:
            recorder.update(order)
        if order["order"] == "run":
            carry_out(order, recorder)
            if not order.get("stays"):
                return
        elif recorder:
            with suppress(Exception), torch.no_grad():  # likewise
                getattr(recorder, order["order"])()
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _watched(Path(sys.argv[1]))
