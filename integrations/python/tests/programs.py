"""Runs a program in a process of its own, since an allocator is installed once and for good."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run(
    folder: Path, source: str, *launcher: str, status: int = 0, **environment: str
) -> subprocess.CompletedProcess[str]:
    """Runs ``python LAUNCHER... program.py`` in a folder, and checks how it ends."""
    (folder / "program.py").write_text(textwrap.dedent(source))
    command = [sys.executable, *launcher, "program.py"]
    ended = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended
