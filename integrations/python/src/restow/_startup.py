"""Installs restow just after a program imports PyTorch, if the variable ``RESTOW`` asks for it.

Importing PyTorch any sooner would go against a program that sets environment variables first.
"""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from . import _allocator_settings, _glue, _options


def _install(torch: ModuleType, options: str) -> None:
    from .torch import install_with

    # The variable may be set for a whole cluster, where some programs have a PyTorch for the CPU.
    if _glue.is_built_for_cuda(Path(torch.__file__ or "").parent):
        install_with(_options.settings_in(options))


class _Finder:
    """Finds PyTorch as the other finders would, and adds the installing to its loading."""

    def __init__(self, options: str) -> None:
        self.options, self.is_finding = options, False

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
                _allocator_settings.prepare()
                load(module)
                _install(module, self.options)

            spec.loader.exec_module = load_and_install  # type: ignore[method-assign]
        return spec


def start() -> None:
    """Python calls this as it starts, in some environments twice."""
    if not _options.is_switched_on() or any(isinstance(it, _Finder) for it in sys.meta_path):
        return
    os.environ.setdefault(_options.FIRST_PROCESS, str(os.getpid()))
    options = os.environ[_options.VARIABLE]
    if "torch" in sys.modules:
        _install(sys.modules["torch"], options)
    else:
        sys.meta_path.insert(0, _Finder(options))
