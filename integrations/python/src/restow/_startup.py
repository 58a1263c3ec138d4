"""Installs restow just after a program imports PyTorch.

Importing it any sooner would go against a program that sets environment variables first.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

VARIABLE = "RESTOW_LAUNCH"


def _install() -> None:
    from .torch import install

    launch = json.loads(os.environ[VARIABLE])
    journal = launch["journal"]
    # Each process of a job has a journal of its own. torchrun sets RANK.
    if journal is not None and (launch["process"] != os.getpid() or "RANK" in os.environ):
        journal += f".pid{os.getpid()}"
    install(budget=launch["budget"], overflow=launch["overflow"], journal=journal)


class _Finder:
    """Finds PyTorch as the other finders would, and adds the installing to its loading."""

    is_finding = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_install(module: ModuleType) -> None:
                load(module)
                _install()

            spec.loader.exec_module = load_and_install  # type: ignore[method-assign]
        return spec


def install_when_torch_is_imported() -> None:
    if "torch" in sys.modules:
        _install()
    else:
        sys.meta_path.insert(0, _Finder())
