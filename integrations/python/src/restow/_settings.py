"""What a user may ask of the allocator, checked before anything is installed."""

import atexit
import os
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from ._library import NO_LIMIT, RestowError, check, library

Size = int | str
FilePath = str | os.PathLike[str]

# As many as the C library has.
_MOST_DEVICES = 64


def parse_size(size: Size) -> int:
    """Bytes, from a number or from text such as ``20GiB`` or ``1.5 GB``."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?)b|b?)", str(size).strip().lower())
    if match is None:
        raise RestowError(f"restow: {size!r} is not a size: write bytes, or as in 20GiB or 1.5GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return min(int(Decimal(number) * (1024 if binary else 1000) ** power), NO_LIMIT)


@dataclass(frozen=True)
class Settings:
    """The limits of each device, and the path of device 0's journal."""

    budget: int
    overflow: int
    journal: str | None

    @classmethod
    def of(cls, budget: Size | None, overflow: Size, journal: FilePath | None) -> "Settings":
        # The program may change its folder before it first allocates.
        path = None if journal is None else Path(journal).absolute()
        if path is not None and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise RestowError(f"restow: cannot write a journal to {path}: choose another file")
        return cls(
            budget=NO_LIMIT if budget is None else parse_size(budget),
            overflow=parse_size(overflow),
            journal=None if path is None else str(path),
        )

    def finish_journals_at_exit(self) -> None:
        def finish(process: int) -> None:
            # A forked child has a copy of the parent's unwritten records.
            if os.getpid() == process:
                for device in range(_MOST_DEVICES):
                    check(library().restow_record(device, None))

        if self.journal is not None:
            atexit.register(finish, os.getpid())
