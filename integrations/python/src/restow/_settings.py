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
# The overflow of an option that names no size.
ALL_THAT_IS_SPARE = "spare"
_LEAST_BARE = 1 << 20
_JOURNAL_START = b"# restow journal"


def parse_size(size: Size) -> int:
    """Bytes, from a number or from text such as ``20GiB``, its short form ``20G``, or ``1.5GB``."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(ib|b|)|b?)", str(size).strip().lower())
    # A few bytes with no unit are a slip, such as 20 for 20 GiB or 0.5 for half of the device.
    if match is None or (match[2] is None and ("." in match[1] or 0 < int(match[1]) < _LEAST_BARE)):
        raise RestowError(f"restow: {size!r} is not a size: write 20G or 1.5GB, or a budget of 80%")
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return min(int(Decimal(number) * (1000 if suffix == "b" else 1024) ** power), NO_LIMIT)


def parse_budget(budget: Size | None) -> tuple[int, float]:
    """A budget's bytes and its share of each device. At most one of the two is a limit."""
    if budget is None:
        return NO_LIMIT, 1
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?%", str(budget).strip())
    if match is None:
        return parse_size(budget), 1
    if not 0 < float(match[1]) <= 100:
        raise RestowError(
            f"restow: {budget!r} is not a share of a device: give 100% at most, and not 0%"
        )
    return NO_LIMIT, float(match[1]) / 100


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
    share: float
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
            *parse_budget(budget),
            overflow=NO_LIMIT
            if overflow is True or overflow == ALL_THAT_IS_SPARE
            else parse_size(overflow or 0),
            journal=None if path is None else str(path),
        )

    def budget_of(self, capacity: int) -> int:
        """The budget on a device with that much memory."""
        return self.budget if self.share == 1 else int(self.share * capacity)

    def journal_of(self, device: int) -> str:
        """A forked process has journals of its own."""
        fork = "" if os.getpid() == self.process else f".pid{os.getpid()}"
        return f"{self.journal}{fork}" + (f".{device}" if device else "")

    def finish_at_exit(self) -> None:
        def finish_journals() -> None:
            for device in range(_MOST_DEVICES):
                # A forked process that began none may hold its parent's unwritten records.
                if Path(self.journal_of(device)).exists():
                    check(library().restow_record(device, None))

        if self.journal is not None:
            from multiprocessing import util

            atexit.register(finish_journals)
            # A forked worker ends without running `atexit`.
            util.register_after_fork(
                finish_journals, lambda finish: util.Finalize(None, finish, exitpriority=0)
            )
