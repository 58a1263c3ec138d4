"""What a user may ask of the allocator, checked before anything is installed."""

import atexit
import os
import re
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from ._library import NO_LIMIT, RestowError, check, library

Size = int | str
FilePath = str | os.PathLike[str]

# As many as the C library has.
_MOST_DEVICES = 64
_JOURNAL_START = b"# restow journal"


def parse_size(size: Size) -> int:
    """Bytes, from a number or from text such as ``20GiB`` or ``1.5 GB``."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?)b|b?)", str(size).strip().lower())
    # A fraction of a byte is a slip, such as 0.5 for half of the device.
    if match is None or ("." in match[1] and match[2] is None):
        raise RestowError(f"restow: {size!r} is not a size: write bytes, or as in 20GiB or 1.5GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return min(int(Decimal(number) * (1024 if binary else 1000) ** power), NO_LIMIT)


def _check_journal(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise RestowError(f"restow: cannot write a journal to {path}: choose another file")
    # `--journal train.py config.yaml` must not cost anyone their script.
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_JOURNAL_START)) not in (b"", _JOURNAL_START):
                raise RestowError(f"restow: {path} is not a journal: choose another file")


@dataclass(frozen=True)
class Settings:
    """The limits of each device, and the path of device 0's journal."""

    budget: int
    overflow: int
    journal: str | None
    process: int = field(default_factory=os.getpid, compare=False)

    @classmethod
    def of(cls, budget: Size | None, overflow: Size, journal: FilePath | None) -> "Settings":
        # The program may change its folder before it first allocates.
        path = None if journal is None else Path(journal).absolute()
        if path is not None:
            _check_journal(path)
        return cls(
            budget=NO_LIMIT if budget is None else parse_size(budget),
            overflow=parse_size(overflow),
            journal=None if path is None else str(path),
        )

    def journal_of(self, device: int) -> str:
        """A forked process has journals of its own."""
        fork = "" if os.getpid() == self.process else f".pid{os.getpid()}"
        return f"{self.journal}{fork}" + (f".{device}" if device else "")

    def finish_journals_at_exit(self) -> None:
        def finish() -> None:
            for device in range(_MOST_DEVICES):
                # A forked process that began none may hold its parent's unwritten records.
                if Path(self.journal_of(device)).exists():
                    check(library().restow_record(device, None))

        if self.journal is not None:
            atexit.register(finish)
