"""Lets many jobs check on a GPU at once, and one at a time measure on it, across all processes."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stitch_runtime import cache


@contextmanager
def holding(name: str, *, alone: bool) -> Iterator[None]:
    folder = cache.folder("locks")
    with (folder / name).open("a") as lock:
        # Everyone queues at the gate, so a job that waits to be alone is not overtaken for ever.
        with (folder / f"{name}.gate").open("a") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def _name(device: torch.device) -> str:
    return f"gpu-{torch.cuda.get_device_properties(device).uuid}"


@contextmanager
def using(device: torch.device, *, alone: bool = False) -> Iterator[None]:
    """Not to be nested."""
    if device.type != "cuda":
        yield
        return
    with holding(_name(device), alone=alone):
        yield
        torch.cuda.synchronize(device)


@contextmanager
def filling(device: torch.device) -> Iterator[None]:
    """Jobs that each need much of the card's memory take turns. It goes outside `using`."""
    with holding(f"{_name(device)}-memory", alone=True):
        try:
            yield
        finally:
            torch.cuda.empty_cache()
