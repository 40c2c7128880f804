"""A plan in a few lines, with its steps ordered by a profile of the original."""

import os
from collections import Counter, defaultdict

from stitch_agents.profiling.steps import module_of
from stitch_compiler.plan import Plan, Step
from stitch_profiles.records import Place, Profile

FIRST_STEPS = 5


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def order(made: Plan, profile: Profile) -> list[tuple[Step, float]]:
    """Each step with the share of the original's kernel time that it takes over, largest first."""
    run = profile.runs[0]
    steps = [step for step in made.steps if step.kind != "prepare"]
    hotspots = [hotspot for hotspot in run.hotspots if hotspot.kind == "kernel"]
    modules = {hotspot.module for hotspot in hotspots}
    inside: dict[str, list[tuple[Place, str]]] = defaultdict(list)
    for step in steps:
        for origin in step.origins:
            place = Place(os.path.realpath(origin.place[0]), origin.place[1])
            if not origin.moves_only:
                inside[module_of(origin.name, modules)].append((place, step.id))
    shares: dict[str, float] = defaultdict(float)
    for hotspot in hotspots:
        # A hotspot on a line that no operator cites matches by submodule.
        near = inside[hotspot.module]
        takers = [pair for pair in near if pair[0] == hotspot.place] or near
        for _, step_id in takers:
            shares[step_id] += hotspot.ms / run.kernel_ms / len(takers)
    return sorted(((step, shares[step.id]) for step in steps), key=lambda pair: -pair[1])


def summary(made: Plan, profile: Profile | None = None) -> tuple[str, ...]:
    """The plan in a few lines. With a profile of the original, what matters most comes first."""
    ranked = order(made, profile) if profile else []
    steps = [step for step, _ in ranked] or [s for s in made.steps if s.kind != "prepare"]
    operators = sum(not origin.moves_only for origin in made.captured.origins.values())
    sizes = " and ".join(size.name for size in made.graph.sizes)
    lines = [
        f"{_count(operators, 'operator')} in {_count(len(steps), 'step')}, "
        + (f"with {sizes} set at run time" if sizes else "for the example's sizes only")
    ]
    if ranked:
        first = ", ".join(f"{step.id} {share:.0%}" for step, share in ranked[:FIRST_STEPS])
        lines.append(
            f"By the original's kernel time: {first}{', ...' * (len(ranked) > FIRST_STEPS)}"
        )
    kinds = [
        ("convolution", "convolution", " through cuDNN"),
        ("matmul", "matmul", " through cuBLASLt"),
        ("attention", "fused attention", ""),
        ("recurrence", "recurrent layer", ""),
        ("kernel", "generated kernel", ""),
        ("draw", "random draw", " by PyTorch"),
        ("fallback", "operator", " left in PyTorch"),
    ]
    kinds.sort(key=lambda entry: -sum(share for step, share in ranked if step.kind == entry[0]))
    for kind, noun, place in kinds:
        chosen = [step for step in steps if step.kind == kind]
        jobs = Counter(
            " + ".join([*dict.fromkeys(o.operator for o in step.origins if not o.moves_only)][:4])
            or "copy"
            for step in chosen
        )
        listed = [f"{n}x {job}" if n > 1 else job for job, n in jobs.most_common(3)]
        if chosen:
            more = ", ..." * (len(jobs) > 3)
            lines.append(f"{_count(len(chosen), noun)}{place}: {', '.join(listed)}{more}")
    if prepared := len(made.steps) - len(steps):
        lines.append(f"{_count(prepared, 'weight tensor')} folded or reordered ahead of time")
    return tuple(lines)
