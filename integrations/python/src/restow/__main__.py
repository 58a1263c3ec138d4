"""``python -m restow``: runs a program, and the Python processes that it starts, with restow."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path

from ._library import RestowError
from ._settings import Settings
from ._startup import VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m restow",
        description="Runs a Python program unchanged, with restow as PyTorch's CUDA allocator.",
        allow_abbrev=False,
    )
    option = parser.add_argument
    option("--budget", metavar="SIZE", help="the most to hold on each device, such as 20GiB")
    option("--overflow", metavar="SIZE", default=0, help="host memory to use when that is full")
    option("--journal", metavar="FILE", help="record what is allocated, for `restow map`")
    option("-m", dest="is_module", action="store_true", help="the program is a module")
    option("program", nargs=argparse.REMAINDER, help="a script, and its arguments")
    arguments = parser.parse_args()
    if not arguments.program:
        parser.error("name a script to run")
    try:
        settings = Settings.of(arguments.budget, arguments.overflow, arguments.journal)
    except RestowError as error:
        parser.error(str(error))

    os.environ[VARIABLE] = json.dumps(dataclasses.asdict(settings))
    paths = [str(Path(__file__).with_name("_site")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    module = ["-m"] if arguments.is_module else []
    os.execv(sys.executable, [sys.executable, *module, *arguments.program])


if __name__ == "__main__":
    main()
