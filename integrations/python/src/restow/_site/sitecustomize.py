"""Does the work of `restow.pth` where Python does not read that file. See `restow.__main__`."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

# This module hides the installation's own, if it has one.
sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if hidden is not None and hidden.loader is not None:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))

from restow import _startup  # noqa: E402

_startup.start()
