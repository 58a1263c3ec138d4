"""Python runs this as it starts, once ``python -m restow`` has put this folder on PYTHONPATH."""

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

_startup.install_when_torch_is_imported()
