"""What the Planner can ask of the compiler."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Options:
    precision: Literal["match", "fast"] = "match"
    tf32_convolutions: bool = True
    """False keeps float32 convolutions as exact as float32, whatever PyTorch's flags allow."""
    min_tf32_batch: int = 1
    """At smaller batch sizes, convolutions do without TF32 all the same."""
    tf32_matmuls: bool = False
    """PyTorch's flags allow TF32 for matmuls. Only `TmaGemm` and cuBLASLt use it."""
    tensor_cores: Literal["never", "where faster", "always"] = "where faster"
    """Whether matmuls, convolutions and attention get generated tensor-core kernels."""
    bfloat16: bool = True
    """False computes as at `match` precision, even where `fast` is the tolerance."""
    splits_float32: bool = True
    """Whether the GPU computes a float32 matmul faster as three 16-bit ones."""
    sms: int = 132
    """The GPU's multiprocessors, or an H100's."""
    hopper_sms: int | None = None
    """The number of SMs, if the GPU is a Hopper. Only then are TMA kernels generated."""
    folds_norms: bool = True
    """Whether the GEMMs on either side of a norm may do its work."""
    folds_scales: bool = True
    """Whether a scale, such as BatchNorm's, may be folded into 16-bit weights."""
    narrows_tf32: bool = True
    """Whether matmuls that may use TF32 use float16, where their operands have bounds."""
    gpu: str = ""
    """Its name, which `winners` are recorded under."""
    winners: Mapping[str, str] = field(default_factory=dict)
    """The fastest candidate of each choice that was timed. See `tuning/choices.py`."""

    @property
    def rounds_to_bfloat16(self) -> bool:
        return self.precision == "fast" and self.bfloat16
