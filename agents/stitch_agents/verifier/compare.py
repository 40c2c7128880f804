"""How far a result is from the truth, and how far it may be."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch

from stitch_agents.jobs import Precision

FLOORS: dict[Precision, float] = {"match": 1e-4, "fast": 1e-2}
MARGIN = 3
"""A candidate may be this many times further from the truth than PyTorch is."""
PEAK_FACTOR = 10
"""One element may be this many times further off than the whole may."""
UNSTABLE = 0.1
"""PyTorch's own error beyond which a comparison says nothing."""
LOOSE = 1e-2
"""A `match` tolerance above this can hide a wrong layer."""
CHUNK = 1 << 24

Compared = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""A result, the truth, and PyTorch's own result."""


@dataclass(frozen=True)
class Distance:
    error: float
    """The relative L2 distance. Infinite if an element is finite on one side only."""
    peak: float
    """The largest difference of one element, relative to its own size plus the tensor's RMS."""
    position: int
    """Of that element, counted in row-major order."""
    is_overflowed: bool = False
    """Whether PyTorch's own result is not finite somewhere that the truth is."""
    from_zero: float = 0
    """The absolute L2 distance, where the truth is all zeros and so no relative one is finite."""


@dataclass(frozen=True)
class Tolerance:
    error: float
    peak: float

    @staticmethod
    def around(pytorch: Distance, precision: Precision) -> "Tolerance":
        error = max(FLOORS[precision], MARGIN * pytorch.error)
        return Tolerance(error, max(PEAK_FACTOR * error, MARGIN * pytorch.peak))

    @staticmethod
    def floor(precision: Precision, share: float = 1) -> "Tolerance":
        return Tolerance(share * FLOORS[precision], share * PEAK_FACTOR * FLOORS[precision])

    def wider(self, other: "Tolerance") -> "Tolerance":
        return Tolerance(max(self.error, other.error), max(self.peak, other.peak))

    def tighter(self, other: "Tolerance") -> "Tolerance":
        return Tolerance(min(self.error, other.error), min(self.peak, other.peak))

    @property
    def is_telling(self) -> bool:
        return self.error <= MARGIN * UNSTABLE

    def admits(self, distance: Distance) -> bool:
        return distance.error <= self.error and distance.peak <= self.peak


def _pieces(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    real = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors)
    for pieces in zip(*(t.reshape(len(t), -1).split(CHUNK, 1) for t in real), strict=True):
        yield [piece.double() for piece in pieces]


def measure(
    result: torch.Tensor, truth: torch.Tensor, pytorch: torch.Tensor, *, spreads: bool = False
) -> Distance:
    """Elements on whose finiteness `pytorch` and `truth` disagree are left out.

    With `spreads`, an input was not finite, and `result` may be NaN in more places than the truth.
    """
    return measure_each([(result, truth, pytorch)], spreads=spreads)[0]


def _is_real(compared: Compared) -> bool:
    result, truth, _ = compared
    are_floats = all(t.is_floating_point() and t.itemsize > 1 for t in compared)
    return are_floats and result.shape == truth.shape and 0 < truth.numel() <= CHUNK


