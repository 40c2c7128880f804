"""Trains the Coder. Only `trainer/` imports torch, and it runs in processes of its own."""
