"""Turns a PyTorch module into CUDA: capture, lowering, passes and emission, in that order."""
