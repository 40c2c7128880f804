"""Lowers a captured graph to the intermediate form. Importing a rule module registers its rules."""

from stitch_compiler.lowering import (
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
