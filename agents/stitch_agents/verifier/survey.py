"""What a few plain calls show about the original module."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from stitch_agents.jobs import JobError, Status
from stitch_agents.models.under_test import (
    EXAMPLE_SEED,
    ModelUnderTest,
    blaming_input,
    seed_everything,
)
from stitch_agents.verifier.compare import is_identical
from stitch_agents.verifier.observation import (
    UnusableResultError,
    counting_operators,
    held_tensors,
    outputs_of,
    peak_memory,
    shares_memory,
)
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_compiler.frontends.export import Captured
from stitch_compiler.frontends.tensors import tensor_paths
from stitch_profiles.counting import FlopCounter
from stitch_runtime import trees
from stitch_runtime.subclasses import plain_tensors


@dataclass(frozen=True)
class Survey:
    operators: int = 0
    work: float = 0
    """Arithmetic plus elements returned: a rough cost."""
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    devices: dict[str, str] = field(default_factory=dict)
    """Both of its outputs."""
    changed_arguments: list[str] = field(default_factory=list)
    state: list[str] = field(default_factory=list)
    """The paths of the module's tensors that a call changes."""
    is_stateful: bool = False
    returns_views: bool = False
    """Whether a result shares memory with an argument or with the module."""
    trial_bytes: int = 0
    """A rough guess at the GPU memory that a trial takes, in both processes together."""


def _held(module: torch.nn.Module) -> Tensors:
    return held_tensors(module, (paths[0] for paths in tensor_paths(module).values()))


def _copies(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _drifts(first: Tensors, second: Tensors) -> bool:
    """Atomic additions differ a little from run to run. State shows as more than that."""
    return first.keys() != second.keys() or any(
        out.shape != second[name].shape
        or not torch.allclose(out.double(), second[name].double(), 1e-2, 1e-2, equal_nan=True)
        for name, out in first.items()
        if not out.is_complex()
    )


def take_survey(
    model: ModelUnderTest,
    module: torch.nn.Module,
    forward: Callable[[Tensors], object],
    tensors: Tensors,
    captured: Captured | None,
    device: torch.device,
) -> Survey:
    """Leaves a stateful module some calls further on."""

    def call(given: Tensors) -> Tensors:
        seed_everything(EXAMPLE_SEED)
        with blaming_input("Calling the module on its example inputs", model.target.file):
            returned = forward(given)
        trees.register_dataclasses(returned)
        try:
            return outputs_of(returned)
        except UnusableResultError as error:
            message = f"Stitch compares only tensors and plain values, and {error}."
            where = (model.target.file, model.line)
            raise JobError.of(Status.UNDECIDED, "cannot-judge", message, *where) from None

    parameters = plain_tensors(module.named_parameters())
    before = _copies({path: t for path, t in _held(module).items() if path not in parameters})
    given, counts, peaks = _copies(tensors), list[int](), list[int]()
    with model.serving(device):
        with counting_operators(counts):
            outputs = call(given)
        first, held = _copies(outputs), _held(module)
        with peak_memory(device, peaks):
            second = call(_copies(tensors))
        is_drifting = _drifts(first, second)
        # Some operators refuse to run under a dispatch mode, which is no fault of the module's.
        with FlopCounter() as counter, suppress(Exception):
            forward(_copies(tensors))

    state = [
        path
        for path, tensor in _held(module).items()
        if path not in parameters and not (path in before and is_identical(tensor, before[path]))
    ]
    updates = captured.updates if captured else {}
    if captured:
        shown = [p.name for p in captured.placeholders.values() if p.kind == "state"]
        caches = [path for path in state if path not in before and path not in shown]
        state = shown + caches if shown else state
    exchanged = (*first.values(), *given.values())
    return Survey(
        counts[0],
        counter.flops.total() + 100 * sum(t.numel() for t in exchanged),
        {name: output.dtype for name, output in outputs.items()},
        {name: output.device.type for name, output in outputs.items()},
        [k for k, t in given.items() if k in updates or not is_identical(t, tensors[k])],
        state,
        is_stateful=bool(state) or is_drifting,
        returns_views=any(shares_memory(out, given | held) for out in outputs.values()),
        # The peak twice in float64 and once in the candidate, and copies of what they exchange.
        trial_bytes=sum(3 * peak + 4 * sum(t.nbytes for t in exchanged) for peak in peaks),
    )
