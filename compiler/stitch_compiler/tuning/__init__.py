"""Chooses the tile shapes of generated tensor-core kernels."""
