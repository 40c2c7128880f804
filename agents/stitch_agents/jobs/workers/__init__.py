"""Processes that run user code, so that a crash or a hang costs one job and nothing more."""
