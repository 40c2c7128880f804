"""Lowers a captured graph to the intermediate form. Importing a rule module registers its rules."""

from stitch_compiler.lowering import library, pointwise, reductions, views, windows
from stitch_compiler.lowering.driver import lower

__all__ = ["library", "lower", "pointwise", "reductions", "views", "windows"]
