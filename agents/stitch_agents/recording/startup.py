"""Installs the recorder once the program imports torch, whose variables it may set first."""

import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from stitch_agents.recording.records import VARIABLE, Request


class _AfterTorch:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def then_record(torch: ModuleType) -> None:
            execute(torch)
            from stitch_agents.recording.recorder import Recorder

            Recorder(Request(**json.loads(os.environ[VARIABLE]))).install()

        spec.loader.exec_module = then_record  # type: ignore[assignment, method-assign]
        return spec


def start() -> None:
    sys.meta_path.insert(0, _AfterTorch)
