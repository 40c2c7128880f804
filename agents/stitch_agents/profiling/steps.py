"""Marks the steps of a generated module, and counts their work."""

import itertools
import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stitch_profiles import marks
from stitch_profiles.counting import tensor_bytes
from stitch_profiles.lines import sum_work
from stitch_profiles.marks import Site
from stitch_profiles.records import Work
from stitch_profiles.tracer import Tracer
from stitch_runtime import abi, dropin
from stitch_runtime.engine import Frame
from stitch_runtime.source.steps import citations_in

QUEUE_CYCLES = 40_000_000
"""About 20 ms, in which the CPU gets ahead of the GPU."""


class Steps:
    def __init__(
        self,
        module: torch.nn.Module,
        args: Any,
        kwargs: Any,
        tracer: Tracer,
        original: Mapping[Site, Work],
    ) -> None:
        """`original` is the work of the module that the generated module was made from."""
        self._original = original
        self._module, self._arguments = module, (args, kwargs)
        self._binding = dropin.binding_of(module)
        self._steps: list[abi.StepInfo] = []
        self._tensors: list[abi.TensorInfo] = []

        def note(frame: Frame, step: abi.StepInfo) -> None:
            self._steps.append(step)
            self._tensors = frame.layout.description.tensors

        self._binding.call(module, args, kwargs, note)

        pair = self._binding.generated
        self.cuda = tracer.relative(str(pair.cuda))
        names = [*pair.record.sources, pair.record.original[0]]
        files = {Path(name).name: tracer.relative(str(pair.cuda.parent / name)) for name in names}
        modules = {name for name, _ in module.named_modules(remove_duplicate=False)}
        self._sites = [self._as_in_original(_site(step, files, modules)) for step in self._steps]

    def _as_in_original(self, site: Site) -> Site:
        """Capture sees only frames named `forward`, and so misses a layer's line in a helper."""
        known = [was for was in self._original if site.module and was.module == site.module]
        return known[0]._replace(step=site.step) if len(known) == 1 else site

    def run_marked(self, sink: marks.Sink) -> None:
        """Run each step apart, and so outside the graphs that hide which step a kernel is from."""
        waiting, opened = iter(self._sites), list[str]()

        def advance(*_: object) -> None:
            while opened:
                opened.pop()
                sink.pop()
            if site := next(waiting, None):
                opened.append(marks.spell("line", f"{site.file}:{site.line}"))
                opened.append(marks.spell("module", site.module))
                opened.append(marks.spell("step", site.step))
                for mark in opened:
                    sink.push(mark)

        advance()
        self._binding.call(self._module, *self._arguments, advance)

    def longest(self, among: Container[str]) -> str | None:
        """The step that takes the GPU longest, in one call that is queued in advance."""
        events: list[torch.cuda.Event] = []

        def mark(*_: object) -> None:
            events.append(event := torch.cuda.Event(enable_timing=True))
            event.record()

        torch.cuda._sleep(QUEUE_CYCLES)
        mark()
        self._binding.call(self._module, *self._arguments, mark)
        torch.cuda.synchronize()
        spans = zip(self._steps, itertools.pairwise(events), strict=False)
        times = {step.id: start.elapsed_time(end) for step, (start, end) in spans}
        return max(filter(among.__contains__, times), key=times.__getitem__, default=None)

    def _matmuls(self) -> dict[Site, Work]:
        """The original's matmuls, each shared among the steps that took it over.

        Those are the steps of its site. A matmul without any was fused into another of its
        submodule, as attention's two are.
        """
        at: dict[Site, list[tuple[int, Site]]] = defaultdict(list)
        for step, site in zip(self._steps, self._sites, strict=True):
            # Library calls come first, and last the steps that only ready an operand: `ID:copy`.
            rank = 0 if step.kind != "kernel" else 2 if re.search(r":\D", step.id) else 1
            at[site._replace(step="")].append((rank, site))
        matmuls = {was: w for was, w in self._original.items() if w.arithmetic != "scalar"}
        shares: dict[Site, list[Work]] = defaultdict(list)
        for was, work in matmuls.items():
            ranked = [pair for pair in at[was] if pair[0] < 2] or [
                pair for other in matmuls if other.module == was.module for pair in at[other]
            ]
            takers = [site for rank, site in ranked if rank == min(ranked)[0]]
            for site in takers:
                shares[site].append(replace(work, flops=work.flops / len(takers)))
        return {site: sum_work(parts) for site, parts in shares.items()}

    def work(self) -> dict[Site, Work]:
        """A library call whose operations are unknown is left out."""
        matmuls, found = self._matmuls(), {}
        is_fast = self._binding.generated.record.precision == "fast"
        for step, site in zip(self._steps, self._sites, strict=True):
            tensors = [self._tensors[index] for index in (*step.reads, *step.writes)]
            moved = sum(
                tensor_bytes(t.shape, t.strides, getattr(torch, t.dtype).itemsize) for t in tensors
            )
            shapes = (f"{site.step}({', '.join(str(tensor.shape) for tensor in tensors[:5])})",)
            if matmul := matmuls.get(site):
                arithmetic = "half" if is_fast else matmul.arithmetic
                found[site] = Work(matmul.flops, moved, moved, arithmetic, shapes)
            elif step.kind == "kernel":
                found[site] = Work(0, moved, moved, "scalar", shapes)
        return found


def _site(step: abi.StepInfo, files: Mapping[str, str], modules: Container[str]) -> Site:
    own = [cited for cited in citations_in(step.source) if cited.file_name in files]
    module = module_of(step.id, modules)
    if not own:
        return Site("", 0, module, step.id)
    return Site(files[own[-1].file_name], own[-1].line, module, step.id)


def module_of(name: str, modules: Container[str]) -> str:
    """A step or an operator is named after its submodule, with an operator or a number behind."""
    path = name.partition(":")[0]
    while path and path not in modules:
        stem, _, number = path.rpartition("_")
        path = stem if number.isdecimal() and stem and stem in modules else path.rpartition(".")[0]
    return path
