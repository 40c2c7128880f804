"""Builds SOURCE for TARGET, and prints where the library is."""

import sys
from pathlib import Path

from stitch_runtime.build import build

print(build(Path(sys.argv[1]), sys.argv[2]))
