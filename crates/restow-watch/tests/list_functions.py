"""Writes functions.txt, against which the table of hooks is tested. Give it the path of cuda.h."""

import re
import subprocess
import sys
from pathlib import Path

LETTERS = {
    "CUstream": "s",
    "CUdeviceptr": "d",
    "CUfunction": "f",
    "void**kernelParams": "p",
    "void**extra": "x",
}


def letter(argument):
    kind = re.sub(r"\s*\w+$", "", argument.strip())
    return LETTERS.get(kind) or LETTERS.get(argument.replace(" ", ""), "-")


# The macro brings in the older versions of each function, and the per-thread variants.
command = ["cc", "-E", "-P", "-dD", "-D__CUDA_API_VERSION_INTERNAL", sys.argv[1]]
header = subprocess.check_output(command, text=True)
version = re.search(r"#define CUDA_VERSION (\d+)", header)[1]
found = re.findall(r"CUresult\s+(cu\w+)\s*\(([^;{]*)\)\s*;", header)
functions = {re.sub("_pt(sz|ds)$", "", name): arguments for name, arguments in found}
lines = [
    f"# The functions of CUDA {version}, from list_functions.py. Each argument is a stream (s), a device",
    "# address (d), a kernel (f), its parameters (p), its extra options (x), or something else (-).",
    *(f"{name} {''.join(map(letter, functions[name].split(',')))}" for name in sorted(functions)),
]
Path(__file__).with_name("functions.txt").write_text("\n".join(lines) + "\n")