def _batches(compared: Sequence[Compared], chosen: Iterable[int]) -> Iterator[list[int]]:
    """Those of one form are measured together, as the layers of a key-value cache are."""
    alike = defaultdict[object, list[int]](list)
    for n in chosen:
        each = compared[n]
        alike[(*((t.shape, t.dtype) for t in each),) if _is_real(each) else n].append(n)
    for group in alike.values():
        count = max(CHUNK // max(compared[group[0]][1].numel(), 1), 1)
        yield from (group[start : start + count] for start in range(0, len(group), count))


def _stacked(compared: Sequence[Compared], batch: list[int]) -> Iterator[torch.Tensor]:
    for tensors in zip(*(compared[n] for n in batch), strict=True):
        yield torch.stack(tensors) if tensors[1:] else tensors[0][None]


def _sums(result: torch.Tensor, truth: torch.Tensor, pytorch: torch.Tensor) -> torch.Tensor:
    """What `_measure` would find if all is finite, in a third of its operators."""
    result, true, pytorch = (t.reshape(len(t), -1) for t in (result, truth.double(), pytorch))
    difference, norm = result - true, torch.linalg.vector_norm(true, dim=1)
    distance = torch.linalg.vector_norm(difference, dim=1)
    sizes = true.abs().add_(norm[:, None], alpha=true.shape[1] ** -0.5)
    peak, position = difference.abs_().div_(sizes).max(1)
    return torch.stack([distance, norm, peak, position, pytorch.sum(1, dtype=torch.float64)], 1)


def measure_each(compared: Sequence[Compared], *, spreads: bool = False) -> list[Distance]:
    """As `measure`, with one wait for the device where all is finite."""
    usual = (n for n, each in enumerate(compared) if not spreads and _is_real(each))
    batches = [*_batches(compared, usual)]
    sums = [_sums(*_stacked(compared, batch)) for batch in batches]
    rows = (torch.cat(sums) if sums[1:] else sums[0]).tolist() if sums else []
    found = {
        n: Distance(distance / norm, peak, int(position))
        for n, (distance, norm, peak, position, own) in zip(chain(*batches), rows, strict=True)
        if norm and math.isfinite(distance + norm + peak + own)
    }
    for batch in _batches(compared, [n for n in range(len(compared)) if n not in found]):
        found |= zip(batch, _measure(*_stacked(compared, batch), spreads=spreads), strict=True)
    return [found[n] for n in range(len(compared))]


def _measure(
    result: torch.Tensor, truth: torch.Tensor, pytorch: torch.Tensor, *, spreads: bool
) -> list[Distance]:
    """For each index of their first axis. Only real numbers come with more than one."""
    if truth.numel() == 0:
        return [Distance(0, 0, 0)]
    if not (truth.is_floating_point() or truth.is_complex()):
        wrong = (result[0] != truth[0]).reshape(-1)
        share = math.sqrt(int(wrong.sum()) / wrong.numel())
        return [Distance(share, math.inf if share else 0, int(wrong.byte().argmax()))]

    # Sums stay on the device until the end, since each number fetched is a wait for it.
    squares, count, total, overflows = truth.new_zeros(4, len(truth), dtype=torch.float64)
    for true, own in _pieces(truth, pytorch):
        is_true = true.isfinite()
        finite = is_true & own.isfinite()
        squares, count = squares + true.where(finite, 0).square().sum(1), count + finite.sum(1)
        overflows = overflows + (is_true != finite).any(1)
    scale = (squares / count.clamp(min=1)).sqrt()[:, None]

    peaks, start = [], 0
    for given, true, own in _pieces(result, truth, pytorch):
        is_given, is_true, is_own = given.isfinite(), true.isfinite(), own.isfinite()
        finite, mismatched = is_true & is_own, ~(is_true | is_own) & is_given
        if not spreads:
            mismatched |= (finite & ~is_given) | (true.isinf() & (own == true) & (given != true))
        difference = (given - true).abs().where(finite & is_given, 0).where(~mismatched, math.inf)
        relative = (difference / (true.where(finite, 0).abs() + scale)).nan_to_num(0, math.inf)
        total = total + difference.square().sum(1)
        largest, place = relative.max(1)
        peaks += [largest, (place + start).double()]
        start += true.shape[1]

    def of_row(distance: float, norm: float, overflow: float, *found: float) -> Distance:
        peak, position = max(zip(found[::2], found[1::2], strict=True), key=lambda entry: entry[0])
        error = math.sqrt(distance / norm) if norm else math.inf if distance else 0
        place = int(position) // (2 if truth.is_complex() else 1)
        return Distance(error, peak, place, overflow > 0, 0 if norm else math.sqrt(distance))

    return [of_row(*row) for row in torch.stack([total, squares, overflows, *peaks], 1).tolist()]


def is_identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    b = b.to(a.device)
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def first_changed(
    now: Mapping[str, torch.Tensor], before: Mapping[str, torch.Tensor]
) -> str | None:
    """The first of `before` that is missing or not identical, with one wait if there is none."""
    alike = {
        name: (now[name] == tensor.to(now[name].device)).all()
        for name, tensor in before.items()
        if name in now and (now[name].shape, now[name].dtype) == (tensor.shape, tensor.dtype)
    }
    flags = torch.stack([*alike.values()]).tolist() if alike else []
    equal = {name for name, is_equal in zip(alike, flags, strict=True) if is_equal}
    doubtful = (name for name in before if name not in equal)
    return next((k for k in doubtful if k not in now or not is_identical(now[k], before[k])), None)


def worst_element(result: torch.Tensor, truth: torch.Tensor, distance: Distance) -> str:
    place = torch.unravel_index(torch.tensor(distance.position), truth.shape or (1,))
    at = tuple(map(int, place))[: truth.ndim]
    return f"at {list(at)} it is {result[at].item():.6g}, and should be {truth[at].item():.6g}"


def explain(element: str, distance: Distance, tolerance: Tolerance) -> str:
    """How far off a result is, and where its `worst_element` is."""
    if math.isinf(distance.error):
        return element
    if distance.error > tolerance.error:
        errors = f"{distance.error:.2e}, against a tolerance of {tolerance.error:.2e}"
        return f"its error is {errors}; {element}"
    return f"one element is far off, though the whole is within the tolerance: {element}"
