"""What the Planner can ask of the compiler."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    precision: Literal["match", "fast"] = "match"
    tf32_convolutions: bool = True
    """False keeps float32 convolutions as exact as float32, whatever PyTorch's flags allow."""
    tf32_products: bool = False
    """PyTorch's flags allow TF32 for matrix products, so cuBLASLt is best left to do them."""
    tensor_cores: Literal["never", "where faster", "always"] = "where faster"
    """Whether products, convolutions and attention get generated tensor-core kernels."""
    bfloat16: bool = True
    """False computes as at `match` precision, even where `fast` is what the pair is held to."""

    @property
    def rounds_to_bfloat16(self) -> bool:
        return self.precision == "fast" and self.bfloat16
