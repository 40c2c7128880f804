"""Lowers a captured graph to the intermediate form. Importing a rule module registers its rules."""

from stitch_compiler.lowering import (
    experts,
    indexing,
    library,
    norms,
    pointwise,
    reductions,
    resampling,
    scans,
    sequences,
    transposed,
    views,
    windows,
)
from stitch_compiler.lowering.driver import lower

__all__ = [
    "experts",
    "indexing",
    "library",
    "lower",
    "norms",
    "pointwise",
    "reductions",
    "resampling",
    "scans",
    "sequences",
    "transposed",
    "views",
    "windows",
]
