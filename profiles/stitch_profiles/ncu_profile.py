"""A `Profile` from Nsight Compute's launches alone: kernels and their counters, but no timeline."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from stitch_profiles import gpus, ncu
from stitch_profiles.advice import advise
from stitch_profiles.marks import FOREIGN_LINE
from stitch_profiles.ncu_csv import DURATION, Launch
from stitch_profiles.records import Hotspot, Kernel, Place, Profile, ProfileError, Run
from stitch_profiles.sources import Definitions, Workspace

SourcePage = Callable[[Launch], str]

_REPLAYED = (
    "Nsight Compute runs each kernel alone, and by default with cold caches and fixed clocks. "
    "Shares are of the kernels in its report, which has no copies, waits or gaps."
)
_NO_LINES = "A CSV has no samples by line. For the hottest CUDA lines, pass the .ncu-rep."


def _nanoseconds(launches: Sequence[Launch]) -> float:
    return sum(launch.nanoseconds * launch.count for launch in launches)


def _by_site(
    launches: Sequence[Launch], workspace: Workspace
) -> list[tuple[Place | None, list[Launch]]]:
    """The launches of each kernel from each Python line, longest first."""
    groups: dict[tuple[Place | None, str], list[Launch]] = defaultdict(list)
    for launch in launches:
        file, line = ([("", "0"), *FOREIGN_LINE.findall(launch.ranges)])[-1]
        groups[workspace.place(file, int(line)), launch.kernel].append(launch)
    found = [(place, group) for (place, _), group in groups.items()]
    return sorted(found, key=lambda site: -_nanoseconds(site[1]))


def _run(
    launches: Sequence[Launch], workspace: Workspace, source_page: SourcePage | None, kernels: int
) -> Run:
    sites, total, hotspots = _by_site(launches, workspace), _nanoseconds(launches), []
    files = [workspace.find(place.file) for place, _ in sites if place]
    definitions = Definitions([*files, *workspace.cuda_files(files)])
    for rank, (place, group) in enumerate(sites):
        longest = max(group, key=lambda launch: launch.nanoseconds)
        counters, definition = None, definitions.kernel(longest.kernel)
        if longest.has_counters:
            page = source_page(longest) if source_page and definition and rank < kernels else ""
            locate = ncu.locator(workspace, definitions, longest.kernel)
            counters = ncu.counters_of(longest, page, locate)
        time, count = _nanoseconds(group), sum(launch.count for launch in group)
        kernel = Kernel(longest.kernel, time / 1e6, count, definition, counters)
        hotspot = Hotspot(
            "kernel", kernel.ms, time / total, count, place, cuda=definition, kernels=(kernel,)
        )
        hotspots.append(advise(hotspot, None, "program"))
    attributed = sum(hotspot.share for hotspot in hotspots if hotspot.place or hotspot.cuda)
    return Run("program", 1, total / 1e6, total / 1e6, 0, attributed, tuple(hotspots))


def profile_of(
    launches: Sequence[Launch],
    workspace: Workspace,
    name: str,
    source_page: SourcePage | None = None,
    kernels: int = 0,
) -> Profile:
    """`name` is the file's. So many of the longest `kernels` get their hottest lines."""
    on_device: dict[int, list[Launch]] = defaultdict(list)
    for launch in launches:
        if launch.nanoseconds > 0:
            on_device[launch.device].append(launch)
    if not on_device:
        raise ProfileError(
            f"{name} holds no kernel's duration ({DURATION}). Record with the section "
            "SpeedOfLight, and export the page `raw` or `details`."
        )
    runs = tuple(
        replace(
            _run(own, workspace, source_page, kernels),
            device=device if on_device.keys() - {device} else None,
        )
        for device, own in sorted(on_device.items())
    )
    first = on_device[min(on_device)][0]
    gpu = gpus.gpu_of(ncu.device_of(first)) if first.gpu else None
    return Profile("ncu", gpu, runs, (_REPLAYED,) if source_page else (_REPLAYED, _NO_LINES))
