"""Gives each hotspot its cause, one next action, and the most that the action could save.

Each rule is a function, and the first in `_RULES` that answers wins.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from stitch_profiles import gpus
from stitch_profiles.formatting import rate, size
from stitch_profiles.records import GRAPH, TO_DEVICE, TO_HOST, Counters, Gpu, Hotspot, Label

FAULTS = {"host-sync", "host-copy", "uncoalesced", "bank-conflicts", "spills"}
"""The causes that are mistakes in the code, and so worth telling however little they cost."""
WASTEFUL = 0.3
"""The share of wasted sectors or wavefronts from which the waste is named as the cause."""
NEAR_ROOF, FAR_BELOW_ROOF = 0.6, 0.2
TINY_MS = 0.006
"""A kernel this short is mostly its own start and end."""
_TENSOR_CORES = re.compile("tf32|f16|tensorop|fmha|flash|nvjet")
"""In the names of library kernels."""


class Advice(NamedTuple):
    cause: str
    action: str
    saving_ms: float


@dataclass(frozen=True)
class Case:
    hotspot: Hotspot
    gpu: Gpu | None
    label: Label

    @property
    def counters(self) -> Counters | None:
        return self.hotspot.counters

    @property
    def is_editable(self) -> bool:
        """Whether its main kernel's source is in the workspace."""
        return any(kernel.definition for kernel in self.hotspot.kernels[:1])

    @property
    def is_matmul(self) -> bool:
        return bool(self.hotspot.work and self.hotspot.work.arithmetic != "scalar")

    @property
    def above_floor(self) -> float:
        """Without counts of its work, the counters' shares of peak give the floor, or else none."""
        ms, floor, counters = self.hotspot.ms, self.hotspot.floor_ms, self.counters
        if floor is None and counters:
            has_waste = counters.spills or counters.bank_conflicts >= WASTEFUL
            useful = counters.dram * (1 - counters.uncoalesced)
            is_clean = not has_waste and counters.uncoalesced < WASTEFUL
            floor = ms * (max(counters.compute, counters.dram) if is_clean else useful)
        return max(ms - (floor or 0), 0)

    @property
    def fuse(self) -> str:
        if self.label == "stitched":
            return "Merge this step into the step before or after it"
        return "Fuse it with its neighbours (`stitch run` does)"


def _host(case: Case) -> Advice | None:
    hotspot = case.hotspot
    if hotspot.kind == "sync":
        action = (
            "The host waits for the GPU here, which then runs dry. Keep the value on the GPU as a "
            "tensor (`torch.where` in place of `if`), or read it once, at the end."
        )
        return Advice("host-sync", action, hotspot.ms)
    if hotspot.kind == "gap":
        mend = (
            "Capture the caller in a CUDA graph, or pass a larger batch."
            if case.label == "stitched"
            else "Launch from a CUDA graph, as the generated module from `stitch run` does."
        )
        action = f"The GPU is idle until the host gets to the launch. {mend}"
        return Advice("launch-gap", action, hotspot.ms)
    return None


def _copy(case: Case) -> Advice | None:
    hotspot = case.hotspot
    if hotspot.kind != "copy":
        return None
    directions = {kernel.name for kernel in hotspot.kernels}
    if TO_DEVICE in directions:
        action = (
            "Data is copied from the host each time. Make it on the GPU (`device=x.device`), or "
            "keep it in a buffer (`register_buffer`)."
        )
        return Advice("host-copy", action, hotspot.ms)
    if TO_HOST in directions:
        action = "Data is copied to the host each time. Keep it on the GPU until the end."
        return Advice("host-copy", action, hotspot.ms)
    action = "A tensor is copied or cleared first. Work in place, or fuse this with its neighbours."
    return Advice("device-copy", action, hotspot.ms)


def _opaque_graph(case: Case) -> Advice | None:
    if [kernel.name for kernel in case.hotspot.kernels] != [GRAPH]:
        return None
    action = "Record again with `--cuda-graph-trace=node`, to see the kernels in this graph."
    return Advice("graph", action, case.hotspot.ms)


