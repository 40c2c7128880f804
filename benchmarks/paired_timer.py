"""How often the paired timer accepts a planted 2% gain, and a program that is no different.

usage: python benchmarks/paired_timer.py MODEL.py [--planted 20] [--identical 100]

It needs a GPU, and the generated module beside MODEL.py. Two copies of that each get a kernel that
only waits, for a time that the environment sets. One whole job of the Verifier races them first.
The rates then come from single races in this process, between new copies each time. The loop
asks for two wins in a row, so it keeps less than this accepts.
"""

import argparse
import os
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.edits.workspace import Workspace
from stitch_agents.jobs import Gain, Job, Rival, Settings, Target, Verify
from stitch_agents.jobs.workers.pool import Pool
from stitch_agents.models.submodules import model_for
from stitch_agents.models.under_test import find_class, load_file
from stitch_agents.verifier import feedback, paired
from stitch_agents.verifier.race import Entrant, Race, share_weights
from stitch_agents.verifier.timer import RepeatedCalls, events
from stitch_runtime import build
from stitch_runtime.generated import target_of

GAIN = 0.02
OURS, THEIRS = "PLANTED_CYCLES_A", "PLANTED_CYCLES_B"
WAIT = """
__global__ void planted_wait(long long cycles) {
#ifndef STITCH_HOST
  for (const long long start = clock64(); clock64() - start < cycles;) {}
#endif
}
"""


def waiting(program: Stitched, variable: str) -> Stitched:
    """Its first launcher waits first, for as many cycles as the variable says."""
    wait = f'\n  planted_wait<<<1, 1, 0, at.stream>>>(atoll(getenv("{variable}")));'
    launcher = re.compile(r"void \w+\(const Launch& at[^{]*\{")
    text = launcher.sub(rf"{WAIT}\g<0>{wait}", program.files[program.cuda], count=1)
    return replace(program, files={**program.files, program.cuda: text})


def lay_out(source: Path, copies: Path) -> tuple[Job, Rival]:
    wrapper = Target(str(source.with_name(f"{source.stem}_cuda.py")), "Model")
    settings = Settings(environment={OURS: "0", THEIRS: "10000"})
    job = Job(Verify(), Target(str(source)), str(source.parent), settings, wrapper, sandbox=True)
    workspace = Workspace(job, copies)
    program = workspace.program(workspace.read())
    assert isinstance(program, Stitched)
    ours, theirs = waiting(program, OURS), waiting(program, THEIRS)
    rival = workspace.lay_out_rival("rival", theirs, ours)
    assert rival is not None
    return replace(workspace.lay_out("candidate", ours), request=Verify(rival=rival)), rival


def cycles_per_ms() -> float:
    start, end = events()
    torch.cuda._sleep(10**7)
    start.record()
    torch.cuda._sleep(10**7)
    end.record()
    torch.cuda.synchronize()
    return 10**7 / float(start.elapsed_time(end))


def fresh_class(target: Target, device: torch.device) -> type[torch.nn.Module]:
    """From a copy of its library, so that its code lies elsewhere, as in each job of the loop."""
    copy = Path(tempfile.mkdtemp(dir=target.path.parent.parent))
    shutil.copytree(target.path.parent, copy, dirs_exist_ok=True)
    library = build.build(target.path.with_suffix(".cu"), target_of(device))
    wrapper = copy / target.path.name
    build.provide(wrapper.with_suffix(".cu"), Path(shutil.copy(library, copy)))
    return find_class(load_file(wrapper), target, ())


def races(job: Job, rival: Rival, device: torch.device) -> Callable[[int], Callable[[], Gain]]:
    """Gives a way to set up a race, in which the rival waits for that many cycles."""
    assert job.candidate is not None
    model, targets = model_for(job), (job.candidate, rival.target)
    given = load_file(job.target.path).get_inputs()
    inputs = {str(n): tensor.to(device) for n, tensor in enumerate(given)}
    calls, seeds = RepeatedCalls(id, inputs, [*inputs], device.type == "cuda"), range(1, 1000)

    def set_up(cycles: int) -> Callable[[], Gain]:
        def run(mode: paired.Mode, count: int) -> list[paired.Pair]:
            os.environ[THEIRS] = str(cycles)
            return race.run(mode, seeds[:count])[0]

        modules = [model.build(1, fresh_class(target, device)).to(device) for target in targets]
        share_weights(modules[0], modules[1], (), device)
        ours, theirs = (Entrant(m, lambda call, tensors: call(*tensors.values())) for m in modules)
        race = Race((ours, theirs), calls, rival.changed, device)
        run("gpu", paired.WARM_UP)
        return lambda: paired.measure_gain(run, race.has_region)

    os.environ |= {OURS: "0", "STITCH_STRICT": "1"}
    return set_up


def report(name: str, gains: list[Gain]) -> None:
    whole = sum(paired.is_gain(replace(gain, region=None)) for gain in gains)
    accepted = sum(map(paired.is_gain, gains))
    print(f"{name}: {accepted} of {len(gains)} accepted, and {whole} by the whole call alone")
    for mode in paired.MARGINS:
        if found := [speedup for gain in gains if (speedup := getattr(gain, mode))]:
            ratios = sorted(speedup.ratio for speedup in found)
            print(
                f"  {mode}: {found[0].ms:.4f} ms, {statistics.median(ratios):.4f}x "
                f"({ratios[0]:.4f} to {ratios[-1]:.4f}), "
                f"{statistics.median(speedup.pairs for speedup in found):.0f} pairs"
            )


def planted_cycles(identical: Gain) -> int:
    return round(GAIN * identical.gpu.ms * cycles_per_ms())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--planted", type=int, default=20)
    parser.add_argument("--identical", type=int, default=100)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    with tempfile.TemporaryDirectory() as copies, torch.no_grad():
        job, rival = lay_out(arguments.model.resolve(), Path(copies))
        with Pool() as pool:
            result = pool.start(job).wait()
        print(f"One job on {result.gpu}, against a rival that waits 10,000 cycles:")
        print(" ", feedback.comparison(result, result) if result.correct else result.findings)
        set_up = races(job, rival, torch.device("cuda", 0))
        report("Identical", identical := [set_up(0)() for _ in range(arguments.identical)])
        cycles = planted_cycles(identical[0])
        planted = [set_up(cycles)() for _ in range(arguments.planted)]
        report(f"A planted {GAIN:.0%} ({cycles} cycles)", planted)


if __name__ == "__main__":
    main()
