"""Python imports this at start-up, in a program that Stitch profiles or records."""

import importlib.machinery
import importlib.util
import os
import sys

_others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
if _hidden and _hidden.loader:  # the installation's own, which this one stands in front of
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

importlib.import_module(os.environ.get("STITCH_STARTUP", "stitch_profiles.program")).start()