def _waste(case: Case) -> Advice | None:
    counters, floor = case.counters, case.hotspot.floor_ms
    if not counters or (floor and floor / case.hotspot.ms >= NEAR_ROOF):
        return None
    if counters.uncoalesced >= WASTEFUL and (case.is_editable or not case.is_matmul):
        mend = (
            "Have neighbouring threads touch neighbouring addresses, through a tile in shared "
            "memory if it transposes."
            if case.is_editable
            else "Give it operands whose last axis is contiguous, or fuse the change of layout "
            "into the operator before it."
        )
        action = f"{counters.uncoalesced:.0%} of its global memory traffic is wasted. {mend}"
        return Advice("uncoalesced", action, case.above_floor)
    if case.is_editable and counters.bank_conflicts >= WASTEFUL:
        action = (
            f"{counters.bank_conflicts:.0%} of its shared memory accesses are replays. Pad each "
            "row of the tile by one element, or swizzle its columns."
        )
        return Advice("bank-conflicts", action, case.above_floor)
    if case.is_editable and counters.spills:
        action = (
            f"It makes {counters.spills:,} accesses to local memory. Index each thread's arrays "
            "only by constants (unroll the loops), or keep fewer values live."
        )
        return Advice("spills", action, case.above_floor)
    return None


def _tiny(case: Case) -> Advice | None:
    hotspot = case.hotspot
    if case.is_matmul or hotspot.ms > TINY_MS * hotspot.count:
        return None
    return Advice("tiny-kernels", f"It is too short to fill the GPU. {case.fuse}.", hotspot.ms)


def _matmul(case: Case) -> Advice | None:
    hotspot, gpu, work = case.hotspot, case.gpu, case.hotspot.work
    if not (case.is_matmul and gpu and work):
        return None
    achieved, near = work.flops / hotspot.ms / 1e9, (hotspot.floor_ms or 0) / hotspot.ms
    if gpus.memory_ms(gpu, work) > gpus.compute_ms(gpu, work) and near >= NEAR_ROOF:
        action = (
            f"Reading its {size(work.least_bytes)} takes the time, not the arithmetic. Store its "
            "operands in half the bits, or pass a larger batch."
        )
        return Advice("memory-bound", action, hotspot.ms - gpus.memory_ms(gpu, work) / 2)
    is_small = gpus.compute_ms(gpu, work) / hotspot.count < TINY_MS / 2
    may_be_plain = not case.is_editable and not _TENSOR_CORES.search(hotspot.kernels[0].name)
    is_plain = may_be_plain and work.arithmetic == "float32" and 0.3 <= achieved / gpu.float32 <= 1
    if is_plain and not is_small and gpu.half / 3 > gpu.float32:
        action = (
            f"It runs at {rate(achieved)}, in float32 without tensor cores. Compute it as three "
            "bfloat16 matmuls, or allow TF32 if about three digits are enough."
        )
        return Advice("no-tensor-cores", action, case.above_floor)
    converting = (k for k in hotspot.kernels if "ToNhwc" in k.name or "ToNchw" in k.name)
    if (spent := sum(k.ms for k in converting)) > 0.2 * hotspot.ms and case.label != "stitched":
        action = "cuDNN converts its layout on each call. Keep the tensors in `channels_last`."
        return Advice("layout", action, spent)
    if case.is_editable and gpus.memory_ms(gpu, work) > gpus.compute_ms(gpu, work):
        return None
    if case.is_editable and not is_small:
        action = (
            f"It runs at {rate(achieved)} of {rate(gpus.peak(gpu, work.arithmetic))}. Give each "
            "block a larger tile, and load the next one while this one is multiplied."
        )
        return Advice("compute-bound", action, case.above_floor)
    if is_small or near < FAR_BELOW_ROOF:
        action = (
            f"At {rate(achieved)}, its shape is too small or narrow to fill the GPU. Pass a "
            "larger batch, or join matmuls that share an operand."
        )
        return Advice("small-product", action, case.above_floor)
    if work.arithmetic in ("float32", "tf32"):
        action = (
            f"It runs at {rate(achieved)}. Use 16-bit arithmetic (`--precision fast`) if the "
            "model tolerates it."
        )
        halved = replace(work, arithmetic="half", least_bytes=work.least_bytes / 2)
        return Advice("compute-bound", action, max(hotspot.ms - gpus.floor_ms(gpu, halved), 0))
    action = (
        f"It runs at {rate(achieved)} of {rate(gpus.peak(gpu, work.arithmetic))}. Pad its sizes "
        "to multiples of 64, so that tensor core tiles are full."
    )
    return Advice("compute-bound", action, case.above_floor)


