"""The options of ``python -m restow``, which the variable ``RESTOW`` takes too."""

import argparse
import os
import re
import shlex

from ._library import RestowError
from ._settings import ALL_THAT_IS_SPARE, Settings

VARIABLE = "RESTOW"
# The id of the process that writes the journal under its plain name.
FIRST_PROCESS = "RESTOW_FIRST_PROCESS"
# Launchers set these for processes that start side by side.
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_MEANT_AS_A_SIZE = re.compile(rf"\d+(\.\d+)? ?[A-Za-z%]{{0,3}}|{ALL_THAT_IS_SPARE}")


def add_to(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--budget", metavar="SIZE", help="the most to hold on each device, such as 20G or 80%%")
    option("--overflow", metavar="[SIZE]", default=0, help="page what does not fit to host memory")
    option("--journal", metavar="FILE", help="record what is allocated, for `restow map`")


def with_overflow_size(words: list[str]) -> list[str]:
    """Gives a bare `--overflow` among the leading options a value other than the script's name."""
    index = 0
    while index < len(words) and words[index].startswith("--"):
        has_size = _MEANT_AS_A_SIZE.fullmatch("".join(words[index + 1 : index + 2]))
        if words[index] == "--overflow" and not has_size:
            words = [*words[: index + 1], ALL_THAT_IS_SPARE, *words[index + 1 :]]
        index += 1 if "=" in words[index] else 2
    return words


def as_text(budget: str | None, overflow: str | int, journal: str | None) -> str:
    """The value of the variable that stands for these options."""
    options = {"budget": budget, "overflow": overflow, "journal": journal}
    return shlex.join(f"--{name}={value}" for name, value in options.items() if value) or "1"


def is_switched_on() -> bool:
    return os.environ.get(VARIABLE, "") not in ("", "0")


def settings_in(text: str) -> Settings:
    """This process's settings, from the value of the variable."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_to(parser)
    try:
        words = [] if text == "1" else shlex.split(text)
        options, unknown = parser.parse_known_args(with_overflow_size(words))
        if unknown:
            raise ValueError(f"{unknown[0]} is not an option")
    except (argparse.ArgumentError, ValueError) as error:
        raise RestowError(
            f'restow: {VARIABLE} must be 1, 0 or options such as "--budget 20G": {error}'
        ) from None
    is_first = os.environ.get(FIRST_PROCESS) == str(os.getpid())
    if options.journal is not None and (not is_first or any(it in os.environ for it in _RANKS)):
        options.journal += f".pid{os.getpid()}"
    return Settings.of(options.budget, options.overflow, options.journal)
