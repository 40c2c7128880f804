"""Builds SOURCE for TARGET, with an optional REUSE, and prints where the library is."""

import sys
from pathlib import Path
from typing import Any

from stitch_runtime.build import build

options: list[Any] = sys.argv[2:]
print(build(Path(sys.argv[1]), *options))