def _passes(case: Case) -> Advice | None:
    hotspot, work = case.hotspot, case.hotspot.work
    if not work or case.is_matmul:
        return None
    if work.bytes > 1.2 * work.least_bytes:
        action = (
            f"Its operators move {size(work.bytes)}, where one kernel would move "
            f"{size(work.least_bytes)}. Fuse them (`stitch run` does)."
        )
        return Advice("unfused", action, case.above_floor)
    if not case.is_editable or (hotspot.floor_ms or 0) / hotspot.ms >= NEAR_ROOF:
        action = f"It is one more pass over {size(work.bytes)} of memory. {case.fuse}."
        return Advice("memory-bound", action, hotspot.ms)
    return None


def _counted(case: Case) -> Advice | None:
    counters = case.counters
    if not counters:
        return None
    if not case.is_editable and counters.bound != "latency":
        mend = "16-bit weights and inputs" if counters.bound == "memory" else "16-bit arithmetic"
        action = f"This library kernel is bound by {counters.bound}. Use {mend}."
        return Advice(f"{counters.bound}-bound", action, case.hotspot.ms * (1 - counters.dram / 2))
    if counters.dram >= 0.75:
        action = f"It already moves memory at {counters.dram:.0%} of peak. {case.fuse}."
        return Advice("memory-bound", action, case.hotspot.ms)
    if counters.bound == "compute":
        action = "Do less arithmetic: hoist divisions and index maths out of its hottest line."
    elif counters.bound == "memory":
        action = (
            "Read each value once: keep what is reused in registers, and load 16 bytes at once."
        )
    elif counters.waves is not None and counters.waves < 1:
        action = f"Its grid fills {counters.waves:.0%} of the GPU. Split it over more blocks."
    elif counters.occupancy is not None and counters.occupancy < 0.4:
        action = (
            f"Occupancy is {counters.occupancy:.0%}, too low to hide latency. Use fewer registers "
            f"(now {counters.registers}) or less shared memory in each block."
        )
    else:
        action = "It waits on its own loads. Give each thread several independent, wide loads."
    return Advice(f"{counters.bound}-bound", action, case.above_floor)


def _unexamined(case: Case) -> Advice:
    if case.hotspot.floor_ms is not None:
        action = (
            f"It reaches {case.hotspot.floor_ms / case.hotspot.ms:.0%} of the roofline. Read each "
            "value once, in order and 16 bytes at a time."
        )
        return Advice("below-roofline", action, case.above_floor)
    action = "To learn what limits it, have Nsight Compute examine more kernels (`--kernels N`)."
    return Advice("unexamined", action, case.above_floor)


_RULES: tuple[Callable[[Case], Advice | None], ...] = (
    *(_host, _copy, _opaque_graph),
    *(_waste, _tiny, _matmul, _passes, _counted),
)


def advise(hotspot: Hotspot, gpu: Gpu | None, label: Label) -> Hotspot:
    if gpu and hotspot.work:
        hotspot = replace(hotspot, floor_ms=gpus.floor_ms(gpu, hotspot.work))
    case = Case(hotspot, gpu, label)
    advice = next(filter(None, (rule(case) for rule in _RULES)), None) or _unexamined(case)
    saving = min(max(advice.saving_ms, 0), hotspot.ms)
    return replace(hotspot, cause=advice.cause, action=advice.action, saving_ms=saving)
