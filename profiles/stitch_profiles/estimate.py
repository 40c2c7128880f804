"""A profile made of counts alone, where there is neither a GPU nor a capture."""

from collections.abc import Mapping, Sequence

from stitch_profiles import gpus
from stitch_profiles.formatting import size
from stitch_profiles.marks import Site
from stitch_profiles.records import Hotspot, Label, Profile, Run, Work
from stitch_profiles.sources import Workspace

YARDSTICK = "NVIDIA H100 80GB HBM3"
"""Weighs operations against bytes, to rank the lines."""


def _advice(work: Work) -> tuple[str, str]:
    if work.bytes > 1.2 * work.least_bytes:
        saved = size(work.bytes - work.least_bytes)
        return "unfused", f"Fuse its operators (`stitch run` does), to move up to {saved} less."
    if work.arithmetic == "scalar":
        saved = size(work.bytes)
        return "memory-bound", f"Fuse it with its neighbours, to move up to {saved} less."
    return "compute-bound", "Keep it on tensor cores, with `--precision fast` if that is enough."


def estimate(
    counted: Mapping[Site, Work],
    workspace: Workspace,
    notes: Sequence[str] = (),
    label: Label = "original",
) -> Profile:
    gpu = gpus.from_sheet(YARDSTICK)
    assert gpu
    costs = {
        site: max(gpus.compute_ms(gpu, work), work.bytes / gpu.bandwidth / 1e6)
        for site, work in counted.items()
    }
    total, hotspots = sum(costs.values()) or 1, []
    for site in sorted(costs, key=costs.__getitem__, reverse=True):
        cause, action = _advice(counted[site])
        place, work = workspace.place(site.file, site.line), counted[site]
        share = costs[site] / total
        hotspots.append(
            Hotspot(
                "estimate", 0, share, 0, place, site.module, work=work, cause=cause, action=action
            )
        )
    note = (
        "There is no GPU here, so these are estimates: operations and bytes counted from shapes, "
        "and ranked by an H100's roofline. To see times, run `stitch profile --save FILE.sqlite` "
        "on a GPU, and pass that file here with `--from`."
    )
    attributed = sum(hotspot.share for hotspot in hotspots if hotspot.place)
    run = Run(label, 0, 0, 0, 0, attributed, tuple(hotspots))
    return Profile("estimate", None, (run,), (note, *notes))
