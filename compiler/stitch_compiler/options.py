"""What the Planner can ask of the compiler."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    precision: Literal["match", "fast"] = "match"
    tf32_convolutions: bool = True
    """False keeps float32 convolutions in float32, even where PyTorch's flags allow TF32."""
