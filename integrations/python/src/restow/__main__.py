"""``python -m restow``: runs a program, and the Python processes that it starts, with restow."""

import argparse
import os
import shutil
import site
import sys
import sysconfig
from pathlib import Path

from . import _options
from ._library import RestowError
from ._settings import Settings


def _make_python_read_the_variable() -> None:
    """Python runs `restow.pth` as it starts, unless `pip --target` put that file elsewhere."""
    package = Path(__file__).parent
    if str(package.parent) not in [*site.getsitepackages(), site.getusersitepackages()]:
        paths = [str(package / "_site"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _installed_command(name: str) -> str | None:
    """The command of that name, unless the name is a script's."""
    if Path(name).is_file() or Path(name, "__main__.py").is_file():
        return None
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m restow",
        description="Runs a Python program unchanged, with restow as PyTorch's CUDA allocator.",
        allow_abbrev=False,
    )
    _options.add_to(parser)
    parser.add_argument("-u", dest="is_unbuffered", action="store_true", help="as for python")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="a script or a command, and its arguments"
    )
    arguments = parser.parse_args(_options.with_overflow_size(sys.argv[1:]))
    if not arguments.program:
        parser.error("name a script to run")
    try:
        journal = Settings.of(arguments.budget, arguments.overflow, arguments.journal).journal
    except RestowError as error:
        parser.error(str(error).removeprefix("restow: "))

    text = _options.as_text(arguments.budget, arguments.overflow, journal)
    # With no options of its own, the launcher keeps those that the variable has.
    if text != "1" or not _options.is_switched_on():
        os.environ[_options.VARIABLE] = text
        os.environ[_options.FIRST_PROCESS] = str(os.getpid())
    _make_python_read_the_variable()
    if arguments.is_unbuffered:
        os.environ["PYTHONUNBUFFERED"] = "1"
    if arguments.is_module:
        os.execv(sys.executable, [sys.executable, "-m", *arguments.program])
    if command := _installed_command(arguments.program[0]):
        os.execv(command, [command, *arguments.program[1:]])
    os.execv(sys.executable, [sys.executable, *arguments.program])


if __name__ == "__main__":
    main()
